"""Keep each request with its answer, as the client got it, for `okazu dataset`."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any, NamedTuple

from okazu.errors import OkazuError
from okazu.generation import Chat, Delta, Finish, GenerationRequest, Message, RequestError, ToolCall
from okazu.runner.callers import CALLER, Caller
from okazu.runner.sequences import Sequences
from okazu.settings import Settings
from okazu.store.captures import CaptureWriter, Kind, captured_for
from okazu.store.reports import Subject
from okazu.store.reviews import review_of

_WRITING_SECONDS, _CLOCKS_APART = 0.5, 60


class Rated(NamedTuple):
    """An answer's rating, before and after some feedback."""

    subject: Subject
    version: str
    before: str | None
    after: str | None


class Capture:
    def __init__(self, writer: CaptureWriter) -> None:
        self._writer, self._turn = writer, asyncio.Lock()

    def watch(
        self, sequences: Sequences, requests: Sequence[GenerationRequest], subject: Subject
    ) -> None:
        """The requests are as the client sent them, since training adds the declared prompts."""
        route = sequences.route
        head = {"id": sequences.id, "key": sequences.key, "model": route.model}
        head |= {"version": route.version, "version_id": route.id, "canary": subject.canary}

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
            self._writer.put({**head, **record, **turns})

        sequences.on_answer = keep

    async def feedback(
        self, id: str, index: int, good: bool | None, correction: str | None
    ) -> Rated:
        """It is kept with a copy of its request, which so outlasts the traffic that comes after."""
        caller, said = CALLER.get(), {"good": good, "correction": correction}
        # The answer may yet be on its way to the disk, here or on another replica.
        for pause, since in ((0, 0), (_WRITING_SECONDS, time.time() - _CLOCKS_APART)):
            await asyncio.sleep(pause)
            async with self._turn:
                if rated := await asyncio.to_thread(self._keep, id, index, since, caller, said):
                    return rated
        raise RequestError(
            "No captured answer has this id and index. It may be too old, or from a server with "
            "another OKAZU_CAPTURE.",
            status=404,
            code="answer_not_found",
            param="id",
        )

    def _keep(
        self, id: str, index: int, since: float, caller: Caller, said: dict[str, Any]
    ) -> Rated | None:
        folder, kinds = self._writer.folder, tuple[Kind, ...](("feedback", "corrections"))
        try:
            earlier = [each for kind in kinds for each in captured_for(folder, kind, id, index)]
            copies = (each["request"] for each in earlier if "request" in each)
            request = next(chain(copies, captured_for(folder, "requests", id, index, since)), None)
            if not request or not caller.may_use(
                request["model"], _subject(request).adapter or None
            ):
                return None
            record = {"id": id, "index": index, "key": caller.key, "time": time.time(), **said}
            self._writer.keep(kinds[bool(said["correction"])], record | {"request": request})
        except (OSError, OkazuError) as error:
            cause = (
                f"The capture folder cannot be written ({error.strerror})."
                if isinstance(error, OSError)
                else error
            )
            raise RequestError(
                f"The feedback is not kept. {cause}", status=507, code="capture_is_full"
            ) from None
        before, after = (review_of(request, each).rating for each in (earlier, [*earlier, record]))
        return Rated(_subject(request), request["version"], before, after)


def _subject(request: Mapping[str, Any]) -> Subject:
    adapter = request["version"].rpartition("@")[0]
    known = {
        key: request[key] for key in ("key", "model", "version_id", "canary") if key in request
    }
    return Subject(adapter=adapter, **known)


@contextmanager
def capturing(settings: Settings) -> Iterator[Capture | None]:
    if not settings.capture:
        yield None
        return
    with closing(CaptureWriter(settings.capture, settings.capture_mb * 10**6)) as writer:
        yield Capture(writer)
