"""The sequences of one request, running side by side, as one stream of events."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from okazu.engines.wire import EngineLost, NeverSent
from okazu.generation import (
    Delta,
    Event,
    Finish,
    GenerationRequest,
    RequestError,
    client_left,
    joined,
    queue_timeout,
)
from okazu.runner.callers import CALLER
from okazu.runner.checks import rough_tokens
from okazu.runner.metrics import Usage
from okazu.runner.routing import Route
from okazu.runner.scheduler import Ticket
from okazu.runner.shaping import filtered, inlined
from okazu.runner.structured import answer_as_text, as_one_more_tool, checked, has_both, needs_check
from okazu.runner.supervisor import Supervisor

_OWED_SECONDS, _MOST_EXTENSIONS = 3600, 4
_MOST_EVENTS = 64


class Sequences:
    """Iterate for lists of (index, event): what has come since the last one. Always `cancel`.

    Events are buffered, up to the answers' own length, so a slow reader holds no slot. It would
    otherwise hold up every other adapter too.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        route: Route,
        requests: Sequence[GenerationRequest],
        *,
        owed: bool = False,
    ) -> None:
        """An `owed` request is the operator's own, and so outlasts a full queue."""
        self._supervisor, self.route = supervisor, route
        self._tally = supervisor.tally.adapters[route.adapter.name if route.adapter else ""]
        self.id, self.key = uuid.uuid4().hex, "" if owed else CALLER.get().key
        self._usage = (
            supervisor.tally.usage[self.key, route.adapter.name if route.adapter else ""]
            if not owed
            else Usage()
        )
        self._tokens = [0] * len(requests)
        """What each has read and written, as far as is known."""
        self.on_answer: Callable[[int, Delta, Finish], None] | None = None
        """Called for each sequence that ends well, with what its client gets."""
        self._buffer: deque[tuple[int, Event]] = deque()
        self.error: Exception | None = None
        self.finished: dict[int, Finish] = {}
        self._changed = asyncio.Event()
        self._tasks = []
        turns = supervisor.admission.enter(route.adapter, len(requests), owed=owed, key=self.key)
        # It ends with the first turn, because the rest wait for the request's own sequences.
        self._timeout = max(supervisor.settings.queue_timeout, _OWED_SECONDS * owed)
        self._deadline = asyncio.get_running_loop().call_later(self._timeout, self._expire)
        for index, (ticket, turn) in enumerate(turns.items()):
            task = asyncio.create_task(self._run(index, ticket, turn, requests[index]))
            # Not a `finally`: a task that is cancelled before its first step runs none of its body.
            task.add_done_callback(partial(self._leave, index, ticket))
            self._tasks.append(task)

    def __aiter__(self) -> "Sequences":
        return self

    async def __anext__(self) -> list[tuple[int, Event]]:
        while not self._buffer:
            if self.error:
                raise self.error
            if len(self.finished) == len(self._tasks):
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        # Only so many at once, for a reader that has fallen far behind.
        return [self._buffer.popleft() for _ in range(min(len(self._buffer), _MOST_EVENTS))]

    async def whole(self) -> list[tuple[Delta, Finish]]:
        """Each sequence's answer, in order."""
        deltas: list[list[Delta]] = [[] for _ in self._tasks]
        try:
            async for events in self:
                for index, event in events:
                    if isinstance(event, Delta):
                        deltas[index].append(event)
        finally:
            self.cancel()
        return [(joined(each), self.finished[index]) for index, each in enumerate(deltas)]

    def cancel(self) -> None:
        if len(self.finished) < len(self._tasks):
            self._fail(client_left())

    def _leave(self, index: int, ticket: Ticket, _: object) -> None:
        self._supervisor.admission.leave(ticket, self._tokens[index])

    def _expire(self, extensions: int = 0) -> None:
        if self._supervisor.changes and extensions < _MOST_EXTENSIONS:
            later = asyncio.get_running_loop().call_later
            self._deadline = later(self._timeout, self._expire, extensions + 1)
            return
        self._fail(queue_timeout(self._timeout))

    def _fail(self, error: Exception) -> None:
        if not self.error:
            self.error = error
            self._tally.errors[error_code(error)] += 1
            self._usage.errors += 1
        self._deadline.cancel()
        for task in self._tasks:
            task.cancel()
        self._changed.set()

    async def _run(
        self, index: int, ticket: Ticket, turn: asyncio.Future[None], request: GenerationRequest
    ) -> None:
        try:
            try:
                await self._answer(index, ticket, turn, request)
            except NeverSent:
                self._deadline.cancel()
                self._deadline = asyncio.get_running_loop().call_later(self._timeout, self._expire)
                await self._answer(
                    index, ticket, self._supervisor.admission.reenter(ticket), request
                )
        except Exception as error:
            self._fail(error)

    async def _answer(
        self, index: int, ticket: Ticket, turn: asyncio.Future[None], request: GenerationRequest
    ) -> None:
        tally, supervisor, behaviour = self._tally, self._supervisor, self.route.behaviour
        tally.queue_depth += 1
        try:
            await turn
        finally:
            tally.queue_depth -= 1
        self._deadline.cancel()
        tally.queue_wait_seconds.observe(time.monotonic() - ticket.arrived)
        request = replace(request, tenant=self.key) if self.key else request
        self._tokens[index] = rough_tokens(request)
        kept: list[Delta] = []
        if has_both(request):
            events = answer_as_text(supervisor.stream(ticket.adapter, as_one_more_tool(request)))
        else:
            events = supervisor.stream(ticket.adapter, request)
        events, begun = checked(events, request) if needs_check(request) else events, False
        if behaviour.reasoning == "inline" and request.schema is None:
            events = inlined(events)
        if behaviour.output:
            tokenize = supervisor.session.tokenize if request.token_ids else None
            events = filtered(events, behaviour, tokenize)
        tally.running += 1
        try:
            async with aclosing(events):
                async for event in events:
                    if not begun:
                        begun = True
                        tally.time_to_first_token_seconds.observe(time.monotonic() - ticket.arrived)
                    if isinstance(event, Finish):
                        self._finish(index, event, kept)
                    else:
                        self._tokens[index] += 1
                        if self.on_answer:
                            kept.append(event)
                    self._buffer.append((index, event))
                    self._changed.set()
        except NeverSent as error:
            raise EngineLost if begun else error from None
        finally:
            tally.running -= 1

    def _finish(self, index: int, end: Finish, deltas: list[Delta]) -> None:
        self.finished[index], self._tokens[index] = end, end.prompt_tokens + end.completion_tokens
        for counts in (self._tally, self._usage):
            counts.prompt_tokens += end.prompt_tokens
            counts.completion_tokens += end.completion_tokens
        if self.on_answer:
            self.on_answer(index, joined(deltas), end)


def error_code(error: Exception) -> str:
    if not isinstance(error, RequestError):
        return "internal"
    return error.code or {499: "client_left"}.get(error.status, "invalid_request")
