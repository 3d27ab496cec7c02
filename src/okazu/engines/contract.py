"""What an engine is given, and what it must provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from okazu.catalog.declarations import EngineOptions
from okazu.engines.families import Family, family_of, in_family_terms
from okazu.engines.templates import SWITCH, switching
from okazu.engines.wire import Wire
from okazu.errors import OkazuError
from okazu.generation import Chat, Event, Finish, GenerationRequest, Pooling, RequestError
from okazu.host.hardware import Hardware
from okazu.store.lock import CacheLayout
from okazu.store.manifest import ModelFacts

# Unless a model has its own defaults, every engine samples as OpenAI does.
NEUTRAL_SAMPLING: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
SCORED_TOKENS = 64
_POOLING_CONTEXT = 2048


@dataclass(frozen=True)
class ServedAdapter:
    """Two are equal if they are the same to an engine."""

    name: str
    version: str
    """A digest. Engines know an adapter by it, so that no cache outlives a change of weights."""
    path: Path = field(compare=False)
    rank: int = field(compare=False)
    chat_template: str | None = None
    """Its own, where that is not its model's."""
    size: int = field(default=0, compare=False)
    is_plain: bool = field(default=True, compare=False)
    end_token: int | None = field(default=None, compare=False)
    """One that ends its turns, and that its model does not stop at."""


@dataclass(frozen=True)
class ServedModel:
    name: str
    weights: Path
    size: int
    facts: ModelFacts
    options: EngineOptions
    adapters: tuple[ServedAdapter, ...] = ()
    room: int = 0
    """How many adapters may be loaded at once, if others than these may yet come."""
    cache_layout: CacheLayout | None = None

    @property
    def total_size(self) -> int:
        return self.size + sum(adapter.size for adapter in self.adapters)

    def chat_template(self, adapter: ServedAdapter | None = None) -> str | None:
        own = adapter.chat_template if adapter else None
        return own or self.options.chat_template or self.facts.chat_template

    def family(self, adapter: ServedAdapter | None = None) -> Family:
        return family_of(self.chat_template(adapter))

    @property
    def tool_template(self) -> str | None:
        return (None if self.engine_template else self.facts.tool_template) or self.chat_template()

    @cached_property
    def own_templates(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (each.chat_template for each in self.adapters))))

    @cached_property
    def engine_template(self) -> str | None:
        """What to give the engine in place of the template in the model's files, if anything."""
        if not self.own_templates:
            return self.options.chat_template
        return switching(self.chat_template() or self.own_templates[0], self.own_templates)

    def has_template_of(self, adapter: ServedAdapter) -> bool:
        """Whether an engine that was launched with this model can render the adapter's chats."""
        return adapter.chat_template in (None, *self.own_templates)

    def templated(self, adapter: ServedAdapter | None, chat: Chat) -> Chat:
        """The chat as its template takes it, set to use that branch of `engine_template`."""
        chat = in_family_terms(chat, self.chat_template(adapter))
        if not self.own_templates:
            return chat
        own = adapter.chat_template if adapter else None
        branch = self.own_templates.index(own) + 1 if own else 0
        return replace(chat, template_variables={**(chat.template_variables or {}), SWITCH: branch})


@dataclass(frozen=True)
class Capacity:
    slots: int
    """Sequences that run at once."""
    adapters: int
    """Different adapters that one batch can hold."""
    base_is_free: bool = False
    """Whether requests for the base share a batch with any adapter's."""
    loads: float = 0
    """How many more adapters it can load before it must be restarted."""
    queues: bool = False
    """Whether a request beyond its slots waits inside it."""


@dataclass(frozen=True)
class Launch:
    """How to start an engine. It is computed without touching the machine."""

    args: Sequence[str]
    capacity: Capacity
    context: int
    """The most tokens that one sequence may hold."""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[Path, str] = field(default_factory=dict)
    env_defaults: Mapping[str, str] = field(default_factory=dict)
    """Variables that the user's own may override."""
    may_shorten: bool = False
    """Whether the engine picks a context that fits, which `Session.context` then reports."""
    most_growth: float = math.inf
    """The bytes that it may take beyond what it started with, before it counts as hung."""


@dataclass(frozen=True)
class Passage:
    """Tokens to score from `start` on. An encoder-decoder model encodes those before it."""

    tokens: tuple[int, ...]
    start: int


Scores = list[dict[int, float]]
"""At each step of a passage, the log-probabilities of its token and the SCORED_TOKENS likeliest."""


class Session(ABC):
    """The way to one running process. An adapter of None is the base alone."""

    def __init__(self, wire: Wire, model: ServedModel, capacity: Capacity) -> None:
        self.wire, self.model, self.capacity = wire, model, capacity

    @abstractmethod
    def generate(
        self, adapter: ServedAdapter | None, request: GenerationRequest
    ) -> AsyncGenerator[Event]:
        """The caller keeps within the capacity."""

    @abstractmethod
    async def score(self, adapter: ServedAdapter | None, passage: Passage) -> Scores:
        """What an idle engine makes of a passage that it is made to follow."""

    @abstractmethod
    async def tokenize(self, text: str, *, opened: bool = False) -> tuple[int, ...]:
        """Only with `opened` does it add the special tokens that start a prompt."""

    async def pool(self, pooling: Pooling) -> Finish:
        """For a model with a pooler. It cuts each text to the context, and applies no sigmoid."""
        raise NotImplementedError

    async def detokenize(self, tokens: Sequence[int]) -> str:
        """With special tokens as their text."""
        raise RequestError("This model's engine cannot detokenize.")

    async def chat_tokens(self, chat: Chat, *, for_answer: bool) -> tuple[int, ...]:
        return await self.tokenize(await self.render(chat, for_answer=for_answer))

    @abstractmethod
    async def render(self, chat: Chat, *, for_answer: bool = True) -> str:
        """The prompt that the chat template makes."""

    async def learn_capacity(self) -> None:  # noqa: B027
        """Called once it is healthy, for an engine that reports what it can do."""

    async def always_acts(self, adapter: ServedAdapter) -> bool:
        """An activated LoRA, or one on the embeddings, may act only on certain tokens."""
        return adapter.is_plain

    async def context(self) -> int | None:
        """The context that the engine picked, if it picks one."""
        return None

    async def load(self, adapter: ServedAdapter) -> bool:
        """False where only a restart can load it."""
        return False

    async def unload(self, adapter: ServedAdapter) -> None:
        """Called only once `load` has worked."""
        raise NotImplementedError


def extra_args(options: EngineOptions, reserved: Mapping[str, Collection[str]]) -> list[str]:
    """The declared engine_args, unless one would undo what okazu relies on.

    `reserved` maps what to do instead to the flags that are refused.
    """
    for word in options.engine_args:
        flag = word.partition("=")[0].replace("_", "-")
        for instead, flags in reserved.items():
            if flag in flags:
                raise OkazuError(f"engine_args cannot set {flag}. {instead}")
    return list(options.engine_args)


def neighbourly(hardware: Hardware) -> dict[str, str]:
    """Threads that spin while they wait would starve another model's on the same cores."""
    return {"OMP_WAIT_POLICY": "passive"} if hardware.share < 1 else {}


def template_file(model: ServedModel, socket: Path) -> dict[Path, str]:
    template = model.engine_template
    return {socket.with_name("chat_template.jinja"): template} if template else {}


def pooling_context(model: ServedModel) -> int:
    """Such a model reads a text in one step, whose memory grows with the text's length."""
    return declared_context(model) or min(model.facts.context_length, _POOLING_CONTEXT)


def declared_context(model: ServedModel) -> int | None:
    declared, trained = model.options.context_length, model.facts.context_length
    if declared and declared > trained:
        raise OkazuError(
            f"context_length is {declared}, but the model was trained for {trained} tokens. "
            "Lower it or remove it."
        )
    return declared
