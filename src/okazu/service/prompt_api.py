"""The `prompt` API, as BentoML's clients and its OpenAPI page see it."""

from typing import Any

import bentoml

from okazu.service.llm import LLM


def prompt_api() -> Any:
    """Over HTTP, okazu's own route answers in its place, with the limits of every other."""

    async def prompt(
        self: object,
        prompt: str,
        model: str | None = None,
        system: str | None = None,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: list[str] | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: dict[str, float] | None = None,
        ignore_eos: bool | None = None,
        json_schema: dict[str, Any] | None = None,
        reasoning_effort: str | None = None,
        stop_token_ids: list[int] | None = None,
    ) -> str:
        """Answer a prompt. `model` is a model or an adapter; `raw` skips the chat template."""
        given = {name: value for name, value in locals().items() if name != "self"}
        return (await LLM().agenerate(**given)).text

    return bentoml.api(prompt)
