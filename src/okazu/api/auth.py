"""API keys. With one set, every route is closed but those that are named as open."""

import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from okazu.api.errors import error_response
from okazu.generation import RequestError


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Collection[str], open_paths: Collection[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in self._open_paths or self._known(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            error = RequestError(
                "The API key is missing or wrong. Send one of the server's OKAZU_API_KEY as "
                "`Authorization: Bearer KEY`.",
                status=401,
                code="invalid_api_key",
            )
            await error_response(error)(scope, receive, send)

    def _known(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1")
        return scheme.lower() == "bearer" and any(hmac.compare_digest(given, k) for k in self._keys)
