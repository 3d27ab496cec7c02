"""`POST /classify`, as vLLM has it."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from okazu.api.bodies import Fields, read_body
from okazu.api.chats import MAX_MESSAGES
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.openai.messages import ChatMessage
from okazu.api.replies import JSON, Reply
from okazu.api.sampling import MAX_SEQUENCES
from okazu.generation import Chat, GenerationRequest, Message, RequestError
from okazu.runner.labels import route_labels
from okazu.runner.routing import Route
from okazu.runner.runner import Runner

_Texts = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    Field(max_length=MAX_SEQUENCES, fail_fast=True),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class ClassifyRequest(Fields):
    neutral: ClassVar = {"use_activation": True, "add_special_tokens": True}
    unsupported: ClassVar = {"truncate_prompt_tokens": None}

    model: str | None = None
    input: _Texts = Field([])
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    user: Any = None

    def generations(self, runner: Runner, route: Route) -> list[GenerationRequest]:
        """A text is a user's message, unless the model takes plain prompts."""
        if bool(self.input) == bool(self.messages):
            raise RequestError("Give input, a text or a list of them; or messages.", param="input")
        if self.messages:
            return [GenerationRequest(Chat(tuple(each.translated() for each in self.messages)))]
        is_plain = route.behaviour.template or not runner.model(route).chat_template(route.adapter)
        return [
            GenerationRequest(text if is_plain else Chat((Message("user", text),)))
            for text in self.input
        ]


def _route(runner: Runner, body: ClassifyRequest) -> Route:
    routes = runner.routes
    able = [
        routes.name_of(listed)
        for listed in routes.listed
        if any(route_labels(each) for each, _ in routes.traffic(listed))
    ]
    route = routes.find(body.model or next(iter(able), None), user=body.user)
    # A canary and its stable version may differ in this.
    for each in (route, *(each for each, _ in routes.traffic(routes.stable(route.full_name)))):
        if route_labels(each) and (each is route or "@" not in (body.model or "")):
            return each
    others = f", or name one of {', '.join(able[:20])}" if able else ""
    raise RequestError(
        f"{routes.name_of(route)} has no labels. Add `labels: [a, b]` to its declaration{others}.",
        param="model",
    )


async def _classify(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, ClassifyRequest)
    route = _route(runner, body)
    sequences = runner.submit(route, body.generations(runner, route))

    async def whole() -> AsyncIterator[bytes]:
        ends = [end for _, end in await sequences.whole()]
        data = [
            {
                "index": index,
                "label": max(found, key=found.__getitem__),
                "probs": list(found.values()),
                "num_classes": len(found),
                "labels": list(found),
            }
            for index, found in enumerate(end.probabilities for end in ends)
        ]
        tokens = sum(end.prompt_tokens for end in ends)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        head = {"id": f"classify-{sequences.id}", "object": "list", "created": int(time.time())}
        yield to_json(head | {"model": runner.routes.name_of(route), "data": data, "usage": usage})

    return Reply(sequences, whole(), JSON)


ENDPOINTS = [Endpoint("POST", f"{at}/classify", _classify, ClassifyRequest) for at in ("", "/v1")]
