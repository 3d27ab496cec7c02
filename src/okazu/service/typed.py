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
    ) -> str:
        """Answer a prompt. `model` is a model or an adapter; `raw` skips the chat template."""
        options = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
        given: dict[str, Any] = {
            "system": system,
            "raw": raw,
            "seed": seed,
            "stop": stop,
            **options,
        }
        return (await LLM().agenerate(prompt, model=model, **given)).text

    return bentoml.api(prompt)
