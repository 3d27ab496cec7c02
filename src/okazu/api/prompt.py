"""One question and one answer: the `prompt` API, `okazu.LLM`, and a row of `okazu batch`."""

from collections.abc import AsyncIterator
from typing import ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from okazu.api.bodies import read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.openai.messages import ChatMessage
from okazu.api.openai.requests import MAX_MESSAGES
from okazu.api.replies import TEXT, Reply
from okazu.api.sampling import SamplingFields
from okazu.api.schemas import Schema
from okazu.generation import Chat, GenerationRequest, Message, RequestError
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences


class PromptRequest(SamplingFields):
    synonyms: ClassVar = {"max_new_tokens": "max_tokens", "system_prompt": "system"}

    prompt: str | None = Field(None, min_length=1)
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    model: str | None = None
    system: str | None = None
    raw: bool = False
    json_schema: Schema | None = None

    def submit(self, runner: Runner) -> Sequences:
        route = runner.routes.find(self.model)
        if bool(self.prompt) == bool(self.messages) or (self.messages and self.raw):
            raise RequestError("Give either a prompt, or messages without raw.", param="prompt")
        given: str | Chat
        if self.prompt:
            given = runner.question(route, self.prompt, self.system, raw=self.raw)
        else:
            opening = [Message("system", self.system)] if self.system else []
            given = Chat((*opening, *(message.translated() for message in self.messages)))
        return runner.submit(route, [GenerationRequest(given, self.sampling(), self.json_schema)])


async def _prompt(request: Request) -> Response:
    sequences = (await read_body(request, PromptRequest)).submit(runner_of(request))

    async def text() -> AsyncIterator[bytes]:
        [(answer, _)] = await sequences.whole()
        yield answer.text.encode()

    return Reply(sequences, text(), TEXT)


ENDPOINT = Endpoint("POST", "/prompt", _prompt, PromptRequest)
