"""Send a generation to the client, and end the generation when the client goes."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from okazu.api.errors import error_body, error_response
from okazu.generation import RequestError
from okazu.runner.sequences import Sequences

# The last one stops nginx from holding a stream back.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def server_events(payloads: Iterable[object]) -> bytes:
    return b"".join(b"data: %b\n\n" % to_json(payload) for payload in payloads)


class Reply(Response):
    """`parts` reads `sequences`, and yields a whole JSON body or else server-sent events.

    Headers wait for the first part, so that a refusal by the engine still gets its own status.
    """

    def __init__(self, sequences: Sequences, parts: AsyncIterator[bytes], *, stream: bool) -> None:
        self._sequences, self._parts, self._stream = sequences, parts, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            first = await anext(self._parts)
            if self._stream:
                await self._send_stream(first, send)
            else:
                await Response(first, media_type="application/json")(scope, receive, send)
        except RequestError as error:
            await error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()
            self._sequences.cancel()

    async def _send_stream(self, first: bytes, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        last = b""
        try:
            async for part in self._parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})
        except RequestError as error:
            last = server_events([error_body(error)])
        await send({"type": "http.response.body", "body": last})

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._sequences.cancel()
