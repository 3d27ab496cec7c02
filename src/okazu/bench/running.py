"""A whole run: a warm-up, then each level in turn."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace

from okazu.bench.figures import Level
from okazu.bench.load import Load, Spread
from okazu.bench.sending import Target, send, served_models, wrong_key
from okazu.errors import OkazuError
from okazu.progress import step, warn


def models_to_ask(target: Target, named: Sequence[str], *, mixed: bool) -> list[str]:
    """Unless they are named: the first, or for a mix every adapter, or every model without any."""
    if named:
        return list(named)
    cards = asyncio.run(served_models(target))
    adapters = [card for card in cards if card["parent"]]
    return [card["id"] for card in ((adapters or cards) if mixed else cards[:1])]


def levels_of(
    load: Load, users: Sequence[int], rates: Sequence[float], requests: int | None
) -> list[Load]:
    """Unless told: a minute of arrivals, or two requests a user. Never under one a user."""
    if rates:
        return [replace(load, rate=r, requests=requests or max(8, round(60 * r))) for r in rates]
    users = users or (1, 2, 4, 8, 16, 32)
    return [replace(load, concurrency=n, requests=max(n, requests or max(8, 2 * n))) for n in users]


def measure(target: Target, loads: Sequence[Load]) -> Iterator[Level]:
    first = replace(loads[0], requests=1, concurrency=1, rate=None, output=Spread(4, 0), seed=-1)
    [warm_up] = asyncio.run(send(target, first))
    if warm_up.error == "401":
        raise wrong_key(target)
    if warm_up.error:
        raise OkazuError(
            f"The first request to {target.url} failed ({warm_up.error}): {warm_up.message[:500]}\n"
            "Check the URL, --model and the key; some servers need --chat or --no-ignore-eos."
        )
    for load in loads:
        with step(f"Sending {load.requests} requests at {load.title}") as report:
            level = Level(load, asyncio.run(send(target, load, report)))
        if failed := next((each for each in level.timings if each.error), None):
            warn(f"errors {dict(level.errors)}. The first: {failed.message[:300]!a}")
        yield level
