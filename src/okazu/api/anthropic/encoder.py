"""An answer as one of Anthropic's messages, or as the events that build one."""

from collections.abc import AsyncIterator

from pydantic_core import to_json

from okazu.api.blocks import Block, Blocks, Step
from okazu.api.errors import anthropic_error
from okazu.api.replies import named_events
from okazu.generation import JsonObject, RequestError
from okazu.runner.sequences import Sequences

_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Encoder:
    def __init__(self, sequences: Sequences, model: str) -> None:
        self._blocks = Blocks(sequences)
        self._head = {"id": f"msg_{sequences.id}", "type": "message", "role": "assistant"}
        self._head["model"] = model

    async def whole(self) -> AsyncIterator[bytes]:
        content = [_content(block, block.text) for block in await self._blocks.whole()]
        yield to_json({**self._head, "content": content, **self._ending(), "usage": self._usage()})

    async def streamed(self) -> AsyncIterator[bytes]:
        """An engine counts the prompt only at the end, so the last usage has both numbers."""
        message: dict[str, object] = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        message["usage"] = {"input_tokens": 0, "output_tokens": 0}
        opening: list[JsonObject] = [{"type": "message_start", "message": message}]
        async for steps in self._blocks.steps():
            yield named_events([*opening, *map(_event, steps)])
            opening = []
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield named_events([ending, {"type": "message_stop"}])

    def _ending(self) -> JsonObject:
        finish = self._blocks.finish
        if finish.reason in _REASONS:
            return {"stop_reason": _REASONS[finish.reason], "stop_sequence": None}
        if finish.stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
        has_calls = any(block.call for block in self._blocks.all)
        return {"stop_reason": "tool_use" if has_calls else "end_turn", "stop_sequence": None}

    def _usage(self) -> JsonObject:
        finish = self._blocks.finish
        return {"input_tokens": finish.prompt_tokens, "output_tokens": finish.completion_tokens}


def failure(error: RequestError) -> bytes:
    return named_events([anthropic_error(error)])


def _event(step: Step) -> JsonObject:
    action, block, piece = step
    if action == "open":
        return {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block, ""),
        }
    if action == "close":
        return {"type": "content_block_stop", "index": block.index}
    kind, field = _DELTAS[block.kind]
    return {
        "type": "content_block_delta",
        "index": block.index,
        "delta": {"type": kind, field: piece},
    }


def _content(block: Block, text: str) -> JsonObject:
    if not block.call:
        is_text = block.kind == "text"
        return (
            {"type": "text", "text": text}
            if is_text
            else {"type": "thinking", "thinking": text, "signature": ""}
        )
    arguments = (block.arguments if text else None) or {}
    return {"type": "tool_use", "id": block.call[1], "name": block.call[2], "input": arguments}
