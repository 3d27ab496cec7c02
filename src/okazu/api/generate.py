"""`/generate`, as both vLLM's demo server and the usual FastAPI wrapper around vLLM have it."""

from collections.abc import AsyncIterator
from typing import ClassVar, Self

from pydantic import model_validator
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from okazu.api.bodies import read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.replies import JSON, LINES, Reply, json_line
from okazu.api.sampling import BeamFields, read_prompts
from okazu.api.unsupported import GENERATION
from okazu.generation import Delta, GenerationRequest, JsonObject
from okazu.runner.sequences import Sequences


class GenerateRequest(BeamFields):
    synonyms: ClassVar = {
        "prompts": "prompt",
        "max_new_tokens": "max_tokens",
        "adapter_name": "model",
    }
    unsupported: ClassVar = GENERATION

    prompt: str | list[str]
    model: str | None = None
    stream: bool = False

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    @model_validator(mode="after")
    def _fits(self) -> Self:
        read_prompts(self.prompt)
        self.check_count(len(self.prompts))
        return self

    def reply(self, texts: list[str]) -> JsonObject:
        """Both shapes at once. `completion` has each prompt's first answer."""
        return {
            "completion": texts[0] if isinstance(self.prompt, str) else texts[:: self.n],
            "text": [self.prompts[index // self.n] + text for index, text in enumerate(texts)],
        }


async def _generate(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, GenerateRequest)
    requests = (GenerationRequest(each, body.sampling(), usual_length=16) for each in body.prompts)
    copies = [copy for each in requests for copy in body.copies(each)]
    sequences = runner.submit(runner.routes.find(body.model), copies)
    if body.stream:
        return Reply(sequences, _streamed(sequences, body), LINES, aborts=True)
    return Reply(sequences, _whole(sequences, body), JSON)


async def _whole(sequences: Sequences, body: GenerateRequest) -> AsyncIterator[bytes]:
    answers = await sequences.whole()
    texts = [text for delta, end in answers for text in end.beams[: body.n] or [delta.text]]
    yield to_json(body.reply(texts))


async def _streamed(sequences: Sequences, body: GenerateRequest) -> AsyncIterator[bytes]:
    """Each line has all the text so far."""
    texts = [""] * (len(body.prompts) * body.n)
    async for events in sequences:
        for index, event in events:
            if isinstance(event, Delta):
                texts[index] += event.text
            elif event.beams:
                texts[index * body.n : (index + 1) * body.n] = event.beams[: body.n]
        yield json_line(body.reply(texts))


ENDPOINTS = [Endpoint("POST", "/generate", _generate, GenerateRequest)]
