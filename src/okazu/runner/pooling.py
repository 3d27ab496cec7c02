"""Many texts to embed or to rank, as a few sequences, and their answers as one matrix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from okazu.engines.pooling import too_long
from okazu.generation import GenerationRequest, Pooling, RequestError
from okazu.runner.checks import MOST_CHARACTERS_PER_TOKEN
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences
from okazu.store.manifest import ModelFacts

_TEXTS_IN_A_TURN = 64


def as_requests(
    texts: Sequence[str], query: str | None, context: int, truncate: bool
) -> list[GenerationRequest]:
    """A text far past the context is refused or cut first, since tokenizing it takes seconds."""
    most = context * MOST_CHARACTERS_PER_TOKEN
    whole = Pooling((), query and query[:most], truncate)
    for index, text in enumerate(() if truncate else texts):
        if (length := len(text) + len(query or "")) > most:
            raise too_long(whole, index, f"{length} characters", context)
    cut = tuple(text[:most] or " " for text in texts)  # The engines refuse an empty one.
    return [
        GenerationRequest(replace(whole, texts=cut[start : start + _TEXTS_IN_A_TURN], first=start))
        for start in range(0, len(cut), _TEXTS_IN_A_TURN)
    ]


def submit_texts(
    runner: Runner, route: Route, texts: Sequence[str], query: str | None, truncate: bool | None
) -> Sequences:
    """Where `truncate` is None, the model's declaration says."""
    truncate = runner.model(route).options.truncate if truncate is None else truncate
    return runner.submit(route, as_requests(texts, query, runner.context(route), truncate))


async def pooled(
    sequences: Sequences, facts: ModelFacts, dimensions: int | None = None
) -> tuple[NDArray[np.float32], int]:
    """A row for each text, as sentence-transformers gives it, and the tokens that were read."""
    assert facts.pooler
    ends = [end for _, end in await sequences.whole()]
    vectors = [vector for end in ends for vector in end.vectors]
    rows = np.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1)[:, :dimensions]
    if not np.isfinite(rows).all():
        message = "The engine gave NaN. Try another dtype, or quantize the model again."
        raise RequestError(message, status=500, code="engine_error")
    if facts.pooler.activated and facts.task == "rerank":
        rows = (1 + np.tanh(rows / 2)) / 2  # The sigmoid, in a form that cannot overflow
    elif facts.pooler.activated and dimensions:
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return np.ascontiguousarray(rows, np.float32), sum(end.prompt_tokens for end in ends)
