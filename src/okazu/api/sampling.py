"""The sampling fields that every dialect shares, with their limits."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, StrictInt, TypeAdapter, model_validator

from okazu.api.bodies import Fields
from okazu.generation import Beams, GenerationRequest, Sampling

MAX_SEQUENCES, MAX_STOPS, MAX_STOP_LENGTH, MAX_LOGPROBS, MAX_BIASES = 128, 32, 1000, 20, 1024
MAX_BEAMS = 32

Prompt = str | tuple[int, ...]
_TOKENS: TypeAdapter[tuple[int, ...]] = TypeAdapter(
    Annotated[tuple[Annotated[StrictInt, Field(ge=0)], ...], Field(fail_fast=True)]
)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def is_several(value: object) -> bool:
    """Whether this is a list of prompts, and not one prompt's token ids."""
    return isinstance(value, list) and bool(value) and not isinstance(value[0], int)


def read_prompts(value: object) -> list[Prompt]:
    prompts = value if isinstance(value, list) and is_several(value) else [value]
    if len(prompts) > MAX_SEQUENCES:
        raise ValueError(f"it holds over {MAX_SEQUENCES} prompts. Split the request")
    try:
        read = [p if isinstance(p, str) else _TOKENS.validate_python(p) for p in prompts]
    except ValueError:
        raise ValueError("give a text, a list of token ids, or a list of either") from None
    if not all(read):
        raise ValueError("a prompt is empty. Give the model something to continue")
    return read


# llama-server wraps its integers at 32 bits.
Count = Annotated[int, Field(ge=1, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_listed),
]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Biases = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]


# vLLM's beam search drops these. Each is taken at the values that change nothing.
_NO_BEAMS = {
    "top_p": (1,), "top_k": (0, -1), "min_p": (0,), "presence_penalty": (0,),
    "frequency_penalty": (0,), "repetition_penalty": (1,),
}  # fmt: skip


class SamplingFields(Fields):
    max_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: _Biases = Field({}, max_length=MAX_BIASES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stops = Field([])
    ignore_eos: bool | None = None
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=MAX_STOPS)

    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.max_tokens,
            # Dividing by less overflows, and the likeliest token has all the weight long before.
            temperature=self.temperature and self.temperature * (self.temperature >= 1e-5),
            # OpenAI takes 0 as "the likeliest token alone"; vLLM refuses it.
            top_p=None if self.top_p is None else max(self.top_p, 1e-6),
            top_k=None if self.top_k is None else max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias or None,
            # To llama.cpp's users, -1 means a random one.
            seed=None if self.seed is None or self.seed == -1 else self.seed % 2**63,
            stop=tuple(filter(None, self.stop)) or None,
            ignore_eos=self.ignore_eos,
            stop_token_ids=tuple(self.stop_token_ids) or None,
        )


class SeveralFields(SamplingFields):
    """For a dialect that gives several answers to a prompt."""

    n: int = Field(1, ge=1, le=MAX_SEQUENCES)

    def copies(self, request: GenerationRequest) -> list[GenerationRequest]:
        if (first := request.sampling.seed) is None:
            return [request] * self.n
        seeds = ((first + index) % 2**63 for index in range(self.n))
        return [replace(request, sampling=replace(request.sampling, seed=seed)) for seed in seeds]

    def check_count(self, prompts: int) -> None:
        if prompts * self.n > MAX_SEQUENCES:
            raise ValueError(f"prompts times n is over {MAX_SEQUENCES}. Split the request")


class BeamFields(SeveralFields):
    use_beam_search: bool = False
    best_of: Count | None = None
    length_penalty: float = Field(1, ge=-10, le=10)

    @model_validator(mode="after")
    def _beams_agree(self) -> Self:
        if not self.use_beam_search:
            if self.best_of not in (None, 1, self.n) or self.length_penalty != 1:
                raise ValueError("best_of and length_penalty need use_beam_search. Set it to true")
        elif max(self.n, self.best_of or 1) > MAX_BEAMS:
            raise ValueError(f"a beam search keeps up to {MAX_BEAMS} beams. Lower n and best_of")
        elif self.logit_bias or any(
            getattr(self, name) not in (None, *values) for name, values in _NO_BEAMS.items()
        ):
            raise ValueError(
                f"a beam search takes no logit_bias, {', '.join(_NO_BEAMS)}. Leave them out"
            )
        return self

    def copies(self, request: GenerationRequest) -> list[GenerationRequest]:
        if not self.use_beam_search:
            return super().copies(request)
        return [replace(request, beams=Beams(max(self.n, self.best_of or 1), self.length_penalty))]
