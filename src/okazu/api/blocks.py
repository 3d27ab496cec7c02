"""One answer as a row of blocks, for the dialects that open and close each part of it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from okazu.generation import Delta, Finish, JsonObject
from okazu.runner.sequences import Sequences

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: tuple[int, str, str] | None = None
    """A tool call's index, id and name."""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False
    """Whether the answer ended before this block was whole."""

    @property
    def text(self) -> str:
        """For a tool call, its arguments."""
        return "".join(self.pieces) or ("{}" if self.call and not self.is_cut else "")

    @property
    def arguments(self) -> JsonObject | None:
        """None unless they are whole: a part, such as 12 of 12345, would pass for another call."""
        try:
            given = from_json("".join(self.pieces), allow_inf_nan=False)
        except ValueError:
            return None
        return given if isinstance(given, dict) else None

    def end(self, finish: Finish) -> None:
        """For an answer's last block."""
        is_early = finish.reason in ("length", "content_filter")
        if self.call:
            self.is_cut = (is_early or finish.stop is not None) and self.arguments is None
        else:
            self.is_cut = is_early


Step = tuple[Literal["open", "more", "close"], Block, str]


class Blocks:
    def __init__(self, sequences: Sequences) -> None:
        self._sequences = sequences
        self.all: list[Block] = []

    @property
    def finish(self) -> Finish:
        return self._sequences.finished[0]

    async def steps(self) -> AsyncIterator[list[Step]]:
        """What has happened since the last list."""
        async for events in self._sequences:
            steps: list[Step] = []
            for _, event in events:
                if isinstance(event, Delta):
                    steps += self._steps_of(event)
                elif self.all:
                    self.all[-1].end(event)
                    steps.append(("close", self.all[-1], ""))
            yield steps

    async def whole(self) -> list[Block]:
        async for _ in self.steps():
            pass
        return self.all

    def _steps_of(self, delta: Delta) -> list[Step]:
        steps = self._added("reasoning", delta.reasoning) if delta.reasoning else []
        # Blanks between tool calls are no text of their own.
        if delta.text.strip() or (delta.text and not (self.all and self.all[-1].call)):
            steps += self._added("text", delta.text)
        for each in delta.tool_calls:
            steps += self._added(
                "call", each.arguments, (each.index, each.id or "", each.name or "")
            )
        return steps

    def _added(
        self, kind: Kind, piece: str, call: tuple[int, str, str] | None = None
    ) -> list[Step]:
        steps: list[Step] = []
        last = self.all[-1] if self.all else None
        if not last or last.kind != kind or (call and last.call and last.call[0] != call[0]):
            steps += [("close", last, "")] if last else []
            self.all.append(last := Block(len(self.all), kind, call))
            steps.append(("open", last, ""))
        if piece:
            last.pieces.append(piece)
            steps.append(("more", last, piece))
        return steps
