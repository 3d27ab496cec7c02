"""Send a generation to the client, and end the generation when the client goes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from okazu.api.bodies import SLOW_CLIENT_SECONDS
from okazu.api.errors import error_body, error_response
from okazu.generation import JsonObject, RequestError
from okazu.runner.sequences import Sequences
from okazu.runner.tracing import SPAN

JSON, TEXT, EVENTS, LINES = (
    "application/json",
    "text/plain",
    "text/event-stream",
    "application/x-ndjson",
)
DONE = b"data: [DONE]\n\n"
# The last one stops nginx from holding a stream back.
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def json_line(payload: object) -> bytes:
    """In ASCII, because many clients also end a line at U+2028 and its kind."""
    return to_json(payload, ensure_ascii=True) + b"\n"


def server_events(payloads: Iterable[object]) -> bytes:
    return b"".join(b"data: %b\n" % json_line(payload) for payload in payloads)


def named_events(payloads: Iterable[JsonObject]) -> bytes:
    """Each under the name in its `type`."""
    return b"".join(b"event: %b\n%b" % (p["type"].encode(), server_events([p])) for p in payloads)


class Reply(Response):
    """`parts` reads `sequences`, and yields one whole body, or else a stream's parts.

    Headers wait for the first part, so that a refusal by the engine still gets its own status.
    """

    def __init__(
        self,
        sequences: Sequences,
        parts: AsyncIterator[bytes],
        kind: str,
        *,
        aborts: bool = False,
        failure: Callable[[RequestError], bytes] | None = None,
    ) -> None:
        """`aborts` is for clients that would take an error event and the end for a whole answer.

        `failure` writes that event, for a dialect that has its own.
        """
        self._failure = failure
        self._sequences, self._parts, self._kind, self._aborts = sequences, parts, kind, aborts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope.get("okazu", {})["sequences"] = self._sequences
        sequences = self._sequences
        names = {"x-okazu-version": sequences.route.version, "x-okazu-answer": sequences.id}
        if self._kind in (EVENTS, LINES):
            SPAN.get().set_attribute("gen_ai.request.stream", True)
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            first = await anext(self._parts)
            if self._kind in (EVENTS, LINES):
                with suppress(TimeoutError):  # To return mid-body closes the connection.
                    await self._send_stream(first, names, send)
            else:
                await Response(first, headers=names, media_type=self._kind)(scope, receive, send)
        except RequestError as error:
            await error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()
            self._sequences.cancel()

    async def _send_stream(self, first: bytes, names: dict[str, str], send: Send) -> None:
        async def put(part: bytes, more: bool = True) -> None:
            async with asyncio.timeout(SLOW_CLIENT_SECONDS):
                await send({"type": "http.response.body", "body": part, "more_body": more})

        headers = [(b"content-type", f"{self._kind}; charset=utf-8".encode()), *_STREAM_HEADERS]
        headers += [(name.encode(), value.encode()) for name, value in names.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await put(first)
        try:
            async for part in self._parts:
                await put(part)
        except RequestError as error:
            body = error_body(error)
            usual = server_events([body]) if self._kind == EVENTS else json_line(body)
            await put(self._failure(error) if self._failure else usual)
            if self._aborts and error.status != 499:
                return
        await put(b"", more=False)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._sequences.cancel()
