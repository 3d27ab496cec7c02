"""What an engine is given, and what it tells of its launch."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from okazu.catalog.declarations import EngineOptions
from okazu.engines.families import Family, family_of, in_family_terms
from okazu.engines.templates import SWITCH, rendered, switching
from okazu.engines.tiles import written
from okazu.engines.vocabulary import Vocabulary, with_tokens
from okazu.errors import OkazuError
from okazu.generation import (
    Chat,
    Message,
    RequestError,
)
from okazu.host.hardware import Hardware
from okazu.images import IMAGE_MARK, Tiling
from okazu.store.lock import CacheLayout
from okazu.store.manifest import AdapterImages, Classifier, Ends, ModelFacts

# Unless a model has its own defaults, every engine samples as OpenAI does.
NEUTRAL_SAMPLING: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_POOLING_CONTEXT = 2048
_MARK = "\ue000"
_UNPREPARED = (
    "it was prepared without them, and may lack its LoRA on the encoder. With `images: true` in "
    "its model, run `okazu prepare`, and promote the version that comes of it."
)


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
    modules: frozenset[str] = field(default=frozenset(), compare=False)
    """The last names of those that it is on, such as q_proj. Only a plain form tells them."""
    classifier: Classifier | None = field(default=None, compare=False)
    ends: Ends | None = field(default=None, compare=False)
    images: AdapterImages | None = field(default=None, compare=False)

    @property
    def adapts_encoder(self) -> bool:
        return bool(self.images and self.images.adapts_encoder)

    @property
    def is_head(self) -> bool:
        return bool(self.classifier and self.classifier.is_head)

    @property
    def adds_tokens(self) -> bool:
        return bool(self.ends and self.ends.tokens)


@dataclass(frozen=True)
class ServedEncoder:
    """A model's image encoder, with its connector."""

    tiling: Tiling
    """That of the model's own files."""
    weights: Path
    size: int
    """Beside that of the model."""
    lora_width: int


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
    read_vocabulary: Callable[[], Vocabulary] = field(default=cache(Vocabulary), compare=False)
    later: tuple[ServedAdapter, ...] = field(default=(), compare=False)
    """Adapters that are not loaded at the start, and that should take no restart."""
    config: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Of the text model, as transformers has it."""
    unused_size: int = 0
    """The part of `size` that serving text does not need."""
    encoder: ServedEncoder | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self.read_vocabulary()

    def vocabulary_of(self, adapter: ServedAdapter | None) -> Vocabulary:
        adds = adapter and adapter.adds_tokens and adapter.ends
        return with_tokens(self.vocabulary, adds) if adds else self.vocabulary

    def vocab_size(self, adapter: ServedAdapter | None) -> int:
        return adapter.ends.vocab_size if adapter and adapter.ends else self.facts.vocab_size

    @property
    def total_size(self) -> int:
        return self.size + sum(each.size for each in (self.encoder, *self.adapters) if each)

    def tiling(self, adapter: ServedAdapter | None) -> Tiling:
        """It refuses where images cannot be read, or not by the whole of this adapter."""
        if not self.encoder:
            raise RequestError(
                f"{self.name} reads no images. Leave them out, or serve a model that has an image "
                "encoder, with `images: true`, on an engine that reads its family's images.",
                param="messages",
            )
        if adapter and (cause := adapter.images.refusal if adapter.images else _UNPREPARED):
            message = f"{adapter.name} takes no images, because {cause}"
            raise RequestError(message, param="messages")
        own = adapter.images.tiling if adapter and adapter.images else None
        return own or self.encoder.tiling.within(self.options.image_size)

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

    def prompt_text(self, adapter: ServedAdapter | None, chat: Chat, for_answer: bool) -> str:
        """Of a chat that was `templated`, with the control tokens in its texts escaped."""
        is_own = adapter and adapter.chat_template
        template = self.tool_template if chat.tools and not is_own else self.chat_template(adapter)
        vocabulary = self.vocabulary_of(adapter)
        plain = vocabulary.plain_chat(chat, template)
        plain = with_results_shown(plain, self.tiling(adapter)) if chat.images else plain
        return rendered(template or "", plain, vocabulary.variables, for_answer=for_answer)

    def around_answer(self, adapter: ServedAdapter | None, chat: Chat) -> tuple[str, str]:
        """What the model writes before and after an answer's text, as `okazu train` teaches it."""
        asked = replace(chat, messages=(Message("user", "Hi"),))
        answered = replace(asked, messages=(*asked.messages, Message("assistant", _MARK)))
        prompt = self.prompt_text(adapter, asked, True)
        before, _, closing = self.prompt_text(adapter, answered, False).partition(_MARK)
        gap = " " * (before.endswith(" ") and not prompt[-1:].isspace())
        opening = before.removeprefix(prompt) if before.startswith(prompt) else gap
        thought = self.family(adapter).thought
        if thought and prompt.rstrip().endswith(thought.opens) and thought.closes not in opening:
            opening = f"\n{thought.closes}\n\n{opening}"
        return opening, closing

    def templated(self, adapter: ServedAdapter | None, chat: Chat) -> Chat:
        """The chat as its template takes it, set to use that branch of `engine_template`."""
        chat = in_family_terms(chat, self.chat_template(adapter))
        if not self.own_templates:
            return chat
        own = adapter.chat_template if adapter else None
        branch = self.own_templates.index(own) + 1 if own else 0
        return replace(chat, template_variables={**(chat.template_variables or {}), SWITCH: branch})


@dataclass(frozen=True)
class SharedCache:
    """It is not divided among the slots, so it holds more sequences if they are short."""

    size: int
    sequences: int
    """The most that may run at once, however short."""
    sequence_bytes: Callable[[int], int] = field(compare=False)
    """What a sequence of so many tokens takes of it."""


@dataclass(frozen=True)
class Capacity:
    slots: int
    """Sequences that run at once. With a shared cache, those of the usual length."""
    adapters: int
    """Different adapters that one batch can hold."""
    base_is_free: bool = False
    """Whether requests for the base share a batch with any adapter's."""
    loads: float = 0
    """How many more adapters it can load before it must be restarted."""
    queues: bool = False
    """Whether a request beyond its slots waits inside it."""
    cache: SharedCache | None = None
    holds: Callable[[ServedAdapter], bool] = field(default=lambda adapter: True, compare=False)
    """Whether it was started with room for such an adapter."""
    scores_by_step: bool = False
    """Whether a given text must be scored one token at a time."""

    @property
    def sequences(self) -> int:
        """The most that ever run at once."""
        return self.cache.sequences if self.cache else self.slots

    def slots_for(self, tokens: int) -> float:
        """How many a sequence takes. The longest leaves one, which may be kept for another key."""
        if not self.cache:
            return 1
        share = max(self.cache.sequence_bytes(tokens) / self.cache.size, 1 / self.sequences)
        return min(share * self.slots, max(1, self.slots - 1))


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
    least_context: int = 0
    """If set, the engine picks the longest context that fits, which `Session.context` reports."""
    rank: int = 0
    """The highest that it takes without a restart, if it has such a limit."""
    most_growth: float = math.inf
    """The bytes that it may take beyond what it started with, before it counts as hung."""


def with_results_shown(chat: Chat, tiling: Tiling) -> Chat:
    """Few templates have a place for an image in a tool's result, so it goes into the text."""
    messages = (
        replace(each, content=each.content.replace(IMAGE_MARK, written(tiling)), images=())
        if each.role == "tool" and each.images
        else each
        for each in chat.messages
    )
    return replace(chat, messages=tuple(messages))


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
