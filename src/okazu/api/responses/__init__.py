"""OpenAI's Responses API, without its stored state."""

from starlette.requests import Request
from starlette.responses import Response

from okazu.api.bodies import read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.replies import EVENTS, JSON, Reply
from okazu.api.responses.encoder import Encoder
from okazu.api.responses.request import ResponsesRequest


async def _responses(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, ResponsesRequest)
    route = runner.routes.find(body.model, user=body.user or body.safety_identifier)
    sequences = runner.submit(route, [body.generation()])
    encoder = Encoder(sequences, body, runner.routes.name_of(route))
    if body.stream:
        return Reply(sequences, encoder.streamed(), EVENTS, failure=encoder.failure)
    return Reply(sequences, encoder.whole(), JSON)


ENDPOINTS = [Endpoint("POST", "/v1/responses", _responses, ResponsesRequest)]
