"""BentoML's middleware, arranged for long streams and for API keys."""

from collections.abc import Sequence

from bentoml._internal.server.http.traffic import TimeoutMiddleware
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from okazu.api.auth import RequireKey

_HEALTH = ("/livez", "/readyz", "/healthz")


def arranged(stack: Sequence[Middleware], keys: Sequence[str], prefix: str) -> list[Middleware]:
    """Keys are checked first, but for CORS: a browser's preflight request carries none."""
    cors, rest = [], []
    for each in stack:
        kind: object = each.cls
        if kind is CORSMiddleware:
            cors.append(each)
        elif kind is TimeoutMiddleware:
            rest.append(Middleware(_Bypass, each, f"{prefix}/v1/"))
        elif getattr(kind, "__name__", "") == "OpenTelemetryMiddleware":
            # Otherwise it opens a span for every token.
            each.kwargs["exclude_spans"] = ["send", "receive"]
            rest.append(each)
        else:
            rest.append(each)
    auth = [Middleware(RequireKey, keys, [prefix + path for path in _HEALTH])] if keys else []
    return [*cors, *auth, *rest]


class _Bypass:
    """Leaves `traffic.timeout` to the user's own methods. A long answer is no failure."""

    def __init__(self, app: ASGIApp, middleware: Middleware, path_prefix: str) -> None:
        self._app, self._path_prefix = app, path_prefix
        self._wrapped = middleware.cls(app, *middleware.args, **middleware.kwargs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        bypassed = scope.get("path", "").startswith(self._path_prefix)
        await (self._app if bypassed else self._wrapped)(scope, receive, send)
