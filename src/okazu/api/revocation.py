"""End a request whose key is revoked while it is being answered."""

import asyncio
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from okazu.api.errors import error_response
from okazu.generation import RequestError

_LOOK_SECONDS = 0.5


def until_revoked(app: ASGIApp, is_revoked: Callable[[], bool]) -> ASGIApp:
    """A generation ends with its dialect's own error. Anything else is cancelled."""

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        loop, has_begun = asyncio.get_running_loop(), False
        notes, limit = scope.setdefault("okazu", {}), asyncio.timeout(None)

        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if not is_revoked():
                timer = loop.call_later(_LOOK_SECONDS, look)
            elif sequences := notes.get("sequences"):
                sequences.fail(_revoked())
            else:
                limit.reschedule(loop.time())

        async def noted(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        timer = loop.call_later(_LOOK_SECONDS, look)
        try:
            async with limit:
                await app(scope, receive, noted)
        except TimeoutError:
            if not limit.expired():
                raise
            if not has_begun and scope["type"] == "http":
                await error_response(_revoked())(scope, receive, send)
        finally:
            timer.cancel()

    return watched


def _revoked() -> RequestError:
    message = "The API key was revoked. Ask the server's operator for a new one."
    return RequestError(message, status=401, code="invalid_api_key")
