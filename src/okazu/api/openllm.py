"""The HTTP API of OpenLLM 0.4 and 0.5, as `openllm_client.HTTPClient` speaks it."""

import json
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from okazu.api.bodies import ANY, Fields, read_body
from okazu.api.chats import MAX_MESSAGES
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.openai.messages import ChatMessage
from okazu.api.replies import DONE, EVENTS, JSON, Reply, server_events
from okazu.api.sampling import SeveralFields, Stops
from okazu.api.unsupported import GENERATION, PROMPT
from okazu.engines.contract import NEUTRAL_SAMPLING
from okazu.generation import Chat, Delta, Finish, GenerationRequest, JsonObject, joined
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences

_USUAL_LENGTH = 128
_ADVERTISED = (
    "max_tokens", "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty",
    "repetition_penalty",
)  # fmt: skip


class _Config(SeveralFields):
    synonyms: ClassVar = {"max_new_tokens": "max_tokens"}
    # The clients send the metadata's own object back, beside its values.
    neutral: ClassVar = {"generation_config": ANY}
    unsupported: ClassVar = GENERATION


class OpenLLMRequest(Fields):
    unsupported: ClassVar = GENERATION

    prompt: str = Field(min_length=1)
    llm_config: _Config = _Config()
    stop: Stops = Field([])
    adapter_name: str | None = None


class MessagesRequest(Fields):
    unsupported: ClassVar = {**PROMPT, "model": False, "tools": False}

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool = False
    adapter_name: str | None = None


def _defaults(runner: Runner) -> dict[str, Any]:
    """Those of the first model. The client sends them back with every request."""
    route = runner.routes.find(None)
    own = runner.model(route).facts.sampling
    values = {"max_tokens": _USUAL_LENGTH, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    declared = route.behaviour.generation.model_dump(include=set(_ADVERTISED), exclude_none=True)
    return values | NEUTRAL_SAMPLING | own | {"top_k": int(own.get("top_k", 0))} | declared


async def _metadata(request: Request) -> Response:
    runner = runner_of(request)
    name = runner.routes.find(None).model
    return JSONResponse(
        {
            "model_id": name,
            "timeout": int(runner.settings.queue_timeout),
            "backend": runner.locked[name].engine,
            "trust_remote_code": runner.locked[name].options.trust_remote_code,
            # The client takes only its own names for these three, and no GGUF among them.
            "model_name": "llama",
            "serialisation": "safetensors",
            "quantise": None,
            "configuration": json.dumps({"generation_config": {}, **_defaults(runner)}),
        }
    )


async def _submitted(request: Request) -> tuple[Sequences, "_Encoder"]:
    runner, body = runner_of(request), await read_body(request, OpenLLMRequest)
    route, sampling = runner.routes.find(body.adapter_name), body.llm_config.sampling()
    # A default that came back is no choice of the caller's, so an adapter's own takes its place.
    echoed: dict[str, Any] = {
        k: None for k, v in _defaults(runner).items() if getattr(sampling, k) == v
    }
    stop = tuple(dict.fromkeys(filter(None, [*body.stop, *body.llm_config.stop]))) or None
    sampling = replace(sampling, **echoed, stop=stop)
    first = GenerationRequest(body.prompt, sampling, None, 0, _USUAL_LENGTH, token_ids=True)
    return runner.submit(route, body.llm_config.copies(first)), _Encoder(body)


async def _generate(request: Request) -> Response:
    sequences, answer = await _submitted(request)
    return Reply(sequences, answer.whole(sequences), JSON)


async def _generate_stream(request: Request) -> Response:
    sequences, answer = await _submitted(request)
    return Reply(sequences, answer.streamed(sequences), EVENTS, aborts=True)


async def _messages(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, MessagesRequest)
    route = runner.routes.find(body.adapter_name)
    chat = Chat(tuple(message.translated() for message in body.messages))
    return PlainTextResponse(
        await runner.render(route, chat, for_answer=body.add_generation_prompt)
    )


class _Encoder:
    def __init__(self, body: OpenLLMRequest) -> None:
        self._head = {"prompt": body.prompt, "request_id": f"openllm-{uuid.uuid4().hex}"}
        self._totals = [0.0] * body.llm_config.n

    async def whole(self, sequences: Sequences) -> AsyncIterator[bytes]:
        answers = await sequences.whole()
        outputs = [self._output(index, *answer) for index, answer in enumerate(answers)]
        yield to_json(self._reply(outputs, answers[0][1]))

    async def streamed(self, sequences: Sequences) -> AsyncIterator[bytes]:
        """The client needs a token id in every chunk, the last too, so each waits for the next."""
        held = [Delta("")] * len(self._totals)
        unfinished = len(held)
        async for events in sequences:
            chunks = []
            for index, event in events:
                if isinstance(event, Finish):
                    unfinished -= 1
                    if held[index].token_ids:
                        output = self._output(index, held[index], event)
                        chunks.append(self._reply([output], None if unfinished else event))
                elif event.token_ids and held[index].token_ids:
                    chunks.append(self._reply([self._output(index, held[index], None)], None))
                    held[index] = event
                else:
                    held[index] = joined([held[index], event])
            if chunks:
                yield server_events(chunks)
        yield DONE

    def _output(self, index: int, delta: Delta, finish: Finish | None) -> JsonObject:
        self._totals[index] += sum(each.logprob for each in delta.logprobs)
        return {
            "index": index,
            "text": delta.text,
            "token_ids": delta.token_ids,
            "cumulative_logprob": self._totals[index],
            "logprobs": None,
            "finish_reason": finish and ("length" if finish.reason == "length" else "stop"),
        }

    def _reply(self, outputs: list[JsonObject], finish: Finish | None) -> JsonObject:
        return {
            **self._head,
            "finished": finish is not None,
            "outputs": outputs,
            "prompt_token_ids": (finish.prompt_token_ids or None) if finish else None,
            "prompt_logprobs": None,
        }


ENDPOINTS = [
    Endpoint("POST", "/v1/metadata", _metadata),
    Endpoint("POST", "/v1/generate", _generate, OpenLLMRequest),
    Endpoint("POST", "/v1/generate_stream", _generate_stream, OpenLLMRequest),
    Endpoint("POST", "/v1/helpers/messages", _messages, MessagesRequest),
]
