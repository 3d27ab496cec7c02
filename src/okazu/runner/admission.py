"""One model's queue: it holds requests back until the scheduler releases them."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from copy import copy
from itertools import chain
from typing import NamedTuple

from okazu.engines.contract import Capacity, ServedAdapter
from okazu.engines.sizing import USUAL_SEQUENCE
from okazu.generation import RequestError, queue_full
from okazu.runner.scheduler import Ticket, fair_order, in_the_way, release

_FIRST_GUESS, _LEARNING = 200.0, 0.2
_FIRST_ANSWER = USUAL_SEQUENCE / 2


class Length(NamedTuple):
    """What is known of a sequence before it runs."""

    prompt: int = 0
    most_tokens: int | None = None


class Admission:
    def __init__(self, capacity: Capacity, patience: float, max_queue: int) -> None:
        self._capacity, self._patience, self._max_queue = capacity, patience, max_queue
        self._queues: dict[str, dict[Ticket, asyncio.Future[None]]] = {}
        """For each key that has any, what waits."""
        self._running: dict[Ticket, float] = {}
        """With the tokens that each was charged in advance."""
        self._started: dict[Ticket, float] = {}
        self._stops: dict[Ticket, Callable[[], None]] = {}
        self._served: dict[str, float] = {}
        self._usual: dict[str, float] = defaultdict(lambda: _FIRST_GUESS)
        self._answers: dict[tuple[str, str], float] = defaultdict(lambda: _FIRST_ANSWER)
        """The usual length of an answer, by key and adapter."""
        self._prompts: dict[Ticket, int] = {}
        self._level = 0.0
        """The tokens of the key that last got a turn. An idle key saves up no more than that."""
        self._resident: Container[ServedAdapter] = ()
        self._refusal: RequestError | None = None
        self._is_open = False
        self.attention = asyncio.Event()
        """Set when a request may be waiting for its adapter to be loaded."""

    @property
    def is_idle(self) -> bool:
        return not self._running

    @property
    def is_full(self) -> bool:
        tickets = chain(self._running, *self._queues.values())
        return (
            sum(self._capacity.slots_for(each.tokens) for each in tickets) >= self._capacity.slots
        )

    def is_loaded(self, adapter: ServedAdapter | None) -> bool:
        return not adapter or adapter in self._resident

    def needed(self) -> list[ServedAdapter]:
        """The adapters of what runs, then of what waits, in order."""
        tickets = (*self._running, *self._waiting())
        return list(dict.fromkeys(each.adapter for each in tickets if each.adapter))

    def enter(
        self,
        adapter: ServedAdapter | None,
        count: int,
        *,
        owed: bool = False,
        key: str = "",
        stop: Callable[[], None] | None = None,
        lengths: Sequence[Length] = (),
    ) -> dict[Ticket, asyncio.Future[None]]:
        """Queue all of a request's sequences or none. Each future tells when its turn has come.

        Give `stop` where the key has rivals. It ends the request, for `make_room`.
        """
        if self._refusal:
            raise copy(self._refusal)
        limit = self._max_queue + self._capacity.sequences
        if count > limit:
            raise RequestError(
                f"The request has {count} sequences, but this server holds {limit}. "
                "Split it, or raise OKAZU_MAX_QUEUE."
            )
        lacking = sum(map(len, self._queues.values())) + len(self._running) + count - limit
        if lacking > 0 and not owed:
            self._take_places(key, count, lacking)
        loop, now = asyncio.get_running_loop(), time.monotonic()
        turns: dict[Ticket, asyncio.Future[None]] = {}
        usual = int(self._answers[key, adapter.name if adapter else ""])
        for prompt, most in lengths or [Length()] * count:
            ticket = Ticket(adapter, now, key, bool(stop), prompt + min(usual, most or usual))
            turns[ticket], self._prompts[ticket] = loop.create_future(), prompt
        if stop:
            self._stops |= dict.fromkeys(turns, stop)
        if key not in self._queues:
            self._served[key] = max(self._served.get(key, 0), self._level)
        self._queues.setdefault(key, {}).update(turns)
        if not self.is_loaded(adapter):
            self.attention.set()
        self._release()
        return turns

    def reenter(self, ticket: Ticket) -> asyncio.Future[None]:
        """Back to the head of the queue, for one that never reached the engine."""
        self._served[ticket.key] -= self._running.pop(ticket)
        turn = asyncio.get_running_loop().create_future()
        self._queues[ticket.key] = {ticket: turn} | self._queues.get(ticket.key, {})
        self._release()
        return turn

    def leave(self, ticket: Ticket, tokens: int = 0) -> None:
        """`tokens` is what it read and wrote."""
        self._started.pop(ticket, None)
        self._stops.pop(ticket, None)
        prompt = self._prompts.pop(ticket, 0)
        if not self._dequeue(ticket) and ticket in self._running:
            self._served[ticket.key] += tokens - self._running.pop(ticket)
            if tokens:
                self._usual[ticket.key] += (tokens - self._usual[ticket.key]) * _LEARNING
                kind = ticket.key, ticket.adapter.name if ticket.adapter else ""
                self._answers[kind] += (max(0, tokens - prompt) - self._answers[kind]) * _LEARNING
        self._release()

    def make_room(self, ticket: Ticket, held_seconds: float) -> None:
        """For a key that has nothing running, stop others' sequences that have run for so long."""
        held = Counter(each.key for each in self._running)
        if not self._is_open or held[ticket.key] or ticket not in self._queues.get(ticket.key, ()):
            return
        before = time.monotonic() - held_seconds
        old = [t for t in self._running if t in self._stops and self._started[t] <= before]
        old.sort(key=lambda each: -held[each.key])
        running, is_loaded = list(self._running), self.is_loaded(ticket.adapter)
        if stopped := in_the_way(ticket, running, old, self._capacity, is_loaded):
            # The room is for this key, whatever it has had before.
            least = min(self._served[key] for key in self._queues)
            self._served[ticket.key] = least - sum(self._running.values())
            for each in stopped:
                self._stops[each]()

    def open(self, capacity: Capacity, resident: Container[ServedAdapter]) -> None:
        self._capacity, self._resident = capacity, resident
        self._is_open, self._refusal = True, None
        self._release()

    def close(self, refusal: RequestError | None = None) -> None:
        """Release nothing until the next `open`. What waits keeps its place."""
        self._is_open, self._refusal = False, refusal or self._refusal

    def reject(self, error: RequestError, adapter: ServedAdapter | None = None) -> None:
        """Fail what waits for this adapter, or with none, all that waits."""
        for ticket in [each for each in self._waiting() if adapter in (None, each.adapter)]:
            self._fail(ticket, copy(error))

    def _take_places(self, key: str, count: int, lacking: int) -> None:
        """In a full queue, from the end of whichever key holds more of them than this one would."""
        held = Counter(ticket.key for ticket in self._running)
        held.update({each: len(queue) for each, queue in self._queues.items()})
        # The operator's own requests have no key, and keep their places.
        queues = {
            each: list(queue) for each, queue in self._queues.items() if each not in (key, "")
        }
        taken = []
        for _ in range(lacking):
            most = max((each for each in queues if queues[each]), key=held.__getitem__, default=key)
            if held[most] <= held[key] + count:
                raise queue_full()
            held[most] -= 1
            taken.append(queues[most].pop())
        for ticket in taken:
            self._fail(ticket, queue_full())

    def _waiting(self) -> Iterator[Ticket]:
        if len(self._queues) > 1:
            return fair_order(self._queues, self._served, self._usual)
        return iter(next(iter(self._queues.values()), ()))

    def _dequeue(self, ticket: Ticket) -> asyncio.Future[None] | None:
        turn = self._queues.get(ticket.key, {}).pop(ticket, None)
        if turn and not self._queues[ticket.key]:
            del self._queues[ticket.key]
        return turn

    def _fail(self, ticket: Ticket, error: RequestError) -> None:
        if (turn := self._dequeue(ticket)) and not turn.done():
            turn.set_exception(error)

    def _release(self) -> None:
        if not self._is_open:
            return
        state = self._waiting(), list(self._running), self._capacity
        for ticket in release(*state, self._patience, time.monotonic(), self._resident):
            advanced = sum(n for each, n in self._running.items() if each.key == ticket.key)
            self._level = max(self._level, self._served[ticket.key] - advanced)
            self._running[ticket] = self._usual[ticket.key]
            self._started[ticket] = time.monotonic()
            self._served[ticket.key] += self._running[ticket]
            if (turn := self._dequeue(ticket)) and not turn.done():  # A cancelled one will leave.
                turn.set_result(None)
        first = next(self._waiting(), None)
        if first and not self.is_loaded(first.adapter):
            self.attention.set()
