"""Part reasoning from the answer, where an engine gives both as one text."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from okazu.engines.families import Thought
from okazu.generation import Delta, Event, Finish


class Parting:
    """It gives the same two texts however the output is cut into pieces."""

    def __init__(self, thought: Thought, prompt: str) -> None:
        self._thought, self._held = thought, ""
        self._state = "reasoning" if prompt.rstrip().endswith(thought.opens.strip()) else "start"
        self._has_reasoned = False

    def feed(self, piece: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are certain now."""
        thought, reasoning = self._thought, ""
        self._held += piece
        while self._state != "answer":
            if self._state == "reasoning":
                text = self._held if self._has_reasoned else self._held.lstrip()
                inside, closed, rest = text.partition(thought.closes)
                if not closed and not last:
                    inside = inside[: len(inside) - overlap(inside, thought.closes)]
                inside = inside.rstrip()
                reasoning += inside
                self._has_reasoned |= bool(inside)
                if not closed:
                    self._held = text[len(inside) :]
                    return reasoning, ""
                self._held, self._state = rest.lstrip(), "start"
                continue
            text, marks = self._held.lstrip(), (thought.opens, *thought.headers)
            if mark := next(filter(text.startswith, marks), None):
                self._held = text.removeprefix(mark)
                self._state = "reasoning" if mark == thought.opens else "start"
            elif not last and any(each.startswith(text) for each in marks):
                return reasoning, ""
            else:
                self._held, self._state = text, "answer"
        answer, self._held = self._held, ""
        return reasoning, answer


def overlap(text: str, mark: str) -> int:
    """How much of the text's end may be the mark's start."""
    lengths = range(min(len(mark) - 1, len(text)), 0, -1)
    return next((n for n in lengths if text.endswith(mark[:n])), 0)


def special_tokens(thought: Thought) -> list[str]:
    """An engine must be told to keep these in the text."""
    return re.findall(
        r"<[^<>]+>|\[[^][]+\]", thought.opens + thought.closes + "".join(thought.headers)
    )


async def parted(
    events: AsyncGenerator[Event], thought: Thought, prompt: str
) -> AsyncGenerator[Event]:
    parting = Parting(thought, prompt)
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Finish):
                reasoning, text = parting.feed("", last=True)
                if reasoning or text:
                    yield Delta(text, reasoning=reasoning)
                yield event
            else:
                reasoning, text = parting.feed(event.text)
                if reasoning or text or event.logprobs or event.token_ids:
                    yield replace(event, text=text, reasoning=reasoning)


async def counted(events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
    """For an engine that reports the usage with each token, but not the reasoning's share."""
    tokens = 0
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Finish):
                event = replace(event, reasoning_tokens=tokens)
            elif event.reasoning and event.usage:
                tokens = event.usage[1]
            yield event
