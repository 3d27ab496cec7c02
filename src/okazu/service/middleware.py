"""BentoML's middleware, arranged for long streams, for keys, and for the open network."""

from collections.abc import Callable, Collection, Sequence

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from okazu.api.access import AccessLog
from okazu.api.auth import RequireKey
from okazu.settings import Settings


def arranged(
    stack: Sequence[Middleware],
    settings: Settings,
    prefix: str,
    fixed_paths: Collection[str],
    is_ours: Callable[[str], bool],
) -> list[Middleware]:
    """Keys are checked first, but for CORS: a browser's preflight request carries none."""
    cors, rest = [], []
    for each in stack:
        match getattr(each.cls, "__name__", ""):
            case "CORSMiddleware":
                cors.append(each)
            case "TimeoutMiddleware":  # A long answer is no failure.
                rest.append(Middleware(_Where, each, lambda path: not is_ours(path)))
            case "RunnerTrafficMetricsMiddleware":  # It keeps a series for every path that it sees.
                rest.append(Middleware(_Where, each, fixed_paths.__contains__))
            case "OpenTelemetryMiddleware":  # It would open a span for every token.
                each.kwargs["exclude_spans"] = ["send", "receive"]
                rest.append(each)
            case "AccessLogMiddleware":
                pass
            case _:
                rest.append(each)
    return [Middleware(AccessLog, prefix), *cors, Middleware(RequireKey, settings, prefix), *rest]


class _Where:
    """A middleware for some paths only."""

    def __init__(
        self, app: ASGIApp, middleware: Middleware, applies: Callable[[str], bool]
    ) -> None:
        self._app, self._applies = app, applies
        self._wrapped = middleware.cls(app, *middleware.args, **middleware.kwargs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        applies = self._applies(scope.get("path", ""))
        await (self._wrapped if applies else self._app)(scope, receive, send)
