"""Keep each request with its answer, as the client got it, for `okazu dataset`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from okazu.generation import Chat, Delta, Finish, GenerationRequest, Message, ToolCall
from okazu.runner.callers import CALLER
from okazu.runner.sequences import Sequences
from okazu.settings import Settings
from okazu.store.captures import CaptureWriter


class Capture:
    def __init__(self, writer: CaptureWriter) -> None:
        self._writer = writer

    def watch(self, sequences: Sequences, requests: Sequence[GenerationRequest]) -> None:
        """The requests are as the client sent them, since training adds the declared prompts."""
        route = sequences.route
        head = {"id": sequences.id, "key": sequences.key, "model": route.model}
        head["version"] = route.version

        def keep(index: int, answer: Delta, end: Finish) -> None:
            given = requests[index].input
            chat = Chat((Message("user", given),)) if isinstance(given, str) else given
            if not isinstance(chat, Chat) or end.beams or requests[index].echo:
                return
            calls = tuple(
                ToolCall(c.id or "", c.name or "", c.arguments) for c in answer.tool_calls
            )
            reply = Message("assistant", answer.text, None, calls, None, answer.reasoning or None)
            record = {"index": index, "time": time.time(), "finish_reason": end.reason}
            turns = {"messages": [each.as_json() for each in (*chat.messages, reply)]}
            turns["tools"] = [each.as_json() for each in chat.tools]
            self._writer.put("requests", {**head, **record, **turns})

        sequences.on_answer = keep

    def feedback(self, answer: str, index: int, good: bool | None, correction: str | None) -> bool:
        """It counts only for an answer to the same key, which `okazu dataset` checks."""
        record = {"id": answer, "index": index, "key": CALLER.get().key, "time": time.time()}
        return self._writer.put("feedback", record | {"good": good, "correction": correction})


@contextmanager
def capturing(settings: Settings) -> Iterator[Capture | None]:
    if not settings.capture:
        yield None
        return
    with closing(CaptureWriter(settings.capture, settings.capture_mb * 10**6)) as writer:
        yield Capture(writer)
