"""The one way in: keys, rates, the log, health and metrics. All else goes to a replica."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from okazu.api.access import AccessLog
from okazu.api.app import no_such_route
from okazu.api.auth import RequireKey
from okazu.api.bodies import read_bytes
from okazu.api.cors import with_cors
from okazu.api.errors import error_response
from okazu.api.holding import within_memory
from okazu.bundle.exports import Export
from okazu.cluster.admin import Admin
from okazu.cluster.calls import Call
from okazu.cluster.metrics import cluster_metrics
from okazu.cluster.relay import Relay
from okazu.generation import RequestError
from okazu.runner.callers import CALLER
from okazu.service.logs import log_to_stderr
from okazu.settings import load_settings, refuse_empty_keys
from okazu.store.shared import Storage

# A full replica answers these too only when one of its requests ends.
_READY_SECONDS, _METRICS_SECONDS = 2, 8


class Gateway:
    def __init__(
        self, replicas: Any, export: Export, given: Mapping[str, Any], deploy: str
    ) -> None:
        self._settings, self._replicas = load_settings(**given), replicas
        refuse_empty_keys(self._settings)
        log_to_stderr(self._settings)
        self._relay = Relay(replicas, self._settings)
        self._admin = Admin(replicas, Storage(self._settings.storage or export.url, deploy), deploy)
        self._checking: asyncio.Future[bool] | None = None
        routes = [
            *(Route(path, self._live) for path in ("/livez", "/healthz")),
            *(Route(path, self._ready) for path in ("/readyz", "/health")),
            Route("/metrics", self._metrics),
        ]
        if self._settings.admin_key:
            routes += [
                Route("/admin/entries", self._admin.upload, methods=["POST"]),
                Route("/admin/adapters/{name}", self._admin.change, methods=["PUT", "DELETE"]),
            ]
        self._routes, self._was_given_key = routes, bool(given.keys() & {"api_key", "keys_file"})

    async def was_given_key(self) -> bool:
        return self._was_given_key

    def __serve_build_asgi_app__(self) -> ASGIApp:
        # Ray's proxy gives each reply its X-Request-ID.
        app = with_cors(
            RequireKey(within_memory(self._dispatch), self._settings, ""), self._settings
        )
        return AccessLog(app, "", tags_replies=False)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await Router()(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            for route in self._routes:
                match, found = route.matches(scope)
                if match is match.FULL:
                    scope.update(found)
                    await (await route.endpoint(request))(scope, receive, send)
                    return
            if scope["path"].startswith("/admin/") and not self._settings.admin_key:
                await (await no_such_route(request, LookupError()))(scope, receive, send)
                return
            body = bytes(await read_bytes(request))
            call = Call(request.method, scope["path"], scope["query_string"], body, CALLER.get())
            await self._relay(call, scope, send)
        except RequestError as error:
            await error_response(error)(scope, receive, send)

    async def _live(self, _: Request) -> Response:
        return PlainTextResponse("\n")

    async def _ready(self, _: Request) -> Response:
        """While any replica is."""
        if not self._checking or self._checking.done():
            self._checking = asyncio.ensure_future(self._any_ready())
        if not await asyncio.shield(self._checking):
            raise RequestError("No replica is ready.", status=503, code="engine_stopped")
        return JSONResponse({"status": "ok"})

    async def _any_ready(self) -> bool:
        answers = await self._ask_all("ready", _READY_SECONDS)
        return self._relay.turns.running > 0 if answers is None else any(answers)

    async def _metrics(self, _: Request) -> Response:
        texts = dict(await self._ask_all("metrics", _METRICS_SECONDS) or ())
        waiting, errors = self._relay.waiting.copy(), self._relay.errors.copy()
        text = await asyncio.to_thread(cluster_metrics, texts, waiting, errors)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _ask_all(self, method: str, seconds: float) -> list[Any] | None:
        with suppress(TimeoutError, RayServeException):
            asked = self._replicas.broadcast(method)
            answers = await asked.results_async(timeout_s=seconds, return_exceptions=True)
            return [each for each in answers if not isinstance(each, BaseException)]
        return None
