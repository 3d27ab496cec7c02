"""An HTTP request as a value that travels to a replica, and what comes back."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Message

from okazu.runner.callers import CALLER, Caller

_PROMPT_BATCHES = 4
"""These are never held back: the headers, a chat's role, and the first tokens."""


@dataclass(frozen=True)
class Call:
    """It has no headers, so no key leaves the gateway."""

    method: str
    path: str
    query: bytes = b""
    body: bytes = b""
    caller: Caller = field(default_factory=Caller)

    async def answered(
        self, app: ASGIApp, notes: dict[str, Any], pause: Callable[[], float] = lambda: 0
    ) -> AsyncGenerator[list[Message]]:
        """The app's messages, as many at once as come in a pause. To close this disconnects."""
        scope: dict[str, Any] = {
            "type": "http",
            "method": self.method,
            "path": self.path,
            "headers": [],
        }
        scope |= {"query_string": self.query, "okazu": notes}
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": self.body})
        sent: list[Message] = []
        changed = asyncio.Event()

        async def send(message: Message) -> None:
            if sent and sent[-1]["type"] == message["type"] == "http.response.body":
                message = {**message, "body": sent.pop()["body"] + message["body"]}
            sent.append(message)
            changed.set()

        async def run() -> None:
            CALLER.set(self.caller)
            await app(scope, inbox.get, send)

        task = asyncio.create_task(run())
        task.add_done_callback(lambda _: changed.set())
        batches = 0
        try:
            while sent or not task.done():
                if not sent:
                    changed.clear()
                    await changed.wait()
                    continue
                batch, sent = sent, []
                yield batch
                if (batches := batches + 1) >= _PROMPT_BATCHES:
                    await asyncio.wait([task], timeout=pause())
            task.result()
        finally:
            task.cancel()

    async def response(self, app: ASGIApp) -> Response:
        start, *parts = [each async for batch in self.answered(app, {}) for each in batch]
        response = Response(b"".join(each["body"] for each in parts), start["status"])
        response.raw_headers = start["headers"]
        return response


@dataclass(frozen=True)
class Taken:
    """A replica's first word, with the full name of the model that the call asked for."""

    model: str | None
    declined: bool = False
    """Whether it leaves the call to another, because it is full or restarts."""


@dataclass(frozen=True)
class Part:
    messages: list[Message]
    generation: dict[str, object] = field(default_factory=dict)
    """For the access log, with the last part."""

    @property
    def tokens(self) -> int:
        counts = (self.generation.get(each) for each in ("prompt_tokens", "completion_tokens"))
        return sum(each for each in counts if isinstance(each, int))
