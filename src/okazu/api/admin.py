"""Routes that change the adapters. They take store entries only, never a path or a URL."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from pydantic import Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from okazu.api.bodies import SLOW_CLIENT_SECONDS, Fields, read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import checked_name
from okazu.errors import OkazuError, file_errors_explained
from okazu.generation import RequestError, client_left
from okazu.runner.runner import Runner
from okazu.store.archives import MAX_BYTES, unpack
from okazu.store.entries import Entry
from okazu.store.evidence import Proof
from okazu.store.histories import failed_at
from okazu.store.manifest import Ref
from okazu.store.release import LockedVersion, Release


class _Version(Fields):
    closed: ClassVar = True

    tag: str = Field(pattern=r"^[a-z0-9][-._a-z0-9]{0,62}:[0-9a-f]{20}$")
    number: int | None = Field(None, ge=1, lt=10**9)
    chat_template: str | None = Field(None, max_length=200_000)
    behaviour: Behaviour | None = None
    digest: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    id: str | None = Field(None, max_length=64)
    evidence: Proof | None = None
    judged: float = Field(0, ge=0, lt=10**10)


class _Canary(_Version):
    share: float = Field(gt=0, lt=1)


class AdapterRequest(_Version):
    """A release, with its stable version's fields at the top."""

    model: str | None = None
    canary: _Canary | None = None
    allow_failed: bool = False
    withheld: dict[str, float] = Field(default_factory=dict)
    published: float | None = Field(None, gt=0, lt=10**10)
    """When it went to shared storage, if the sender has put it there."""


async def _list(request: Request) -> Response:
    runner, adapters = runner_of(request), []
    for route in runner.routes.listed:
        if route.adapter:
            stable, *canaries = (
                {"tag": each.tag, "version": each.version, "loaded": runner.table.is_loaded(each)}
                | {"share": share}
                | {"verdict": each.evidence.verdict if each.evidence else "not proven"}
                for each, share in runner.routes.traffic(route)
            )
            head = {"name": route.adapter.name, "model": route.model}
            adapters.append({**head, **stable, "canary": next(iter(canaries), None)})
    models = [{"name": name, "engine": each.engine} for name, each in runner.locked.items()]
    follower = runner.follower
    unapplied = {name: failure.cause for name, failure in follower.behind.items()}
    storage = follower.storage and {"up": not follower.is_away, "unapplied": unapplied}
    return JSONResponse({"models": models, "adapters": adapters, "storage": storage})


async def _upload(request: Request) -> Response:
    runner = runner_of(request)
    runner.follower.fetched.tidy(runner.table.versions_in_use())
    return await received(request, runner.follower.fetched.keep)


async def received(request: Request, keep: Callable[[Entry], None]) -> Response:
    """`keep` is given the checked upload, in a folder that is deleted afterwards."""
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        message = f"The upload is over {MAX_BYTES // 2**30} GB. Build it into the Bento instead."
        raise RequestError(message, status=413, code="request_too_large")
    loop, parts, held = asyncio.get_running_loop(), request.stream(), memoryview(b"")

    async def next_part() -> bytes:
        async with asyncio.timeout(SLOW_CLIENT_SECONDS):
            return await anext(parts, b"")

    def read(size: int) -> bytes:
        nonlocal held
        held = held or memoryview(asyncio.run_coroutine_threadsafe(next_part(), loop).result())
        data, held = held[:size], held[size:]
        return bytes(data)

    def take() -> str:
        with tempfile.TemporaryDirectory(prefix="okazu-") as folder:
            keep(entry := unpack(read, Path(folder)))
        return entry.tag

    try:
        with file_errors_explained():
            return JSONResponse({"tag": await asyncio.to_thread(take)}, 201)
    except (ClientDisconnect, TimeoutError):
        raise client_left() from None
    except OkazuError as error:
        raise RequestError(str(error)) from None


async def _put(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, AdapterRequest)
    try:
        name, models = checked_name(request.path_params["name"][:100]), _models(runner, body.model)
        release = Release(
            stable=await _version(runner, name, body, body),
            canary=body.canary and await _version(runner, name, body.canary, body),
            share=body.canary and body.canary.share,
            withheld=body.withheld,
            decided=body.published or 0,
        )
        models = await runner.follower.put(name, release, models, is_published=bool(body.published))
    except RequestError:
        raise
    except OkazuError as error:
        raise RequestError(str(error)) from None
    return JSONResponse({"name": name, "tag": body.tag, "models": models})


async def _version(
    runner: Runner, name: str, given: _Version, body: AdapterRequest
) -> LockedVersion:
    if not (entry := await runner.follower.entry(Ref(tag=given.tag, digest=given.digest))):
        message = f"{given.tag} is not in this server's store. Upload it to /admin/entries first."
        raise RequestError(message, status=404, code="entry_not_found", param="tag")
    judged = time.time() if body.allow_failed or runner.settings.allow_failed else given.judged
    if failed_at(entry, runner.table.store, runner.table.lock.project, body.model) > judged:
        message = f"{given.tag} failed `okazu verify`. To serve it anyway, set allow_failed."
        raise RequestError(message, status=409, param="tag")
    routes = (r for r in runner.routes.every_version() if r.version.startswith(f"{name}@"))
    known = next((route for route in routes if route.tag == entry.tag), None)
    return LockedVersion(
        id=given.id or (known.id if known else entry.identity),
        number=given.number or (known.number if known else None),
        weights=entry.ref,
        served=entry.ref,
        chat_template=given.chat_template,
        behaviour=given.behaviour,
        evidence=given.evidence,
        judged=judged,
    )


async def _delete(request: Request) -> Response:
    runner, name = runner_of(request), request.path_params["name"][:100].lower()
    models = await runner.follower.remove(name, _models(runner, request.query_params.get("model")))
    return JSONResponse({"name": name, "models": models})


def _models(runner: Runner, name: str | None) -> list[str]:
    return [runner.routes.find(name).model] if name else list(runner.locked)


ENDPOINTS = [
    Endpoint("GET", "/admin/adapters", _list),
    Endpoint("PUT", "/admin/adapters/{name}", _put, AdapterRequest),
    Endpoint("DELETE", "/admin/adapters/{name}", _delete),
    Endpoint("POST", "/admin/entries", _upload),
]
