"""Hand BentoML's span to the runner, which describes a generation on it, and to the log."""

from opentelemetry.trace import get_current_span
from starlette.types import ASGIApp, Receive, Scope, Send

from okazu.runner.tracing import SPAN


def describing_span(app: ASGIApp) -> ASGIApp:
    """For okazu's own routes."""

    async def described(scope: Scope, receive: Receive, send: Send) -> None:
        token = SPAN.set(get_current_span())
        try:
            await app(scope, receive, send)
        finally:
            SPAN.reset(token)

    return described


def noting_span(app: ASGIApp) -> ASGIApp:
    """For every route. The access log writes its line outside the middleware that has the span."""

    async def noted(scope: Scope, receive: Receive, send: Send) -> None:
        scope.get("okazu", {})["span"] = get_current_span()
        await app(scope, receive, send)

    return noted
