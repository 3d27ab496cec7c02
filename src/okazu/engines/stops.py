"""End an answer at a stop string. The engines' own ways lose text, and do not say which it was."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from okazu.engines.reasoning import overlap
from okazu.generation import Delta, Event, Finish


async def stopped(
    events: AsyncGenerator[Event], stops: Sequence[str], prompt: tuple[int, ...]
) -> AsyncGenerator[Event]:
    """The events must carry the running usage. A delta waits whole, and so keeps its logprobs."""
    held: list[Delta] = []
    usage, reasoned, calls = (len(prompt), 0), 0, False
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Finish):
                for delta in held:
                    yield delta
                yield event
                return
            held.append(event)
            usage, calls = event.usage or usage, calls or bool(event.tool_calls)
            reasoned = usage[1] if event.reasoning else reasoned
            text = "".join(delta.text for delta in held)
            # Of two in one token, the one that is complete first counts.
            found = [(text.find(s) + len(s), text.find(s), s) for s in stops if s in text]
            if found:
                break
            certain = len(text) - max(overlap(text, stop) for stop in stops)
            while held and len(held[0].text) <= certain and (certain or not text):
                certain -= len(held[0].text)
                text = text[len(held[0].text) :]
                yield held.pop(0)
    _, kept, stop = min(found)
    for delta in held:
        if kept > 0 or delta.reasoning or delta.tool_calls:
            yield replace(delta, text=delta.text[: max(kept, 0)])
        kept -= len(delta.text)
    reason = "tool_calls" if calls else "stop"
    yield Finish(reason, *usage, prompt, reasoning_tokens=reasoned, stop=None if calls else stop)
