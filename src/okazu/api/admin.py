"""Routes that change the adapters. They take store entries only, never a path or a URL."""

from pydantic import Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from okazu.api.bodies import Fields, read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.uploads import Uploads
from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import checked_name
from okazu.errors import OkazuError, file_errors_explained
from okazu.generation import RequestError, client_left
from okazu.runner.live import put_adapter, remove_adapter
from okazu.runner.runner import Runner
from okazu.store.archives import MAX_BYTES
from okazu.store.entries import Entry
from okazu.store.lock import LockedAdapter

UPLOADS = Uploads()


class AdapterRequest(Fields):
    tag: str = Field(pattern=r"^[a-z0-9][-._a-z0-9]{0,62}:[0-9a-f]{20}$")
    model: str | None = None
    chat_template: str | None = Field(None, max_length=200_000)
    behaviour: Behaviour | None = None


async def _list(request: Request) -> Response:
    runner = runner_of(request)
    resident = {name: set(each.resident) for name, each in runner.supervisors.items()}
    adapters = [
        {
            "name": r.adapter.name,
            "model": r.model,
            "tag": r.tag,
            "loaded": r.adapter in resident[r.model],
        }
        for r in runner.routes.listed
        if r.adapter
    ]
    models = [{"name": name, "engine": each.engine} for name, each in runner.locked.items()]
    return JSONResponse({"models": models, "adapters": adapters})


async def _upload(request: Request) -> Response:
    supervisors = runner_of(request).supervisors.values()
    used = (
        a for s in supervisors for a in (*s.adapters.values(), *s.resident, *s.admission.needed())
    )
    UPLOADS.tidy({adapter.version for adapter in used})
    return JSONResponse({"tag": (await received(request, UPLOADS)).tag}, 201)


async def received(request: Request, uploads: Uploads) -> Entry:
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        message = f"The upload is over {MAX_BYTES // 2**30} GB. Build it into the Bento instead."
        raise RequestError(message, status=413, code="request_too_large")
    try:
        with file_errors_explained():
            return await uploads.receive(request.stream())
    except (ClientDisconnect, TimeoutError):
        raise client_left() from None
    except OkazuError as error:
        raise RequestError(str(error)) from None


async def _put(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, AdapterRequest)
    if body.tag not in UPLOADS.entries and not runner.store.has(body.tag):
        message = f"{body.tag} is not in this server's store. Upload it to /admin/entries first."
        raise RequestError(message, status=404, code="entry_not_found", param="tag")
    try:
        name = checked_name(request.path_params["name"][:100])
        entry = UPLOADS.entries.get(body.tag) or runner.store.get(body.tag)
    except OkazuError as error:
        raise RequestError(str(error)) from None
    locked = LockedAdapter(
        tag=body.tag, served=body.tag, chat_template=body.chat_template, behaviour=body.behaviour
    )
    routes = await put_adapter(runner, name, entry, locked, _models(runner, body.model))
    return JSONResponse({"name": name, "tag": body.tag, "models": [each.model for each in routes]})


async def _delete(request: Request) -> Response:
    runner, name = runner_of(request), request.path_params["name"][:100].lower()
    models = remove_adapter(runner, name, _models(runner, request.query_params.get("model")))
    return JSONResponse({"name": name, "models": models})


def _models(runner: Runner, name: str | None) -> list[str]:
    return [runner.routes.find(name).model] if name else list(runner.supervisors)


ENDPOINTS = [
    Endpoint("GET", "/admin/adapters", _list),
    Endpoint("PUT", "/admin/adapters/{name}", _put, AdapterRequest),
    Endpoint("DELETE", "/admin/adapters/{name}", _delete),
    Endpoint("POST", "/admin/entries", _upload),
]
