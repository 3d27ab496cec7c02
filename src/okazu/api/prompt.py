"""One question and one answer: the `prompt` API, `okazu.LLM`, and a row of `okazu batch`."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from okazu.api.bodies import read_body
from okazu.api.chats import MAX_MESSAGES
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.images import InlineImage
from okazu.api.openai.messages import ChatMessage
from okazu.api.replies import TEXT, Reply
from okazu.api.sampling import SamplingFields
from okazu.engines.contract import ServedModel
from okazu.engines.schemas.limits import Schema
from okazu.generation import Chat, Effort, GenerationRequest, Message, RequestError
from okazu.images import with_marks
from okazu.runner.checks import as_text
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences


class PromptRequest(SamplingFields):
    synonyms: ClassVar = {"max_new_tokens": "max_tokens", "system_prompt": "system"}
    closed: ClassVar = True

    prompt: str | None = Field(None, min_length=1)
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    images: list[InlineImage] = Field([], fail_fast=True)
    """They go before the prompt."""
    model: str | None = None
    system: str | None = None
    raw: bool = False
    json_schema: Schema | None = None
    reasoning_effort: Effort | None = None

    def submit(self, runner: Runner, route: Route | None = None) -> Sequences:
        """By default it takes the stable version, so that a program's results can be repeated."""
        route = route or runner.routes.stable(self.model)
        if bool(self.prompt or self.images) == bool(self.messages) or (self.messages and self.raw):
            raise RequestError("Give either a prompt, or messages without raw.", param="prompt")
        if self.images and self.raw:
            raise RequestError("An image needs the chat template. Leave out raw.", param="raw")
        given = self._input(route, runner.model(route))
        if isinstance(given, Chat):
            given = replace(given, reasoning_effort=self.reasoning_effort)
        request = GenerationRequest(given, self.sampling(), self.json_schema, verbatim=True)
        return runner.submit(route, [request])

    def asked(self) -> Message:
        text, images = with_marks([*self.images, self.prompt or ""])
        return Message("user", text, images=images)

    def _input(self, route: Route, model: ServedModel) -> str | Chat:
        """A text is a user's message, unless the model takes plain prompts."""
        behaviour, opening = (
            route.behaviour,
            [Message("system", self.system)] if self.system else [],
        )
        if self.images:
            return Chat((*opening, self.asked()))
        if not self.prompt:
            return Chat((*opening, *(message.translated() for message in self.messages)))
        if not self.raw and not behaviour.template and model.chat_template(route.adapter):
            return Chat((*opening, Message("user", self.prompt)))
        if self.system and (self.raw or not behaviour.has_place_for_system):
            raise RequestError(
                "This prompt is sent as plain text, which has no place for a system prompt. Leave "
                "that out, or send messages.",
                param="system",
            )
        if self.raw:
            return self.prompt
        return behaviour.filled(as_text(model, route, self.prompt), self.system)


async def _prompt(request: Request) -> Response:
    body, runner = await read_body(request, PromptRequest), runner_of(request)
    sequences = body.submit(runner, runner.routes.find(body.model))

    async def text() -> AsyncIterator[bytes]:
        [(answer, _)] = await sequences.whole()
        yield answer.text.encode()

    return Reply(sequences, text(), TEXT)


ENDPOINT = Endpoint("POST", "/prompt", _prompt, PromptRequest)
