"""BentoML's middleware, arranged for long streams, for keys, and for the open network."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from starlette.middleware import Middleware
from starlette.middleware import cors as starlette_cors
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from okazu import bentoml_internals as bentoml
from okazu.api.access import AccessLog
from okazu.api.auth import RequireKey
from okazu.api.cors import with_cors
from okazu.api.spans import noting_span
from okazu.api.unread import closing_unread
from okazu.settings import Settings


def arranged(
    stack: Sequence[Middleware],
    settings: Settings,
    prefix: str,
    fixed_paths: Collection[str],
    users_routes: Sequence[BaseRoute],
) -> list[Middleware]:
    """Keys are checked first, but for CORS: a browser's preflight request carries none."""

    def is_users(scope: Scope) -> bool:
        return any(route.matches(scope)[0] is Match.FULL for route in users_routes)

    cors: list[Middleware] = [Middleware(with_cors, settings)]
    rest, origin_checks = [], []
    for each in stack:
        kind: object = each.cls
        match kind:
            case starlette_cors.CORSMiddleware:
                cors.append(each)
                rules = starlette_cors.CORSMiddleware(Response(), **cast(Any, each.kwargs))
                origin_checks.append(rules.is_allowed_origin)
            case bentoml.TimeoutMiddleware:
                # A long answer is no failure, and its timers linger.
                rest.append(Middleware(_Where, each, is_users))
            case bentoml.RunnerTrafficMetricsMiddleware:
                # It keeps a series for every path that it sees.
                rest.append(Middleware(_Where, each, lambda scope: scope["path"] in fixed_paths))
            case bentoml.OpenTelemetryMiddleware:  # It would open a span for every token.
                each.kwargs["exclude_spans"] = ["send", "receive"]
                rest += [each, Middleware(noting_span)]
            case bentoml.AccessLogMiddleware:
                pass
            case _:
                rest.append(each)
    first = [Middleware(closing_unread), Middleware(AccessLog, prefix)]
    return [*first, *cors, Middleware(RequireKey, settings, prefix, origin_checks), *rest]


class _Where:
    """A middleware for some requests only."""

    def __init__(
        self, app: ASGIApp, middleware: Middleware, applies: Callable[[Scope], bool]
    ) -> None:
        self._app, self._applies = app, applies
        self._wrapped = middleware.cls(app, *middleware.args, **middleware.kwargs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        applies = scope["type"] == "http" and self._applies(scope)
        await (self._wrapped if applies else self._app)(scope, receive, send)
