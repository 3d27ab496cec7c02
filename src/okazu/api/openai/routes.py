"""The endpoints."""

import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from okazu.api.bodies import read_body
from okazu.api.openai.answers import Answer, ChatAnswer, TextAnswer
from okazu.api.openai.requests import ChatRequest, CompletionRequest
from okazu.api.replies import Reply
from okazu.generation import JsonObject
from okazu.runner import routing
from okazu.runner.runner import Runner

_STARTED = int(time.time())


async def _models(request: Request) -> Response:
    runner: Runner = request.app.state.runner
    return JSONResponse({"object": "list", "data": [_card(r) for r in runner.routes.listed]})


async def _model(request: Request) -> Response:
    runner: Runner = request.app.state.runner
    return JSONResponse(_card(runner.routes.find(request.path_params["name"])))


async def _chat(request: Request) -> Response:
    runner: Runner = request.app.state.runner
    body = await read_body(request, ChatRequest)
    route = runner.routes.find(body.model)
    return _reply(runner, route, body, ChatAnswer(route.name, body.n))


async def _completions(request: Request) -> Response:
    runner: Runner = request.app.state.runner
    body = await read_body(request, CompletionRequest)
    route = runner.routes.find(body.model)
    echoed = list(map(str, body.prompt)) if body.echo else []
    return _reply(runner, route, body, TextAnswer(route.name, body.n, echoed))


def _reply(
    runner: Runner, route: routing.Route, body: ChatRequest | CompletionRequest, answer: Answer
) -> Response:
    sequences = runner.submit(route, body.generations())
    if body.stream:
        parts = answer.streamed(sequences, usage=body.stream_options.include_usage)
    else:
        parts = answer.whole(sequences)
    return Reply(sequences, parts, stream=body.stream)


def _card(route: routing.Route) -> JsonObject:
    return {
        "id": route.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "okazu",
        "parent": None if route.adapter is None else route.model,
    }


ROUTES = [
    Route("/v1/models", _models),
    Route("/v1/models/{name:path}", _model),
    Route("/v1/chat/completions", _chat, methods=["POST"]),
    Route("/v1/completions", _completions, methods=["POST"]),
]
