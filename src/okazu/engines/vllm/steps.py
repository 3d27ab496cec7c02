"""The log-probabilities of one next token on vLLM, in ways that leave its neighbours' right."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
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
        self._chosen: set[asyncio.Event] = set()

    @asynccontextmanager
    async def of_likeliest(self) -> AsyncIterator[None]:
        self._likeliest += 1
        try:
            for done in list(self._chosen):
                await done.wait()
            yield
        finally:
            self._likeliest -= 1

    async def of_chosen(self, step: Step, ids: Sequence[int]) -> list[float]:
        found: dict[int, float] = {}
        for start in range(0, len(ids), _MOST_IDS):
            some = ids[start : start + _MOST_IDS]
            if self._likeliest:  # It may be a long answer, so this does not wait for its end.
                async with self.of_likeliest():
                    found |= {id: (await forced(step, id, 0))[id] for id in some}
                continue
            self._chosen.add(done := asyncio.Event())
            try:
                found |= await step({"logprob_token_ids": some}, 1)
            finally:
                self._chosen.remove(done)
                done.set()
        return [found[id] for id in ids]
