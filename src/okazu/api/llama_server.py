"""llama-server's own dialect: `/completion` and `/health`."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar

from pydantic import field_validator, model_validator
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from okazu.api.bodies import read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.replies import EVENTS, JSON, Reply, server_events
from okazu.api.sampling import Alternatives, SamplingFields, is_several, read_prompts
from okazu.api.unsupported import GENERATION
from okazu.engines.schemas.limits import Schema
from okazu.generation import Delta, Finish, GenerationRequest, RequestError, TokenLogprob
from okazu.runner.sequences import Sequences


class LlamaRequest(SamplingFields):
    synonyms: ClassVar = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
    neutral: ClassVar = {"n_predict": -1, "max_tokens": -1, "logit_bias": []}
    unsupported: ClassVar = GENERATION

    prompt: str | list[Any]
    model: str | None = None
    stream: bool = False
    json_schema: Schema | None = None
    n_probs: Alternatives = 0
    return_tokens: bool = False

    @model_validator(mode="before")
    @classmethod
    def _adapter_by_name(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("lora"):
            raise ValueError(
                'okazu chooses adapters by name. In place of lora, send "model": "NAME"'
            )
        return values

    @field_validator("prompt")
    @classmethod
    def _readable(cls, value: object) -> object:
        read_prompts(value)
        return value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _pairs(cls, value: object) -> object:
        if not isinstance(value, list):
            return value
        if not all(isinstance(p, list) and len(p) == 2 and type(p[0]) is int for p in value):
            raise ValueError("give pairs of a token id and its bias")
        return {token: -100 if bias is False else bias for token, bias in value}


async def _completion(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, LlamaRequest)
    route = runner.routes.find(body.model)
    logprobs = body.n_probs or (0 if body.return_tokens else None)
    if body.n_probs and route.behaviour.hides:
        raise RequestError(
            "n_probs would show what this model's output filters hide. Leave it out."
        )
    fields = body.sampling(), body.json_schema, logprobs
    requests = [
        GenerationRequest(each, *fields, token_ids=body.return_tokens)
        for each in read_prompts(body.prompt)
    ]
    sequences, name = runner.submit(route, requests), runner.routes.name_of(route)
    if body.stream:
        return Reply(sequences, _streamed(sequences, body, name), EVENTS, aborts=True)
    return Reply(sequences, _whole(sequences, body, name), JSON)


async def _whole(sequences: Sequences, body: LlamaRequest, model: str) -> AsyncIterator[bytes]:
    replies = [
        _piece(index, delta, body) | _ending(finish, model)
        for index, (delta, finish) in enumerate(await sequences.whole())
    ]
    yield to_json(replies if is_several(body.prompt) else replies[0])


async def _streamed(sequences: Sequences, body: LlamaRequest, model: str) -> AsyncIterator[bytes]:
    async for events in sequences:
        yield server_events(
            _piece(index, event, body)
            if isinstance(event, Delta)
            else _piece(index, Delta(""), body) | _ending(event, model)
            for index, event in events
        )


def _piece(index: int, delta: Delta, body: LlamaRequest) -> dict[str, object]:
    tokens = delta.token_ids if body.return_tokens else ()
    piece: dict[str, object] = {
        "index": index,
        "content": delta.text,
        "tokens": tokens,
        "stop": False,
    }
    if delta.reasoning:
        piece["reasoning_content"] = delta.reasoning
    if body.n_probs and delta.logprobs:
        piece["completion_probabilities"] = [
            _token(each) | {"top_logprobs": list(map(_token, each.alternatives))}
            for each in delta.logprobs
        ]
    return piece


def _token(token: TokenLogprob) -> dict[str, object]:
    return {"token": token.token, "logprob": token.logprob, "bytes": token.utf8}


def _ending(finish: Finish, model: str) -> dict[str, object]:
    usual = "limit" if finish.reason == "length" else "eos"
    return {
        "stop": True,
        "model": model,
        "stop_type": usual if finish.stop is None else "word",
        "stopping_word": finish.stop or "",
        "tokens_evaluated": finish.prompt_tokens,
        "tokens_predicted": finish.completion_tokens,
        "truncated": False,
    }


async def _health(request: Request) -> Response:
    if not runner_of(request).ready:
        raise RequestError("Loading model", status=503, code="engine_stopped")
    return JSONResponse({"status": "ok"})


ENDPOINTS = [
    Endpoint("POST", "/completion", _completion, LlamaRequest),
    Endpoint("POST", "/completions", _completion, LlamaRequest),
    Endpoint("GET", "/health", _health),
]
