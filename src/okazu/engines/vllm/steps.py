"""The log-probabilities of one next token on vLLM, in ways that leave its neighbours' right."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

Step = Callable[[dict[str, Any], int], Awaitable[dict[int, float]]]
"""Asks for one token, with these fields and so many of the likeliest."""
_MOST_IDS = 128


async def forced(step: Step, token: int, top: int) -> dict[int, float]:
    """vLLM reports what the model gave, before its mask."""
    return await step({"allowed_token_ids": [token]}, top)


class Reports:
    """Keeps `logprob_token_ids` out of a batch in which a request wants the likeliest tokens.

    Its V1 runner, which is the CPU's, gives a whole batch the one kind of report or the other.
    """

    def __init__(self) -> None:
        self._likeliest = 0
        self._by_ids: set[asyncio.Event] = set()
        self._one_by_one: set[asyncio.Event] = set()

    @asynccontextmanager
    async def of_likeliest(self) -> AsyncIterator[None]:
        self._likeliest += 1
        try:
            await _ended(self._by_ids)
            yield
        finally:
            self._likeliest -= 1

    async def of_chosen(self, step: Step, ids: Sequence[int]) -> list[float]:
        found: dict[int, float] = {}
        for start in range(0, len(ids), _MOST_IDS):
            some = ids[start : start + _MOST_IDS]
            while self._one_by_one and not self._likeliest:
                await _ended(self._one_by_one)
            if self._likeliest:  # It may be a long answer, so this does not wait for its end.
                with _among(self._one_by_one):
                    await _ended(self._by_ids)
                    found |= {id: (await forced(step, id, 0))[id] for id in some}
            else:
                with _among(self._by_ids):
                    found |= await step({"logprob_token_ids": some}, 1)
        return [found[id] for id in ids]


@contextmanager
def _among(running: set[asyncio.Event]) -> Iterator[None]:
    running.add(done := asyncio.Event())
    try:
        yield
    finally:
        running.remove(done)
        done.set()


async def _ended(running: set[asyncio.Event]) -> None:
    for done in list(running):
        await done.wait()
