"""Send a load, and time each request."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from okazu.bench.load import Ask, Load
from okazu.errors import OkazuError
from okazu.sse import DONE, EventParser


@dataclass(frozen=True)
class Target:
    url: str
    """Up to and with /v1."""
    key: str | None = field(default=None, repr=False)
    chat: bool = False
    fields: Mapping[str, Any] = field(default_factory=lambda: {"ignore_eos": True})
    timeout: float = 600
    model_fields: Callable[[str], Mapping[str, Any]] = lambda name: {"model": name}

    def session(self) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        # llama-server closes a connection after a stream, without saying so.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(self.timeout)
        return aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout)


@dataclass
class Timing:
    model: str
    began: float
    first: float = 0
    last: float = 0
    """When the first and the last text came. These and `ended` count from `began`."""
    ended: float = 0
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    message: str = ""


def wrong_key(target: Target) -> OkazuError:
    return OkazuError(
        f"{target.url} wants {'another' if target.key else 'a'} key. Set OKAZU_API_KEY for the "
        "server at OKAZU_URL, or give --key-env with the name of the variable that holds its key."
    )


async def served_models(target: Target) -> list[dict[str, Any]]:
    try:
        async with target.session() as session, session.get(f"{target.url}/models") as reply:
            if reply.status == 401:
                raise wrong_key(target)
            cards = from_json(await reply.read())["data"]
            return [
                {"id": card["id"], "parent": card.get("parent")} for card in [cards[0], *cards[1:]]
            ]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise OkazuError(
            f"{target.url}/models lists no model ({error}). Start the server, or check its URL."
        ) from None


async def send(
    target: Target, load: Load, report: Callable[[int, int], None] = lambda *_: None
) -> list[Timing]:
    asks, timings = load.asks(), list[Timing]()
    pending, start = iter(asks), time.perf_counter()

    async def one(ask: Ask) -> None:
        await asyncio.sleep(start + ask.at - time.perf_counter())
        timings.append(await _timed(session, target, ask))
        report(len(timings), len(asks))

    async def user() -> None:
        for ask in pending:
            await one(ask)

    async with target.session() as session:
        users = (user() for _ in range(load.concurrency or 1))
        await asyncio.gather(*(map(one, asks) if load.rate else users))
    return timings


async def _timed(session: aiohttp.ClientSession, target: Target, ask: Ask) -> Timing:
    body = {"max_tokens": ask.max_tokens, "temperature": 0, **target.model_fields(ask.model)}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **target.fields}
    body |= (
        {"messages": [{"role": "user", "content": ask.prompt}]}
        if target.chat
        else {"prompt": ask.prompt}
    )
    url = f"{target.url}/{'chat/' * target.chat}completions"
    data = to_json({key: value for key, value in body.items() if value is not None})
    timing = Timing(ask.model, time.perf_counter(), input_tokens=ask.prompt.count(" ") + 1)
    try:
        async with session.post(url, data=data) as reply:
            if reply.status == 200:
                await _read(reply, timing)
            else:
                timing.error, timing.message = str(reply.status), await reply.text(errors="replace")
    except TimeoutError:
        timing.error = "timeout"
    except (aiohttp.ClientError, ValueError, LookupError, TypeError, AttributeError) as error:
        timing.error, timing.message = "broken", repr(error)
    timing.ended = time.perf_counter() - timing.began
    return timing


async def _read(reply: aiohttp.ClientResponse, timing: Timing) -> None:
    """A server that reports no usage is taken to send a token a chunk."""
    parser, usage, finished = EventParser(), None, False
    async for piece in reply.content.iter_any():
        now = time.perf_counter() - timing.began
        for data in parser.feed(piece):
            if data == DONE:
                continue
            chunk = from_json(data)
            if chunk.get("error"):
                timing.error, timing.message = "midway", str(chunk["error"])
                return
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                finished = finished or bool(choice.get("finish_reason"))
                delta = choice.get("delta") or {}
                if choice.get("text") or any(
                    map(delta.get, ("content", "reasoning_content", "reasoning"))
                ):
                    timing.first, timing.last = timing.first or now, now
                    timing.output_tokens += 1
    if usage:
        timing.input_tokens, timing.output_tokens = (
            usage["prompt_tokens"],
            usage["completion_tokens"],
        )
    if not finished:
        timing.error, timing.message = "cut", "The stream ended with no finish_reason."
    elif not timing.first:  # Special tokens have no text.
        timing.first = timing.last = time.perf_counter() - timing.began
