"""Events as OpenAI's completions and chunks."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, ClassVar

from pydantic_core import to_json

from okazu.api.replies import DONE, server_events
from okazu.generation import Delta, Finish, JsonObject, TokenLogprob, ToolCallDelta
from okazu.runner.sequences import Sequences

_NOTHING = Delta("")


class Encoder(ABC):
    """The reply to one request, which has `n` sequences for each of its prompts."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, sequences: Sequences, model: str, n: int) -> None:
        identity = f"{self.prefix}-{sequences.id}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._head["system_fingerprint"] = sequences.route.version
        self._n = n
        self._finished: dict[int, Finish] = {}

    async def whole(self, sequences: Sequences) -> AsyncIterator[bytes]:
        answers = await sequences.whole()
        self._finished = sequences.finished
        choices = []
        for index, (delta, finish) in enumerate(answers):
            if index:  # Many logprobs take seconds to write, and others are waiting.
                await asyncio.sleep(0)
            choice = self._choice(index, delta, finish.reason, streamed=False)
            choices.append(to_json(_with_probability(choice, finish)))
        head = to_json(self._head | {"object": self.whole_object, "usage": self._usage()})
        yield b'%b,"choices":[%b]}' % (head[:-1], b",".join(choices))

    async def streamed(
        self, sequences: Sequences, *, usage: bool, counted: bool
    ) -> AsyncIterator[bytes]:
        """With `counted`, each chunk has its sequence's usage so far."""
        head = self._head | {"object": self.chunk_object}
        opening = b'data: %b,"choices":[' % to_json(head, ensure_ascii=True)[:-1]
        async for events in sequences:
            chunks = []
            for index, event in events:
                if isinstance(event, Finish):
                    self._finished[index] = event
                    choice = self._choice(index, _NOTHING, event.reason, streamed=True)
                    choice = _with_probability(choice, event)
                    so_far: tuple[int, int] | None = event.prompt_tokens, event.completion_tokens
                else:
                    choice, so_far = self._choice(index, event, None, streamed=True), event.usage
                more = b',"usage":%b' % to_json(_usage(*so_far)) if counted and so_far else b""
                chunks.append(b"%b%b]%b}\n\n" % (opening, to_json(choice, ensure_ascii=True), more))
            yield b"".join(chunks)
        # Some clients read choices[0] of every chunk, so this one is sent only when asked for.
        last = [head | {"choices": [], "usage": self._usage()}] if usage else []
        yield server_events(last) + DONE

    @abstractmethod
    def _choice(
        self, index: int, delta: Delta, reason: str | None, *, streamed: bool
    ) -> JsonObject:
        """One item of `choices`."""

    def _usage(self) -> JsonObject:
        prompt = sum(f.prompt_tokens for index, f in self._finished.items() if index % self._n == 0)
        answers = sum(finish.completion_tokens for finish in self._finished.values())
        reasoned = sum(finish.reasoning_tokens for finish in self._finished.values())
        details = {"completion_tokens_details": {"reasoning_tokens": reasoned}} if reasoned else {}
        return {**_usage(prompt, answers), **details}


class ChatEncoder(Encoder):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, sequences: Sequences, model: str, n: int) -> None:
        super().__init__(sequences, model, n)
        self._begun: set[int] = set()

    def _choice(
        self, index: int, delta: Delta, reason: str | None, *, streamed: bool
    ) -> JsonObject:
        message: dict[str, Any] = {}
        if index not in self._begun:
            self._begun.add(index)
            message = {"role": "assistant", "content": None if delta.tool_calls else ""}
        if delta.text:
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [_tool_call(call, streamed) for call in delta.tool_calls]
        logprobs = {"content": list(_chat_logprobs(delta.logprobs))} if delta.logprobs else None
        key = "delta" if streamed else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": reason}


class TextEncoder(Encoder):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, sequences: Sequences, model: str, n: int, echoed: Sequence[str]) -> None:
        super().__init__(sequences, model, n)
        self._echoed = dict(enumerate(prompt for prompt in echoed for _ in range(n)))
        self._offsets: Counter[int] = Counter()

    def _choice(
        self, index: int, delta: Delta, reason: str | None, *, streamed: bool
    ) -> JsonObject:
        text = self._echoed.pop(index, delta.echoed) + delta.text
        logprobs = self._logprobs(index, delta.logprobs) if delta.logprobs else None
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        return choice | {"reasoning_content": delta.reasoning} if delta.reasoning else choice

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> JsonObject:
        offsets = []
        for each in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(each.token)
        return {
            "tokens": [each.token for each in tokens],
            "token_logprobs": [None if math.isnan(t.logprob) else t.logprob for t in tokens],
            # The chosen token is always among them.
            "top_logprobs": [
                None
                if math.isnan(e.logprob)
                else {t.token: t.logprob for t in (*e.alternatives, e)}
                for e in tokens
            ],
            "text_offset": offsets,
        }


def _with_probability(choice: JsonObject, end: Finish) -> JsonObject:
    return choice if end.probability is None else {**choice, "probability": end.probability}


def _usage(prompt: int, answers: int) -> JsonObject:
    return {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}


def _chat_logprobs(tokens: Sequence[TokenLogprob]) -> Iterator[JsonObject]:
    def entry(token: TokenLogprob) -> dict[str, object]:
        return {"token": token.token, "logprob": token.logprob, "bytes": token.utf8}

    for token in tokens:
        yield entry(token) | {"top_logprobs": [entry(other) for other in token.alternatives]}


def _tool_call(call: ToolCallDelta, streamed: bool) -> JsonObject:
    function = {"name": call.name} if call.name else {}
    fields: dict[str, object] = {"index": call.index} if streamed else {}
    if call.id:
        fields |= {"id": call.id, "type": "function"}
    return fields | {"function": function | {"arguments": call.arguments}}
