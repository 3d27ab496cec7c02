"""An answer as a response, or as the events that build one."""

import time
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import count

from pydantic_core import to_json

from okazu.api.blocks import Block, Blocks, Step
from okazu.api.replies import named_events
from okazu.api.responses.request import ResponsesRequest
from okazu.api.responses.tools import functions
from okazu.generation import JsonObject, RequestError
from okazu.runner.sequences import Sequences

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class Encoder:
    def __init__(self, sequences: Sequences, body: ResponsesRequest, model: str) -> None:
        self._blocks, self._id, self._numbers = Blocks(sequences), sequences.id, count()
        self._namespaced = {
            tool.name: {"namespace": namespace, "name": name}
            for namespace, name, tool in functions(body.tools)
            if namespace
        }
        echoed = {"instructions", "metadata", "temperature", "top_p", "tool_choice", "tools"}
        self._head = body.model_dump(include=echoed) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "system_fingerprint": sequences.route.version,
            "max_output_tokens": body.max_tokens,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    async def whole(self) -> AsyncIterator[bytes]:
        await self._blocks.whole()
        yield to_json(self._finished())

    async def streamed(self) -> AsyncIterator[bytes]:
        begun = {"response": self._head | {"status": "in_progress", "output": []}}
        opening = [("created", begun), ("in_progress", begun)]
        async for steps in self._blocks.steps():
            yield self._encoded([*opening, *(e for step in steps for e in self._events(step))])
            opening = []
        response = self._finished()
        yield self._encoded([(str(response["status"]), {"response": response})])

    def failure(self, error: RequestError) -> bytes:
        """Some clients raise only at the first of these events, and others at the second."""
        fields = {"code": error.code, "message": str(error), "param": error.param}
        event = {"type": "error", "sequence_number": next(self._numbers), **fields, "error": fields}
        cause = {"code": "server_error", "message": str(error)}
        failed = self._head | {"status": "failed", "output": [], "error": cause}
        return named_events([event]) + self._encoded([("failed", {"response": failed})])

    def _encoded(self, events: Iterable[tuple[str, JsonObject]]) -> bytes:
        return named_events(
            {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
            for name, fields in events
        )

    def _events(self, step: Step) -> Iterator[tuple[str, JsonObject]]:
        action, block, piece = step
        place = {"output_index": block.index}
        inner: dict[str, object] = {**place, "item_id": self._item_id(block)}
        inner |= {} if block.call else {"content_index": 0}
        more: JsonObject = {"logprobs": []} if block.kind == "text" else {}
        if action == "open":
            yield "output_item.added", {**place, "item": self._item(block, is_done=False)}
            if not block.call:
                yield "content_part.added", {**inner, "part": _part(block, "")}
        elif action == "more":
            yield f"{_STREAMED[block.kind]}.delta", {**inner, **more, "delta": piece}
        else:
            all_of_it = {"arguments" if block.call else "text": block.text}
            all_of_it |= {"name": self._called(block.call[2])["name"]} if block.call else {}
            if not (block.call and block.is_cut):  # A client may run the call at this event.
                yield f"{_STREAMED[block.kind]}.done", {**inner, **more, **all_of_it}
            if not block.call:
                yield "content_part.done", {**inner, "part": _part(block, block.text)}
            yield "output_item.done", {**place, "item": self._item(block, is_done=True)}

    def _called(self, name: str) -> dict[str, str]:
        return self._namespaced.get(name, {"name": name})

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block, *, is_done: bool) -> JsonObject:
        ending = "incomplete" if block.is_cut else "completed"
        item = {"id": self._item_id(block), "status": ending if is_done else "in_progress"}
        if block.call:
            call = {"call_id": block.call[1], **self._called(block.call[2])}
            return item | {"type": "function_call", **call, "arguments": block.text * is_done}
        content = [_part(block, block.text)] * is_done
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _finished(self) -> JsonObject:
        finish = self._blocks.finish
        cause = _INCOMPLETE.get(finish.reason)
        is_cut = cause or any(block.is_cut for block in self._blocks.all)
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": cause and {"reason": cause},
            "output": [self._item(block, is_done=True) for block in self._blocks.all],
            "usage": {
                "input_tokens": finish.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": finish.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
                "total_tokens": finish.prompt_tokens + finish.completion_tokens,
            },
        }


def _part(block: Block, text: str) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
