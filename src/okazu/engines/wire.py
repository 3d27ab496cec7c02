"""OpenAI's streaming protocol over a Unix socket, as every engine speaks it."""

import re
import struct
import time
from base64 import b64decode
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import aiohttp
from pydantic_core import from_json, to_json

from okazu.generation import (
    Chat,
    Delta,
    Event,
    Finish,
    GenerationRequest,
    JsonObject,
    RequestError,
    Sampling,
    TokenLogprob,
    ToolCallDelta,
    context_exceeded,
)
from okazu.sse import EventParser

LogprobReader = Callable[[JsonObject], tuple[TokenLogprob, ...]]

_PAST_CONTEXT = re.compile(
    r"exceeds the available context|maximum (context|model) len|max_model_len"
)
_BAD_INPUT = re.compile(r"jinja|template|schema|grammar|tool call arguments", re.IGNORECASE)
USUAL_SAMPLING = (
    "max_tokens", "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty",
    "repetition_penalty", "logit_bias", "seed", "stop", "ignore_eos", "stop_token_ids",
)  # fmt: skip


class EngineLost(RequestError):
    def __init__(self) -> None:
        super().__init__(
            "The engine stopped before the answer was complete, and is being restarted. "
            "Send the request again.",
            status=503,
            code="engine_stopped",
        )


class NeverSent(EngineLost):
    """The engine was gone before the request reached it."""


class Wire:
    def __init__(self, socket: Path) -> None:
        self.folder = socket.parent
        """It is private, and goes with the engine."""
        self.heard = time.monotonic()
        """When an answer last moved on."""
        self._replies = WeakSet[aiohttp.ClientResponse]()
        self._session = aiohttp.ClientSession(
            "http://localhost",
            # A new connection costs next to nothing here, and cannot race an idle one's close.
            connector=aiohttp.UnixConnector(str(socket), limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"Content-Type": "application/json"},
            read_bufsize=2**20,
        )

    async def close(self) -> None:
        for reply in list(self._replies):  # The session alone would leave their readers waiting.
            reply.close()
        await self._session.close()

    async def healthy(self, seconds: float = 5) -> bool:
        if self._session.closed:
            return False
        try:
            limit = aiohttp.ClientTimeout(seconds)
            async with self._session.get("/health", timeout=limit) as reply:
                return reply.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def call(self, path: str, body: JsonObject | None = None) -> Any:
        async with self._request(path, body) as reply:
            content = await reply.read()
            return from_json(content) if reply.content_type == "application/json" else None

    async def worked(self, path: str, body: JsonObject) -> Any:
        """A call that runs the model, and so shows that the engine does not hang."""
        reply = await self.call(path, body)
        self.heard = time.monotonic()
        return reply

    async def text(self, path: str) -> str:
        async with self._request(path, None) as reply:
            return await reply.text()

    async def pooled(self, body: JsonObject) -> Finish:
        """Embeddings, or with a `query`, scores."""
        if "query" in body:
            reply = await self.call("/v1/rerank", body)
            scores = {each["index"]: each["relevance_score"] for each in reply["results"]}
            found = {index: struct.pack("<f", score) for index, score in scores.items()}
        else:
            reply = await self.call("/v1/embeddings", {**body, "encoding_format": "base64"})
            found = {each["index"]: b64decode(each["embedding"]) for each in reply["data"]}
        self.heard, vectors = time.monotonic(), tuple(found[index] for index in sorted(found))
        return Finish("stop", reply["usage"]["prompt_tokens"], 0, vectors=vectors)

    async def events(self, body: JsonObject, logprobs: LogprobReader) -> AsyncGenerator[Event]:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reason = usage = None
        prompt: Sequence[int] = ()
        details: JsonObject = {}
        timings: JsonObject = {}
        async with self._request(path, body) as reply:
            parser = EventParser()
            async for piece in reply.content.iter_any():
                for data in parser.feed(piece):
                    if not data.startswith(b"{"):
                        continue
                    chunk, self.heard = from_json(data), time.monotonic()
                    if "error" in chunk:
                        raise _refusal(chunk, 500)
                    so_far = _usage(chunk)
                    if chunk.get("usage"):
                        usage, timings = so_far, chunk.get("timings", timings)
                        details = chunk["usage"].get("completion_tokens_details") or details
                    prompt = chunk.get("prompt_token_ids") or prompt
                    for choice in chunk["choices"]:
                        reason = choice.get("finish_reason") or reason
                        prompt = choice.get("prompt_token_ids") or prompt
                        if delta := _delta(choice, logprobs, so_far):
                            yield delta
        if not usage or reason in (None, "abort", "error"):
            raise EngineLost
        yield Finish(
            str(reason),
            *usage,
            tuple(prompt),
            reasoning_tokens=details.get("reasoning_tokens") or 0,
            drafted_tokens=timings.get("draft_n", 0),
            accepted_tokens=timings.get("draft_n_accepted", 0),
        )

    @asynccontextmanager
    async def _request(
        self, path: str, body: JsonObject | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise EngineLost
        method, data = ("GET", None) if body is None else ("POST", to_json(body))
        try:
            async with self._session.request(method, path, data=data) as reply:
                self._replies.add(reply)
                if reply.status != 200:
                    failed = await reply.text(errors="replace")
                    is_json = reply.content_type == "application/json"
                    raise _refusal(
                        from_json(failed) if is_json else {"error": failed}, reply.status
                    )
                yield reply
        except aiohttp.ClientConnectorError as error:
            raise NeverSent from error
        except aiohttp.ClientError as error:
            raise EngineLost from error


def request_body(request: GenerationRequest) -> dict[str, Any]:
    """The fields that every engine spells as OpenAI does.

    It always asks for a stream: only then does llama-server notice a disconnect at once.
    """
    body = {name: getattr(request.sampling, name) for name in Sampling.__slots__}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if isinstance(request.input, Chat):
        body |= chat_fields(request.input)
    else:
        body["prompt"] = request.prompt.tokens if request.prompt else request.input
    if request.schema is not None:
        schema = {"name": "answer", "schema": request.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return _present(body)


def as_completion(request: GenerationRequest) -> GenerationRequest:
    """A chat by its tokens alone, so that the engine gives the answer as one text."""
    assert request.prompt
    return replace(request, input=request.prompt.tokens)


def chat_fields(chat: Chat) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "messages": [message.as_plain_json() for message in chat.messages],
        "chat_template_kwargs": chat.template_variables,
    }
    if chat.continued:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if chat.tools:
        fields["tools"] = [tool.as_json() for tool in chat.tools]
        fields["tool_choice"] = chat.tool_choice
        fields["parallel_tool_calls"] = chat.parallel_tool_calls
    return _present(fields)


def token_logprob(entry: JsonObject, alternatives: int) -> TokenLogprob:
    """One item of the `content` list in a chat completion's logprobs."""
    others = tuple(token_logprob(each, 0) for each in entry.get("top_logprobs", [])[:alternatives])
    # -9999 is OpenAI's value for a token too unlikely to measure. llama-server writes NaN as null.
    logprob = -9999.0 if entry["logprob"] is None else max(entry["logprob"], -9999.0)
    return TokenLogprob(entry["token"], logprob, tuple(entry["bytes"] or ()), others)


def content_logprobs(alternatives: int, report: JsonObject) -> tuple[TokenLogprob, ...]:
    return tuple(token_logprob(entry, alternatives) for entry in report["content"] or ())


def _present(fields: JsonObject) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _usage(chunk: JsonObject) -> tuple[int, int] | None:
    if usage := chunk.get("usage"):
        return usage["prompt_tokens"], usage["completion_tokens"]
    if timings := chunk.get("timings"):  # llama-server's
        return timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]
    return None


def _delta(
    choice: JsonObject, read_logprobs: LogprobReader, usage: tuple[int, int] | None
) -> Delta | None:
    logprobs: tuple[TokenLogprob, ...] = ()
    calls: tuple[ToolCallDelta, ...] = ()
    ids, reasoning = choice.get("token_ids") or (), ""
    if report := choice.get("logprobs"):
        logprobs = read_logprobs(report)
        ids = ids or [entry["id"] for entry in report.get("content") or () if "id" in entry]
    if (delta := choice.get("delta")) is None:
        text = choice["text"]
    else:
        text = delta.get("content") or ""
        calls = tuple(map(_tool_call, delta.get("tool_calls") or ()))
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    if text or logprobs or calls or reasoning or ids:
        return Delta(text, logprobs, calls, reasoning, tuple(ids), usage)
    return None


def _tool_call(call: JsonObject) -> ToolCallDelta:
    function = call.get("function") or {}
    arguments = function.get("arguments") or ""
    return ToolCallDelta(call["index"], call.get("id"), function.get("name"), arguments)


def _refusal(reply: JsonObject, status: int) -> RequestError:
    error = reply.get("error", reply)
    if isinstance(error, dict):
        status = error["code"] if isinstance(error.get("code"), int) else status
        error = error.get("message", error)
    message = str(error)[:1000].strip()
    if _PAST_CONTEXT.search(message):
        cause = re.split(r", try increasing|\. Please|\. Make sure| \(parameter=", message)[0]
        return context_exceeded(f"The request does not fit in the context: {cause.rstrip('.')}.")
    # llama-server answers 500 when a template or a schema refuses its input.
    if status in (400, 422) or _BAD_INPUT.search(message):
        return RequestError(f"The engine refused the request: {message}")
    return RequestError(f"The engine failed: {message}", status=500, code="engine_error")
