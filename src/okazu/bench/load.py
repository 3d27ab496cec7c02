"""The requests of a run. They follow from the seed alone."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

# One token each in the usual vocabularies, so a prompt's words count its tokens.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work number night"
)


@dataclass(frozen=True)
class Spread:
    """A normal distribution, as in LLMPerf."""

    mean: int
    deviation: int

    def draw(self, source: random.Random) -> int:
        return max(1, round(source.gauss(self.mean, self.deviation)))


@dataclass(frozen=True)
class Ask:
    model: str
    prompt: str
    max_tokens: int
    at: float
    """Its arrival, in seconds from the start, under an arrival rate."""


@dataclass(frozen=True)
class Load:
    """With a `rate`, requests arrive at random whether or not others have ended."""

    models: Sequence[str]
    requests: int
    concurrency: int | None = None
    rate: float | None = None
    mix: Literal["uniform", "zipf"] = "uniform"
    input: Spread = Spread(200, 40)
    output: Spread = Spread(100, 10)
    seed: int = 0

    @property
    def title(self) -> str:
        return f"{self.rate:g}/s" if self.rate else str(self.concurrency)

    def asks(self) -> list[Ask]:
        # Each level has prompts of its own, or it would find the last level's in the cache.
        source, words = random.Random(f"{self.seed} {self.title}"), _WORDS.split()
        ranks = range(1, len(self.models) + 1)
        weights = [1 / rank if self.mix == "zipf" else 1 for rank in ranks]
        models = source.choices(self.models, weights, k=self.requests)
        gaps = [source.expovariate(self.rate) if self.rate else 0 for _ in models[1:]]
        return [
            Ask(
                model,
                " ".join(source.choices(words, k=self.input.draw(source))),
                self.output.draw(source),
                at,
            )
            for model, at in zip(models, accumulate(gaps, initial=0.0), strict=True)
        ]
