"""The admin routes that change adapters. One replica makes a change, and the others follow it."""

import asyncio
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response

from okazu.api.admin import received
from okazu.api.bodies import read_bytes
from okazu.cluster.calls import Call
from okazu.cluster.relay import replica_lost
from okazu.generation import RequestError
from okazu.store.shared import Storage


class Admin:
    def __init__(self, replicas: Any, storage: Storage, deploy: str) -> None:
        self._replicas, self._storage, self._deploy = replicas, storage, deploy

    async def upload(self, request: Request) -> Response:
        return await received(request, self._storage.push)

    async def change(self, request: Request) -> Response:
        body, name = bytes(await read_bytes(request)), request.path_params["name"][:100].lower()
        call = Call(request.method, request.scope["path"], request.scope["query_string"], body)
        # The client may leave, but a change that one replica has made must reach them all.
        return await asyncio.shield(self._roll_out(name, call))

    async def _roll_out(self, name: str, call: Call) -> Response:
        try:
            if any(isinstance(d, str) and d != self._deploy for d in await self._ask("deploy")):
                raise RequestError(
                    "Some replicas are of another deploy. Wait for that to end, or if it has "
                    "failed, deploy again.",
                    status=503,
                )
            response: Response = await self._replicas.attempt.remote(call)
            if response.status_code == 200 and False in await self._ask("follow", name):
                message = f"A replica could not take up {name}, and tries again. See its log."
                raise RequestError(message, status=502, code="storage_error")
        except (RayError, RayServeException):
            raise replica_lost() from None
        return response

    async def _ask(self, method: str, *arguments: object) -> Any:
        asked = self._replicas.broadcast(method, *arguments)
        return await asked.results_async(return_exceptions=True)
