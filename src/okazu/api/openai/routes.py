"""The endpoints."""

import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from okazu.api.bodies import read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.openai.encoders import ChatEncoder, Encoder, TextEncoder
from okazu.api.openai.requests import ChatRequest, CompletionRequest
from okazu.api.replies import EVENTS, JSON, Reply
from okazu.generation import JsonObject
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences

_STARTED = int(time.time())


async def _models(request: Request) -> Response:
    runner = runner_of(request)
    cards = [_card(runner, route) for route in runner.routes.listed]
    return JSONResponse({"object": "list", "data": cards})


async def _model(request: Request) -> Response:
    runner = runner_of(request)
    route = runner.routes.find(name := request.path_params["name"])
    return JSONResponse({**_card(runner, route), **({"id": name.lower()} if "@" in name else {})})


async def _chat(request: Request) -> Response:
    return _reply(runner_of(request), await read_body(request, ChatRequest))


async def _completions(request: Request) -> Response:
    return _reply(runner_of(request), await read_body(request, CompletionRequest))


def submit(runner: Runner, body: ChatRequest | CompletionRequest) -> tuple[Sequences, Encoder]:
    route = runner.routes.find(body.model, user=body.user or body.safety_identifier)
    name = runner.routes.name_of(route)
    sequences = runner.submit(route, body.generations())
    if isinstance(body, ChatRequest):
        return sequences, ChatEncoder(sequences, name, body.n)
    echoed = list(map(str, body.prompt)) if body.echo and not body.echoes_tokens else []
    return sequences, TextEncoder(sequences, name, body.n, echoed)


def _reply(runner: Runner, body: ChatRequest | CompletionRequest) -> Response:
    sequences, answer = submit(runner, body)
    if not body.stream:
        return Reply(sequences, answer.whole(sequences), JSON)
    parts = answer.streamed(
        sequences, usage=body.stream_options.include_usage, counted=body.counted
    )
    return Reply(sequences, parts, EVENTS)


def _card(runner: Runner, route: Route) -> JsonObject:
    versions = runner.routes.versions(route.model, route.adapter.name if route.adapter else None)
    return {
        "id": runner.routes.name_of(route),
        "object": "model",
        "created": _STARTED,
        "owned_by": "okazu",
        "parent": route.model if route.adapter else None,
        "versions": [each.version for each in versions] if route.adapter else [],
    }


ENDPOINTS = [
    Endpoint("GET", "/v1/models", _models),
    Endpoint("GET", "/v1/models/{name:path}", _model),
    Endpoint("POST", "/v1/chat/completions", _chat, ChatRequest),
    Endpoint("POST", "/v1/completions", _completions, CompletionRequest),
]
