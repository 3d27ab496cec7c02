"""The sequences of one request, running side by side, as one stream of events."""

import asyncio
from collections.abc import Sequence

from okazu.generation import Event, Finish, GenerationRequest, client_left
from okazu.runner.scheduler import Ticket
from okazu.runner.supervisor import Supervisor


class Sequences:
    """Iterate for lists of (index, event): all that has come since the last one. Always `cancel`.

    Events are buffered, up to the answers' own length, so a slow reader holds no slot. It would
    otherwise hold up every other adapter too.
    """

    def __init__(
        self, supervisor: Supervisor, adapter: int | None, requests: Sequence[GenerationRequest]
    ) -> None:
        self._supervisor = supervisor
        self._buffer: list[tuple[int, Event]] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._unfinished = len(requests)
        self._tasks = []
        turns = supervisor.admission.enter(adapter, len(requests))
        for index, (ticket, turn) in enumerate(turns.items()):
            task = asyncio.create_task(self._run(index, ticket, turn, requests[index]))
            # Not a `finally`: a task that is cancelled before its first step runs none of its body.
            task.add_done_callback(lambda _, t=ticket: supervisor.admission.leave(t))  # type: ignore[misc]
            self._tasks.append(task)

    def __aiter__(self) -> "Sequences":
        return self

    async def __anext__(self) -> list[tuple[int, Event]]:
        while not self._buffer:
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        events, self._buffer = self._buffer, []
        return events

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._unfinished:
            self._fail(client_left())

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()

    async def _run(
        self, index: int, ticket: Ticket, turn: asyncio.Future[None], request: GenerationRequest
    ) -> None:
        try:
            await turn
            async for event in self._supervisor.stream(ticket.adapter, request):
                self._buffer.append((index, event))
                self._unfinished -= isinstance(event, Finish)
                self._changed.set()
        except Exception as error:
            self._fail(error)
