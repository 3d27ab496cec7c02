"""End the connection of a request whose large body was refused, once the client has the answer.

uvicorn would read and drop the rest of any length. To close at once is no better: the system then
resets the connection, and the client may lose the answer.
"""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MOST_DROPPED, _LINGER_SECONDS = 32 * 2**20, 2


def closing_unread(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        is_large = int(headers.get("content-length", 0)) > _MOST_DROPPED
        if not (is_unread := is_large or "transfer-encoding" in headers):
            return await app(scope, receive, send)

        async def read() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def answer(message: Message) -> None:
            if is_unread and message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            if not is_unread or "headers" in message or message.get("more_body"):
                return await send(message)
            # While the reply is open, uvicorn reads only what is asked for.
            await send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    dropped = 0
                    while is_unread and dropped < _MOST_DROPPED:
                        dropped += len((await read()).get("body", b""))
                    await asyncio.sleep(_LINGER_SECONDS if is_unread else 0)
            return await send({"type": "http.response.body"})

        return await app(scope, read, answer)

    return guarded
