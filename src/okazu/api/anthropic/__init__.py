"""Anthropic's Messages API."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from okazu.api.anthropic.encoder import Encoder, failure
from okazu.api.anthropic.request import AnthropicRequest
from okazu.api.bodies import read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.replies import EVENTS, JSON, Reply


async def _messages(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, AnthropicRequest)
    route = runner.routes.find(body.model, user=body.metadata.get("user_id"))
    sequences = runner.submit(route, [body.generation()])
    encoder = Encoder(sequences, runner.routes.name_of(route))
    if body.stream:
        return Reply(sequences, encoder.streamed(), EVENTS, failure=failure)
    return Reply(sequences, encoder.whole(), JSON)


async def _count_tokens(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, AnthropicRequest)
    tokens = await runner.tokenize(runner.routes.find(body.model), body.chat())
    return JSONResponse({"input_tokens": len(tokens)})


ENDPOINTS = [
    Endpoint("POST", "/v1/messages", _messages, AnthropicRequest),
    Endpoint("POST", "/v1/messages/count_tokens", _count_tokens, AnthropicRequest),
]
