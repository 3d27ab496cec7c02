"""`/tokenize` and `/detokenize`, as vLLM has them."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, StrictInt, model_validator
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from okazu.api.bodies import Fields, read_body
from okazu.api.chats import FEW_ENOUGH, MAX_MESSAGES, MAX_TOOLS, continued
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.openai.messages import ChatMessage, DeclaredTool
from okazu.api.unsupported import PROMPT
from okazu.engines.schemas.limits import Bounded
from okazu.generation import Chat


class TokenizeRequest(Fields):
    unsupported: ClassVar = {**PROMPT, "return_token_strs": False, "with_pieces": False}

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: Annotated[list[DeclaredTool], FEW_ENOUGH] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Bounded | None = None

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("give either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("a chat template writes the special tokens. Remove add_special_tokens")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("continue_final_message opens no turn. Remove add_generation_prompt")
        self.chat()
        return self

    def chat(self) -> Chat:
        messages = tuple(each.translated() for each in self.messages)
        tools = tuple(each.translated() for each in self.tools)
        chat = Chat(messages, tools, template_variables=self.chat_template_kwargs)
        return continued(chat) if self.continue_final_message else chat


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: list[Annotated[StrictInt, Field(ge=0)]] = Field(fail_fast=True)


async def _tokenize(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, TokenizeRequest)
    route = runner.routes.find(body.model)
    if body.prompt is not None:
        tokens = await runner.tokenize(
            route, body.prompt, opened=body.add_special_tokens is not False
        )
    else:
        for_answer = body.continue_final_message or body.add_generation_prompt is not False
        tokens = await runner.tokenize(route, body.chat(), for_answer=for_answer)
    context = runner.context(route)
    return JSONResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens})


async def _detokenize(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, DetokenizeRequest)
    return JSONResponse(
        {"prompt": await runner.detokenize(runner.routes.find(body.model), body.tokens)}
    )


ENDPOINTS = [
    Endpoint("POST", "/tokenize", _tokenize, TokenizeRequest),
    Endpoint("POST", "/detokenize", _detokenize, DetokenizeRequest),
]
