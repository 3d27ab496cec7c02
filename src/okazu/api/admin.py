"""Routes that change the adapters. They take store entries only, never a path or a URL."""

from typing import Any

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


class _Version(Fields):
    tag: str = Field(pattern=r"^[a-z0-9][-._a-z0-9]{0,62}:[0-9a-f]{20}$")
    number: int | None = Field(None, ge=1, lt=10**9)
    chat_template: str | None = Field(None, max_length=200_000)
    behaviour: Behaviour | None = None


class _Canary(_Version):
    share: float = Field(gt=0, lt=1)


class AdapterRequest(_Version):
    model: str | None = None
    canary: _Canary | None = None

    @property
    def tags(self) -> list[str]:
        return [self.tag, *([self.canary.tag] if self.canary else [])]


async def _list(request: Request) -> Response:
    runner = runner_of(request)
    resident = {name: set(each.resident) for name, each in runner.supervisors.items()}
    adapters = [
        {
            "name": r.adapter.name,
            "model": r.model,
            "tag": r.tag,
            "version": r.version,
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
    named = (each.adapter for each in runner_of(request).routes.every_version() if each.adapter)
    UPLOADS.tidy({adapter.version for adapter in (*used, *named)})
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
    for tag in body.tags:
        if tag not in UPLOADS.entries and not runner.store.has(tag):
            message = f"{tag} is not in this server's store. Upload it to /admin/entries first."
            raise RequestError(message, status=404, code="entry_not_found", param="tag")
    try:
        name = checked_name(request.path_params["name"][:100])
        entries = {tag: UPLOADS.entries.get(tag) or runner.store.get(tag) for tag in body.tags}
    except OkazuError as error:
        raise RequestError(str(error)) from None
    known = [each for each in runner.routes.every_version() if each.version.startswith(f"{name}@")]
    numbers = {each.tag: each.number for each in known}

    def version(given: _Version, **more: Any) -> LockedAdapter:
        more |= {"chat_template": given.chat_template, "behaviour": given.behaviour}
        number = given.number or numbers.get(given.tag, 0)
        return LockedAdapter(tag=given.tag, served=given.tag, number=number, **more)

    locked = version(body, others=body.canary and (version(body.canary, share=body.canary.share),))
    routes = await put_adapter(runner, name, entries, locked, _models(runner, body.model))
    models = [each.model for each in routes]
    await _share(request, name, locked, entries, models)
    return JSONResponse({"name": name, "tag": body.tag, "models": models})


async def _delete(request: Request) -> Response:
    runner, name = runner_of(request), request.path_params["name"][:100].lower()
    models = remove_adapter(runner, name, _models(runner, request.query_params.get("model")))
    await _share(request, name, None, {}, models)
    return JSONResponse({"name": name, "models": models})


async def _share(
    request: Request,
    name: str,
    locked: LockedAdapter | None,
    entries: dict[str, Entry],
    models: list[str],
) -> None:
    if follower := runner_of(request).follower:
        try:
            await follower.share(name, locked, entries, models)
        except (OkazuError, TimeoutError) as error:
            message = f"Only this server has the change, because shared storage is away. {error}"
            raise RequestError(message, status=502, code="storage_error") from None


def _models(runner: Runner, name: str | None) -> list[str]:
    return [runner.routes.find(name).model] if name else list(runner.supervisors)


ENDPOINTS = [
    Endpoint("GET", "/admin/adapters", _list),
    Endpoint("PUT", "/admin/adapters/{name}", _put, AdapterRequest),
    Endpoint("DELETE", "/admin/adapters/{name}", _delete),
    Endpoint("POST", "/admin/entries", _upload),
]
