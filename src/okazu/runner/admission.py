"""One model's queue: it holds requests back until the scheduler releases them."""

import asyncio
import time
from collections.abc import Container
from copy import copy

from okazu.engines.contract import Capacity, ServedAdapter
from okazu.generation import RequestError, queue_full
from okazu.runner.scheduler import Ticket, release


class Admission:
    def __init__(self, capacity: Capacity, patience: float, max_queue: int) -> None:
        self._capacity, self._patience, self._max_queue = capacity, patience, max_queue
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}
        self._running: list[Ticket] = []
        self._resident: Container[ServedAdapter] = ()
        self._refusal: RequestError | None = None
        self._is_open = False
        self.attention = asyncio.Event()
        """Set when a request may be waiting for its adapter to be loaded."""

    @property
    def is_idle(self) -> bool:
        return not self._running

    def is_loaded(self, adapter: ServedAdapter | None) -> bool:
        return not adapter or adapter in self._resident

    def needed(self) -> list[ServedAdapter]:
        """The adapters of what runs, then of what waits, in order."""
        return list(dict.fromkeys(t.adapter for t in (*self._running, *self._waiting) if t.adapter))

    def enter(
        self, adapter: ServedAdapter | None, count: int, *, owed: bool = False
    ) -> dict[Ticket, asyncio.Future[None]]:
        """Queue all of a request's sequences or none. Each future tells when its turn has come."""
        if self._refusal:
            raise copy(self._refusal)
        limit = self._max_queue + self._capacity.slots
        if count > limit:
            raise RequestError(
                f"The request has {count} sequences, but this server holds {limit}. "
                "Split it, or raise OKAZU_MAX_QUEUE."
            )
        if len(self._waiting) + len(self._running) + count > limit and not owed:
            raise queue_full()
        loop, now = asyncio.get_running_loop(), time.monotonic()
        turns = {Ticket(adapter, now): loop.create_future() for _ in range(count)}
        self._waiting |= turns
        if not self.is_loaded(adapter):
            self.attention.set()
        self._release()
        return turns

    def reenter(self, ticket: Ticket) -> asyncio.Future[None]:
        """Back to the head of the queue, for one that never reached the engine."""
        self._running.remove(ticket)
        turn = asyncio.get_running_loop().create_future()
        self._waiting = {ticket: turn} | self._waiting
        self._release()
        return turn

    def leave(self, ticket: Ticket) -> None:
        if self._waiting.pop(ticket, None) is None and ticket in self._running:
            self._running.remove(ticket)
        self._release()

    def open(self, capacity: Capacity, resident: Container[ServedAdapter]) -> None:
        self._capacity, self._resident = capacity, resident
        self._is_open, self._refusal = True, None
        self._release()

    def close(self, refusal: RequestError | None = None) -> None:
        """Release nothing until the next `open`. What waits keeps its place."""
        self._is_open, self._refusal = False, refusal or self._refusal

    def reject(self, error: RequestError, adapter: ServedAdapter | None = None) -> None:
        """Fail what waits for this adapter, or with none, all that waits."""
        for ticket in [each for each in self._waiting if adapter in (None, each.adapter)]:
            if not (turn := self._waiting.pop(ticket)).done():
                turn.set_exception(copy(error))

    def _release(self) -> None:
        if not self._is_open:
            return
        state = self._waiting, self._running, self._capacity
        for ticket in release(*state, self._patience, time.monotonic(), self._resident):
            self._running.append(ticket)
            turn = self._waiting.pop(ticket)
            if not turn.done():  # A cancelled one is about to leave.
                turn.set_result(None)
        first = next(iter(self._waiting), None)
        if first and not self.is_loaded(first.adapter):
            self.attention.set()
