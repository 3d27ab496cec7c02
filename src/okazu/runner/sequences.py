"""The sequences of one request, running side by side, as one stream of events."""

import asyncio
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
from okazu.runner.admission import Length
from okazu.runner.callers import CALLER
from okazu.runner.checks import rough_tokens
from okazu.runner.memory import HOLD
from okazu.runner.meter import Meter
from okazu.runner.metrics import ModelTally
from okazu.runner.routing import Route
from okazu.runner.scheduler import Ticket
from okazu.runner.shaping import filtered, inlined
from okazu.runner.structured import answer_as_text, as_one_more_tool, checked, has_both, needs_check
from okazu.runner.supervisor import Supervisor

_OWED_SECONDS, _MOST_EXTENSIONS = 3600, 4
_MOST_EVENTS = 64
# The bytes that each takes, here and in the reply that is made of it.
_EVENT_BYTES, _LOGPROB_BYTES, _ID_BYTES, _NUMBER_BYTES = 200, 600, 50, 50
_PROMPT_TOKEN_BYTES = 12
"""For each sequence's own copies: to the engine, and in a reply that repeats the prompt."""


class Sequences:
    """Iterate for lists of (index, event): what has come since the last one. Always `cancel`.

    Events are buffered, up to the answers' own length, so a slow reader holds no slot. It would
    otherwise hold up every other adapter too. They count against the memory of the HTTP request.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        route: Route,
        requests: Sequence[GenerationRequest],
        *,
        owed: bool = False,
        meter: Meter | None = None,
    ) -> None:
        """An `owed` request is the operator's own, and so outlasts a full queue.

        Without a `meter`, it shows in the queue, but in no version's counts or times.
        """
        self._supervisor, self.route = supervisor, route
        self._tally = supervisor.tally.adapters[route.adapter_name]
        self._meter = meter or Meter(route, ModelTally())
        self.id, self.key = uuid.uuid4().hex, "" if owed else CALLER.get().key
        self._tokens = [0] * len(requests)
        """What each has read and written, as far as is known."""
        self.on_answer: Callable[[int, Delta, Finish], None] | None = None
        """Called for each sequence that ends well, with what its client gets."""
        self._buffer: deque[tuple[int, Event]] = deque()
        self.error: Exception | None = None
        self.finished: dict[int, Finish] = {}
        self._changed = asyncio.Event()
        self._hold, self._is_kept = HOLD.get(), False
        self._most_bytes = sum(_logprob_bytes(each, supervisor.context) for each in requests)
        self._tasks = []
        stop = self._give_way if self.key and supervisor.settings.has_several_keys else None
        lengths = [Length(rough_tokens(each), each.sampling.max_tokens) for each in requests]
        turns = supervisor.admission.enter(
            route.adapter, len(requests), owed=owed, key=self.key, stop=stop, lengths=lengths
        )
        # It ends with the first turn, because the rest wait for the request's own sequences.
        self._timeout = max(supervisor.settings.queue_timeout, _OWED_SECONDS * owed)
        later = asyncio.get_running_loop().call_later
        if stop:
            self._deadline = later(self._timeout / 2, self._insist, next(iter(turns)))
        else:
            self._deadline = later(self._timeout, self._expire)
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
        events = [self._buffer.popleft() for _ in range(min(len(self._buffer), _MOST_EVENTS))]
        if not self._is_kept:
            self._hold.give_back(sum(_event_bytes(event) for _, event in events))
        return events

    async def whole(self) -> list[tuple[Delta, Finish]]:
        """Each sequence's answer, in order."""
        deltas: list[list[Delta]] = [[] for _ in self._tasks]
        self._is_kept = True
        try:
            if len(self._tasks) > 1:  # One answer alone often has a max_tokens far above its need.
                self._hold.check(self._most_bytes)
            async for events in self:
                for index, event in events:
                    if isinstance(event, Delta):
                        deltas[index].append(event)
        except RequestError as error:
            self.fail(error)
            raise
        finally:
            self.cancel()
        return [(joined(each), self.finished[index]) for index, each in enumerate(deltas)]

    def cancel(self) -> None:
        self.fail(client_left())

    def fail(self, error: RequestError) -> None:
        """End what is unfinished. The reader gets the error after what has come."""
        if len(self.finished) < len(self._tasks):
            self._fail(error)

    def _leave(self, index: int, ticket: Ticket, _: object) -> None:
        self._supervisor.admission.leave(ticket, self._tokens[index])

    def _insist(self, ticket: Ticket) -> None:
        """Half of its time in the queue is over."""
        self._deadline = asyncio.get_running_loop().call_later(self._timeout / 2, self._expire)
        self._supervisor.admission.make_room(ticket, self._timeout / 4)

    def _give_way(self) -> None:
        message = (
            f"The answer was ended, because it kept another key waiting for {self._timeout / 2:g} "
            "s. Send it again with a lower max_tokens, or raise OKAZU_QUEUE_TIMEOUT."
        )
        self.fail(RequestError(message, status=429, code="preempted"))

    def _expire(self, extensions: int = 0) -> None:
        if self._supervisor.changes and extensions < _MOST_EXTENSIONS:
            later = asyncio.get_running_loop().call_later
            self._deadline = later(self._timeout, self._expire, extensions + 1)
            return
        self._fail(queue_timeout(self._timeout))

    def _fail(self, error: Exception) -> None:
        if not self.error:
            self.error = error
            self._meter.failed(error)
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
        self._meter.had_turn(ticket.arrived)
        request = replace(request, tenant=self.key) if self.key else request
        self._tokens[index] = rough_tokens(request)
        kept: list[Delta] = []
        sent = as_one_more_tool(request) if has_both(request) else request
        events = self._meter.paced(supervisor.stream(ticket.adapter, sent))
        if has_both(request):
            events = answer_as_text(events)
        events, begun = checked(events, request) if needs_check(request) else events, False
        if behaviour.reasoning == "inline" and request.schema is None:
            events = inlined(events)
        if behaviour.output and not request.labels:
            tokenize = supervisor.session.tokenize if request.token_ids else None
            events = filtered(events, behaviour, tokenize)
        self._hold.take(self._tokens[index] * _PROMPT_TOKEN_BYTES)
        if request.echo:
            self._hold.check(_logprob_bytes(request, supervisor.context))
        tally.running += 1
        try:
            async with aclosing(events):
                async for event in events:
                    self._hold.take(_event_bytes(event))
                    if not begun:
                        begun = True
                        self._meter.began(ticket.arrived)
                    if isinstance(event, Finish):
                        self._finish(index, event, kept)
                    else:
                        self._tokens[index] += 1
                        if self.on_answer:
                            kept.append(replace(event, logprobs=()) if event.logprobs else event)
                    self._buffer.append((index, event))
                    self._changed.set()
        except NeverSent as error:
            raise EngineLost if begun else error from None
        finally:
            tally.running -= 1

    def _finish(self, index: int, end: Finish, deltas: list[Delta]) -> None:
        self.finished[index], self._tokens[index] = end, end.prompt_tokens + end.completion_tokens
        self._meter.finished(end)
        if len(self.finished) == len(self._tasks):
            self._meter.answered(self.id, [self.finished[i] for i in range(len(self._tasks))])
        if self.on_answer:
            self.on_answer(index, joined(deltas), end)


def _event_bytes(event: Event) -> int:
    if isinstance(event, Finish):
        numbers = sum(map(len, event.vectors)) // 4
        return numbers * _NUMBER_BYTES + len(event.prompt_token_ids) * _ID_BYTES
    if not event.logprobs:
        return _EVENT_BYTES
    return _EVENT_BYTES + sum(1 + len(t.alternatives) for t in event.logprobs) * _LOGPROB_BYTES


def _logprob_bytes(request: GenerationRequest, context: int) -> int:
    """For an answer of the length that it asks for."""
    if request.logprobs is None:
        return 0
    tokens = (request.sampling.max_tokens or 0) + (rough_tokens(request) if request.echo else 0)
    return min(tokens, context) * (1 + request.logprobs) * _LOGPROB_BYTES
