"""The log-probabilities of given tokens, from our own build of llama-server or from any other."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from okazu.engines.labels import Tokens
from okazu.engines.session import Scores

Call = Callable[[str, dict[str, Any]], Awaitable[Any]]
Read = Callable[[Tokens, int, Sequence[int], int], Awaitable[Scores]]
"""For a prompt, its tokens from a start on, and then the given ones, with so many likeliest."""


async def scored(call: Call, prompt: Tokens, start: int, last: Sequence[int], top: int) -> Scores:
    steps = await call("/score", {"prompt": prompt, "start": start, "next": last, "top": top})
    return [dict(zip(s["ids"], map(_number, s["logprobs"]), strict=True)) for s in steps]


async def forced(
    call: Call, vocab_size: int, prompt: Tokens, start: int, last: Sequence[int], top: int
) -> Scores:
    """Without our patch it reports on generated tokens only, so each is forced in turn."""

    async def report(end: int, token: int, count: int) -> dict[int, float]:
        body = {"prompt": prompt[:end], "n_predict": 1, "n_probs": max(count, 1)}
        body |= {"logit_bias": [[token, 1e9]], "top_k": 1, "temperature": 0}
        steps = (await call("/completion", body)).get("completion_probabilities", ())
        listed = (each for step in steps for each in (*step["top_logprobs"], step))
        return {each["id"]: _number(each["logprob"]) for each in listed}

    scores: Scores = []
    whole = prompt[0]
    for end in range(start, len(prompt) + 1):
        step: dict[int, float] = {}
        scores.append(step)
        for token in (each for each in prompt[end : end + 1] or last if each not in step):
            if found := await report(end, token, top):
                whole = token
            else:  # The token ends within a character. Ask for all, through another.
                every = await report(end, whole, vocab_size)
                found = {each: every[each] for each in [*[*every][:top], token]}
            step |= found
    return scores


def _number(logprob: float | None) -> float:
    """JSON has neither NaN nor infinity, so it writes null."""
    return math.nan if logprob is None else logprob
