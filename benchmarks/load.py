"""A seeded, closed-loop load on a completions endpoint."""

import asyncio
import json
import random
import time
from dataclasses import dataclass

import aiohttp

# One token each, so a prompt's length in words is its length in tokens.
WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work number night"
)


@dataclass(frozen=True)
class Load:
    adapters: int
    users: int
    requests: int

    def plan(self, seed):
        """Each request's adapter, prompt and length: 200 ± 40 tokens in, 100 ± 10 out."""
        draw = random.Random(seed)
        return [
            (
                draw.randrange(self.adapters),
                " ".join(draw.choices(WORDS.split(), k=draw.randint(160, 240))),
                draw.randint(90, 110),
            )
            for _ in range(self.requests)
        ]


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    worst_latency: float


async def measure(server, load, seed):
    queue, latencies, tokens = iter(load.plan(seed)), [], []

    async def user(session):
        for adapter, prompt, length in queue:
            body = server.fields(adapter) | {
                "prompt": prompt,
                "max_tokens": length,
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            began = time.perf_counter()
            async with session.post("/v1/completions", json=body) as reply:
                lines = [line async for line in reply.content if line.startswith(b"data: {")]
            latencies.append(time.perf_counter() - began)
            tokens.append(json.loads(lines[-1][6:])["usage"]["completion_tokens"])
            if tokens[-1] != length:
                raise RuntimeError(f"asked for {length} tokens, but got {tokens[-1]}")

    timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(
        server.url, connector=server.connector(), timeout=timeout, raise_for_status=True
    ) as session:
        began = time.perf_counter()
        await asyncio.gather(*(user(session) for _ in range(load.users)))
        return Result(sum(tokens) / (time.perf_counter() - began), max(latencies))
