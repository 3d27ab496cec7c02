"""The admin routes that change adapters, for all replicas at once."""

import asyncio
import secrets
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from pydantic_core import from_json
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from okazu.api.admin import AdapterRequest, received
from okazu.api.bodies import parsed, read_bytes
from okazu.api.uploads import UNUSED_SECONDS, Uploads
from okazu.cluster.calls import Call
from okazu.cluster.changes import Change, Journal
from okazu.cluster.relay import replica_lost
from okazu.generation import RequestError
from okazu.store.archives import pack


class Admin:
    def __init__(self, replicas: Any, release: str, *, has_storage: bool) -> None:
        self._has_storage = has_storage
        self.journal = Journal(release, secrets.token_hex(8))
        self._replicas, self._changing = replicas, asyncio.Lock()
        self._changes: dict[tuple[str, str], Change] = {}
        self._uploads: dict[str, tuple[Any, float]] = {}

    async def upload(self, request: Request) -> Response:
        entry = await received(request, uploads := Uploads())
        with tempfile.NamedTemporaryFile() as archive:
            await asyncio.to_thread(pack, entry, archive)
            archive.flush()
            held = await asyncio.to_thread(lambda: ray.put(Path(archive.name).read_bytes()))
        uploads.close()
        now = time.monotonic()
        self._uploads = {tag: each for tag, each in self._uploads.items() if each[1] > now}
        self._uploads[entry.tag] = held, now + UNUSED_SECONDS
        return JSONResponse({"tag": entry.tag}, 201)

    async def change(self, request: Request) -> Response:
        body, tags = bytes(await read_bytes(request)), []
        if request.method == "PUT":
            tags = parsed(body, AdapterRequest).tags
            if not self._uploads.keys() >= set(tags):
                message = "Each node has a store of its own. Upload it to /admin/entries first."
                raise RequestError(message, status=404, code="entry_not_found", param="tag")
        uploads = tuple(self._uploads[tag][0] for tag in tags)
        call = Call(request.method, request.scope["path"], request.scope["query_string"], body)
        change = Change(0, request.path_params["name"][:100].lower(), call, uploads)
        # The client may leave, but a change that one replica has made must reach them all.
        return await asyncio.shield(self._roll_out(change))

    async def _roll_out(self, change: Change) -> Response:
        async with self._changing:
            change = replace(change, number=self.journal.last + 1)
            try:
                await self._check_release()
                response: Response = await self._replicas.attempt.remote(change, self.journal)
            except (RayError, RayServeException):
                raise replica_lost() from None
            if response.status_code != 200 or self._has_storage:  # The others follow that.
                return response
            models = from_json(bytes(response.body))["models"]
            self._changes |= {(change.name, model): change for model in models}
            by_number = {each.number: each for each in self._changes.values()}
            changes = ray.put([by_number[number] for number in sorted(by_number)])
            self.journal = replace(self.journal, last=change.number, changes=changes)
            others = self._replicas.broadcast("follow", self.journal)
            results = await others.results_async(return_exceptions=True)
            return next((each for each in results if isinstance(each, Response)), response)

    async def _check_release(self) -> None:
        releases = await self._replicas.broadcast("release").results_async(return_exceptions=True)
        if any(isinstance(each, str) and each != self.journal.release for each in releases):
            raise RequestError(
                "Some replicas are of another deploy. Wait for that to end, or if it has failed, "
                "deploy again.",
                status=503,
            )
