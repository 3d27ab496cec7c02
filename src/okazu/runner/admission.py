"""One model's queue: it holds requests back until the scheduler releases them."""

import asyncio
import time
from copy import copy

from okazu.engines.contract import Capacity
from okazu.generation import RequestError
from okazu.runner.scheduler import Ticket, release


class Admission:
    def __init__(self, capacity: Capacity, patience: float, max_queue: int) -> None:
        self._capacity, self._patience, self._max_queue = capacity, patience, max_queue
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}
        self._running: list[Ticket] = []
        self._refusal: RequestError | None = None
        self.is_open = False

    def enter(self, adapter: int | None, count: int) -> dict[Ticket, asyncio.Future[None]]:
        """Queue all of a request's sequences or none. Each future tells when its turn has come."""
        if self._refusal:
            raise copy(self._refusal)
        limit = self._max_queue + self._capacity.slots
        if count > limit:
            raise RequestError(
                f"The request has {count} sequences, but this server holds {limit}. "
                "Split it, or raise OKAZU_MAX_QUEUE."
            )
        if len(self._waiting) + len(self._running) + count > limit:
            raise RequestError(
                "The queue is full. Try again shortly, or raise OKAZU_MAX_QUEUE.",
                status=429,
                code="queue_full",
            )
        loop, now = asyncio.get_running_loop(), time.monotonic()
        turns = {Ticket(adapter, now): loop.create_future() for _ in range(count)}
        self._waiting |= turns
        self._release()
        return turns

    def leave(self, ticket: Ticket) -> None:
        if self._waiting.pop(ticket, None) is None and ticket in self._running:
            self._running.remove(ticket)
        self._release()

    def open(self) -> None:
        self.is_open, self._refusal = True, None
        self._release()

    def close(self) -> None:
        """Release nothing more for now. What waits keeps its place."""
        self.is_open = False

    def shut(self, error: RequestError) -> None:
        """Refuse what waits, and what comes, until the next `open`."""
        self.is_open, self._refusal = False, error
        for turn in self._waiting.values():
            if not turn.done():
                turn.set_exception(error)
        self._waiting.clear()

    def _release(self) -> None:
        if not self.is_open:
            return
        now = time.monotonic()
        for ticket in release(self._waiting, self._running, self._capacity, self._patience, now):
            self._running.append(ticket)
            turn = self._waiting.pop(ticket)
            if not turn.done():  # A cancelled one is about to leave.
                turn.set_result(None)
