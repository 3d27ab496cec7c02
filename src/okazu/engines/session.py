"""What a running engine must provide, and what is the same on all of them."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from okazu.engines.contract import Capacity, ServedAdapter, ServedModel
from okazu.engines.labels import NextTokens, Spelling, Tokens, likeliest, probabilities
from okazu.engines.stops import stopped
from okazu.engines.tiles import expanded
from okazu.engines.vocabulary import ESCAPES
from okazu.engines.wire import Wire
from okazu.generation import (
    Chat,
    Delta,
    Event,
    Finish,
    GenerationRequest,
    Labels,
    Pooling,
    Prompt,
    RequestError,
    TokenLogprob,
    check_fits,
)
from okazu.images import Pictures

SCORED_TOKENS = 64
_QUICK_CHARACTERS, _KEPT_SPELLINGS = 4096, 256
Result = TypeVar("Result")


@dataclass(frozen=True)
class Passage:
    """Tokens to score from `start` on. An encoder-decoder model encodes those before it."""

    tokens: tuple[int, ...]
    start: int
    top: int = SCORED_TOKENS
    tenant: str = ""
    pictures: Pictures | None = None
    """Those among the tokens before `start`."""


Scores = list[dict[int, float]]
"""At each step of a passage, the log-probabilities of its token and of the `top` likeliest."""


class Session(ABC):
    """The way to one running process. An adapter of None is the base alone."""

    def __init__(self, wire: Wire, model: ServedModel, capacity: Capacity) -> None:
        self.wire, self.model, self.capacity = wire, model, capacity
        self._spellings: dict[object, list[Spelling]] = {}

    async def answer(
        self, adapter: ServedAdapter | None, request: GenerationRequest, context: int
    ) -> AsyncGenerator[Event]:
        """What is the same on every engine: the prompt's tokens, the length and the stops."""
        given, sampling = request.input, request.sampling
        if isinstance(given, Pooling):
            yield await self.pool(given)
            return
        given = self.model.templated(adapter, given) if isinstance(given, Chat) else given
        prompt = await self.prompt(adapter, given)
        tokens, text = prompt.tokens, prompt.text
        check_fits(len(tokens), context)
        if request.labels:
            for event in await self._labelled(adapter, replace(request, input=given), prompt):
                yield event
            return
        if request.echo:
            yield await self._echoed(adapter, request, tokens, text)
            if sampling.max_tokens == 0:
                yield Finish("length", len(tokens), 0, tokens)
                return
        room = context - (0 if self.model.facts.encoder_decoder else len(tokens))
        most, stops = sampling.max_tokens and min(sampling.max_tokens, room), sampling.stop
        request = replace(
            request,
            input=given,
            prompt=replace(prompt, room=room),
            sampling=replace(sampling, max_tokens=most, stop=None),
            running_usage=request.running_usage or bool(stops),
        )
        events = self.generate(adapter, request)
        async with aclosing(stopped(events, stops, tokens) if stops else events) as events:
            async for event in events:
                yield event

    async def _labelled(
        self, adapter: ServedAdapter | None, request: GenerationRequest, prompt: Prompt
    ) -> tuple[Delta, Finish]:
        labels, tokens = request.labels, prompt.tokens
        assert labels
        spellings = await self._spelt(adapter, labels, request.input, prompt.text)
        with self.after(adapter, request.tenant, prompt) as ask:
            found = await probabilities(spellings, labels, ask)
        delta, probability = likeliest(labels, found, request.logprobs)
        if request.token_ids:
            delta.token_ids = await self.encode(adapter, delta.text, opened=False)
        delta.usage = len(tokens), 1
        return delta, Finish(
            "stop", *delta.usage, tokens, probabilities=found, probability=probability
        )

    async def _spelt(
        self, adapter: ServedAdapter | None, labels: Labels, given: object, text: str
    ) -> list[Spelling]:
        """A head has an output for each label, where a model has its first tokens."""
        if adapter and adapter.is_head:
            return [((place,), place) for place in range(len(labels.names))]
        if isinstance(given, Chat):
            opening, closing = self.model.around_answer(adapter, given)
            openings = [opening]
        else:  # Some trainers put a space between a plain prompt and its answer.
            openings = [""] if text[-1:].isspace() else ["", " "]
            closing = self.model.vocabulary_of(adapter).variables.get("eos_token", "\n")
        if (key := (adapter, labels.names, closing, *openings)) not in self._spellings:
            spelt = {
                (await self.encode(adapter, opening + name + closing, opened=False), place): None
                for place, name in enumerate(labels.names)
                for opening in openings
            }
            if len(self._spellings) >= _KEPT_SPELLINGS:
                self._spellings.clear()
            self._spellings[key] = list(spelt)
        return self._spellings[key]

    async def _echoed(
        self, adapter: ServedAdapter | None, request: GenerationRequest, tokens: Tokens, text: str
    ) -> Delta:
        text = text or await self.decode(adapter, tokens)
        if (top := request.logprobs) is None:
            return Delta("", echoed=text)
        passage = Passage(tokens, 1, top, request.tenant)
        steps = await self.score(adapter, passage) if len(tokens) > 1 else []
        pieces = await self._pieces(adapter, {tokens[0]}.union(*steps))

        def entry(token: int, logprob: float, *others: TokenLogprob) -> TokenLogprob:
            return TokenLogprob(pieces[token], logprob, (), others)

        entries = [entry(tokens[0], math.nan)]
        for token, step in zip(tokens[1:], steps, strict=True):
            known = {id: p if p > -9999 else -9999.0 for id, p in step.items()}
            best = sorted(known, key=known.__getitem__, reverse=True)[:top]
            entries.append(entry(token, known[token], *(entry(id, known[id]) for id in best)))
        return Delta("", tuple(entries), echoed=text)

    async def _pieces(self, adapter: ServedAdapter | None, ids: Collection[int]) -> dict[int, str]:
        """Each is read after a letter, since a text's first token may lose its space."""
        if not (own := self.model.vocabulary_of(adapter).tokenizer):
            return {id: await self.detokenize([id]) for id in ids}
        letter = own.encode("a", add_special_tokens=False).ids
        decode = partial(own.decode_batch, [[*letter, id] for id in ids], skip_special_tokens=False)
        texts = await _soon(decode, 10 * len(ids))
        return {id: text.partition("a")[2] for id, text in zip(ids, texts, strict=True)}

    async def prompt(
        self,
        adapter: ServedAdapter | None,
        given: str | tuple[int, ...] | Chat,
        *,
        for_answer: bool = True,
    ) -> Prompt:
        """What the model reads, with no room yet. A chat must have been `templated`."""
        if isinstance(given, tuple):
            return Prompt(given, "", 0)
        if adapter and adapter.adds_tokens:  # Its tokenizer takes a second to make.
            await asyncio.to_thread(self.model.vocabulary_of, adapter)
        if isinstance(given, str):
            return Prompt(await self.encode(adapter, given, opened=True), ESCAPES.sub("", given), 0)
        size = len(str(given.tools)) + sum(100 + len(m.content) for m in given.messages)
        text = await _soon(partial(self.model.prompt_text, adapter, given, for_answer), size)
        tiling = self.model.tiling(adapter) if given.images else None
        whole = expanded(text, tiling, given.images) if tiling else text
        tokens = await self.encode(adapter, whole, opened=False, is_chat=True)
        pictures = Pictures(given.images, tiling, text, len(tokens)) if tiling else None
        return Prompt(tokens, ESCAPES.sub("", text), 0, pictures)

    async def encode(
        self, adapter: ServedAdapter | None, text: str, *, opened: bool, is_chat: bool = False
    ) -> tuple[int, ...]:
        """By the model's own tokenizer. `opened` adds the special tokens that start a prompt."""
        if own := self.model.vocabulary_of(adapter).tokenizer:
            encode = partial(own.encode_batch_fast, [text], add_special_tokens=opened)
            return tuple((await _soon(encode, len(text)))[0].ids)
        return await self.tokenize_escaped(text, opened=opened, is_chat=is_chat)

    async def decode(self, adapter: ServedAdapter | None, tokens: Sequence[int]) -> str:
        """No engine's tokenizer has the tokens that an adapter adds."""
        own = self.model.vocabulary_of(adapter).tokenizer
        if own and adapter and adapter.adds_tokens:
            return str(own.decode(list(tokens), skip_special_tokens=False))
        return await self.detokenize(tokens)

    async def tokenize_escaped(self, text: str, *, opened: bool, is_chat: bool) -> tuple[int, ...]:
        """By the engine, piece by piece, so that it finds no token across an escape."""
        pieces = enumerate(ESCAPES.split(text))
        found = [await self.tokenize(piece, opened=opened and not index) for index, piece in pieces]
        return tuple(token for tokens in found for token in tokens)

    @abstractmethod
    def generate(
        self, adapter: ServedAdapter | None, request: GenerationRequest
    ) -> AsyncGenerator[Event]:
        """The caller keeps within the capacity. Only a text may come without its `prompt`."""

    @abstractmethod
    async def score(self, adapter: ServedAdapter | None, passage: Passage) -> Scores:
        """What the engine makes of a passage that it is made to follow."""

    @contextmanager
    def after(
        self, adapter: ServedAdapter | None, tenant: str, prompt: Prompt
    ) -> Iterator[NextTokens]:
        """For several questions about one prompt, which the engine is to read only once."""
        raise RequestError("This model's engine cannot give the probabilities of labels.")
        yield

    @abstractmethod
    async def tokenize(self, text: str, *, opened: bool = False) -> tuple[int, ...]:
        """By the engine's tokenizer, with `opened` as in `encode`."""

    async def pool(self, pooling: Pooling) -> Finish:
        """For a model with a pooler. It applies no sigmoid."""
        raise NotImplementedError

    async def detokenize(self, tokens: Sequence[int]) -> str:
        """With special tokens as their text."""
        raise RequestError("This model's engine cannot detokenize.")

    async def learn_capacity(self) -> None:  # noqa: B027
        """Called once it is healthy, for an engine that reports what it can do."""

    async def always_acts(self, adapter: ServedAdapter) -> bool:
        """An activated LoRA, or one on the embeddings or the encoder, acts only on some tokens."""
        return adapter.is_plain and not adapter.adapts_encoder

    async def context(self) -> int | None:
        """The context that the engine picked, if it picks one."""
        return None

    def can_load(self, adapter: ServedAdapter) -> bool:
        """False where only a restart can."""
        has_room = self.capacity.loads > 0 and self.capacity.holds(adapter)
        return has_room and self.model.has_template_of(adapter)

    async def load(self, adapter: ServedAdapter) -> None:
        raise NotImplementedError

    async def unload(self, adapter: ServedAdapter) -> None:
        raise NotImplementedError


async def _soon(work: Callable[[], Result], characters: int) -> Result:
    """A long text would hold up every other answer."""
    return work() if characters < _QUICK_CHARACTERS else await asyncio.to_thread(work)
