"""Requests to a running llama-server."""

import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import to_json

from okazu.engines.contract import Capacity, ServedAdapter, ServedModel
from okazu.engines.labels import NextTokens, Tokens
from okazu.engines.llamacpp.images import image_fields
from okazu.engines.llamacpp.pooling import pool
from okazu.engines.llamacpp.scoring import Read, forced, scored
from okazu.engines.reasoning import counted, parted, special_tokens
from okazu.engines.schemas.rewriting import held_soon
from okazu.engines.session import Passage, Scores, Session
from okazu.engines.slots import Slots
from okazu.engines.stops import stopped
from okazu.engines.vocabulary import ESCAPES
from okazu.engines.wire import Wire, as_completion, chat_fields, content_logprobs, request_body
from okazu.generation import (
    Chat,
    Delta,
    Event,
    Finish,
    GenerationRequest,
    Pooling,
    Prompt,
    RequestError,
)
from okazu.images import Pictures
from okazu.store.manifest import ModelFacts

# It ends an answer at any of these that a model has, whatever the model's own end token is.
_END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "</s>")


class LlamaSession(Session):
    def __init__(self, wire: Wire, model: ServedModel, capacity: Capacity) -> None:
        super().__init__(wire, model, capacity)
        self._slots = Slots(capacity.slots)
        self._ids = {adapter: index for index, adapter in enumerate(model.adapters)}
        self._unmixed: set[ServedAdapter] = set()
        """The loaded adapters that share a batch with no other."""
        self._is_patched = self._scores = False

    async def learn_capacity(self) -> None:
        """Only a server with our patch reports these."""
        props, facts = await self.wire.call("/props"), self.model.facts
        self._is_patched = bool(props.get("as_trained"))
        self._scores = bool(props.get("endpoint_score"))
        if self.model.encoder and not props.get("takes_tiles"):
            raise _unpatched("cannot serve a model with `images: true`")
        if props.get("endpoint_lora_load"):
            self.capacity = replace(self.capacity, loads=math.inf)
        elif facts.task == "rerank" and facts.architecture.lower().startswith("bert"):
            raise _unpatched("gives a pair's tokens other types than the model was trained on")
        reports = zip(self.model.adapters, await self.wire.call("/lora-adapters"), strict=False)
        self._unmixed = {adapter for adapter, report in reports if not report.get("per_sequence")}
        self._count_places()

    async def load(self, adapter: ServedAdapter) -> None:
        report = await self.wire.call("/lora-adapters/load", {"path": adapter.path})
        self._ids[adapter] = report["id"]
        if not report["per_sequence"]:
            self._unmixed.add(adapter)
        self._count_places()

    async def unload(self, adapter: ServedAdapter) -> None:
        await self.wire.call("/lora-adapters/unload", {"id": self._ids.pop(adapter)})
        self._unmixed.discard(adapter)
        self._count_places()

    async def always_acts(self, adapter: ServedAdapter) -> bool:
        reports = {each["id"]: each for each in await self.wire.call("/lora-adapters")}
        is_activated = "alora_invocation_tokens" in reports[self._ids[adapter]]
        return not (adapter.ends or adapter.adapts_encoder or is_activated)

    def _count_places(self) -> None:
        mixes = not self._unmixed
        places = self.capacity.slots if mixes else 1
        self.capacity = replace(self.capacity, adapters=places, base_is_free=mixes)

    async def generate(
        self, adapter: ServedAdapter | None, request: GenerationRequest
    ) -> AsyncGenerator[Event]:
        request = await held_soon(request, native=False)
        if not self._is_patched and (
            request.sampling.presence_penalty or request.sampling.frequency_penalty
        ):
            raise _unpatched("counts the prompt in presence_penalty and frequency_penalty")
        ends, chat = await self._end_tokens(adapter, request), request.input
        thought = self.model.family(adapter).thought if isinstance(chat, Chat) else None
        if isinstance(chat, Chat) and await self._goes_as_text(chat, request, ends):
            request, thought = (
                await self._as_text(adapter, chat, request),
                None if chat.continued else thought,
            )
        body = _body(replace(request, running_usage=request.running_usage or bool(thought or ends)))
        body |= self._lora(adapter)
        if request.drafts is not None:
            body["drafts"] = {"pass_cost": _pass_cost(self.model.facts), "phrases": request.drafts}
        tokens, text = (request.prompt.tokens, request.prompt.text) if request.prompt else ((), "")
        if "messages" in body:
            body["prompt_tokens"] = tokens
        elif ends or thought:
            body["preserved_tokens"] = [*ends, *(special_tokens(thought) if thought else ())]
        if request.input == text and not self.model.vocabulary.tokenizer:
            body["prompt"] = text  # Its own tokenizer is the model's.
        events = self.wire.events(body, partial(content_logprobs, request.logprobs or 0))
        if ends:
            events = stopped(events, ends, tokens)
        if thought and "prompt" in body and request.schema is None:
            events = parted(events, thought, text)
        events, seen = counted(events) if thought else events, 0
        pictures = request.prompt.pictures if request.prompt else None
        with (
            self._slot(adapter, request.tenant, tokens or body["prompt"], pictures) as slot,
            image_fields(self, adapter, tokens, pictures) as images,
        ):
            body |= await images() | self._in_slot(slot, request.tenant)
            async with aclosing(events):
                async for event in events:
                    self._slots.tenants[slot] = request.tenant
                    if isinstance(event, Finish):
                        event = replace(
                            event, prompt_token_ids=tokens * request.token_ids, stop=None
                        )
                    elif request.token_ids:
                        event, seen = await self._with_ids(event, seen)
                    yield event

    async def pool(self, pooling: Pooling) -> Finish:
        return await pool(self, pooling, is_patched=self._is_patched)

    async def _end_tokens(
        self, adapter: ServedAdapter | None, request: GenerationRequest
    ) -> list[str]:
        """It also stops by itself at an end token that the adapter has added."""
        ids = set(request.sampling.stop_token_ids or ())
        if adapter and adapter.end_token in ids and not await self.detokenize([adapter.end_token]):
            ids.remove(adapter.end_token)
        texts = [await self.decode(adapter, [token]) for token in sorted(ids)]
        return [text for text in texts if text and text not in _END_TOKENS]

    async def _goes_as_text(self, chat: Chat, request: GenerationRequest, ends: list[str]) -> bool:
        """The chat route reads calls and limits the reasoning. But it drops the logprobs of a
        token whose text it holds back, and has no text for a special token to stop at.
        """
        needs_route = chat.tools or (chat.reasoning_tokens is not None and not chat.continued)
        if request.logprobs is not None or ends:
            if needs_route:
                raise RequestError(
                    "With logprobs, stop_token_ids or an adapter's own end token, the engine "
                    "llamacpp takes no tools, and cannot shorten the reasoning. Leave out one of "
                    "the two.",
                    param="tools" if chat.tools else "reasoning_effort",
                )
            return True
        if chat.continued and not needs_route:
            return True
        if self._is_patched:
            return False
        own = (await self.wire.call("/apply-template", chat_fields(chat)))["prompt"]
        if request.prompt and await self.tokenize(own, opened=True) == request.prompt.tokens:
            return False
        if needs_route:
            raise _unpatched("would read this chat otherwise than the model was trained to")
        return True

    async def _as_text(
        self, adapter: ServedAdapter | None, chat: Chat, request: GenerationRequest
    ) -> GenerationRequest:
        assert request.prompt
        if request.schema is not None:  # On this route, a grammar holds from the first token.
            variables = {**(chat.template_variables or {}), "enable_thinking": False}
            prompt = await self.prompt(adapter, replace(chat, template_variables=variables))
            request = replace(request, prompt=replace(prompt, room=request.prompt.room))
        return as_completion(request)

    async def _with_ids(self, event: Delta, seen: int) -> tuple[Delta, int]:
        count = event.usage[1] if event.usage else seen
        if count - seen > 1:
            # Without our patch, it is silent on tokens that end within a character.
            skipped = (await self.tokenize(event.text))[seen - count : -1]
            event = replace(event, token_ids=skipped + event.token_ids)
        return event, count

    async def tokenize(self, text: str, *, opened: bool = False) -> tuple[int, ...]:
        body = {"content": text, "add_special": opened}
        return tuple((await self.wire.call("/tokenize", body))["tokens"])

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self.wire.call("/detokenize", {"tokens": tokens}))["content"])

    async def tokenize_escaped(self, text: str, *, opened: bool, is_chat: bool) -> tuple[int, ...]:
        """A GGUF file says whether a prompt has an opening token. Its template may write one."""
        vocabulary, body = self.model.vocabulary, dict[str, object](add_special=opened or is_chat)
        parts = vocabulary.parts(text) if ESCAPES.search(text) else None
        # Of a list, it opens only a first part that is text.
        body |= {"content": ["", *parts], "parse_special": False} if parts else {"content": text}
        tokens = tuple((await self.wire.call("/tokenize", body))["tokens"])
        first = vocabulary.variables.get("bos_token")
        is_doubled = is_chat and first and text.startswith(first) and tokens[:1] == tokens[1:2]
        return tokens[1:] if is_doubled else tokens

    async def score(self, adapter: ServedAdapter | None, passage: Passage) -> Scores:
        tokens, start = passage.tokens, passage.start
        with self._reader(adapter, passage.tenant, tokens, passage.pictures) as read:
            return await read(tokens[:-1], start, tokens[-1:], passage.top)

    @contextmanager
    def after(
        self, adapter: ServedAdapter | None, tenant: str, prompt: Prompt
    ) -> Iterator[NextTokens]:
        with self._reader(adapter, tenant, tokens := prompt.tokens, prompt.pictures) as read:

            async def ask(begun: Tokens, ids: Sequence[int]) -> list[float]:
                [step] = await read(tokens + begun, len(tokens + begun), ids, 0)
                return [step[id] for id in ids]

            yield ask

    @contextmanager
    def _reader(
        self, adapter: ServedAdapter | None, tenant: str, prompt: Tokens, pictures: Pictures | None
    ) -> Iterator[Read]:
        """It keeps to one slot, and so to one cached prompt."""
        with (
            self._slot(adapter, tenant, prompt, pictures) as slot,
            image_fields(self, adapter, prompt, pictures) as images,
        ):

            async def call(path: str, body: dict[str, Any]) -> Any:
                body |= await images() | self._lora(adapter) | self._in_slot(slot, tenant)
                reply = await self.wire.worked(path, body)
                self._slots.tenants[slot] = tenant
                return reply

            size = self.model.vocab_size(adapter)
            yield partial(scored, call) if self._scores else partial(forced, call, size)

    def _slot(
        self, adapter: ServedAdapter | None, tenant: str, prompt: object, pictures: Pictures | None
    ) -> AbstractContextManager[int]:
        """Two images have the same tokens, so the first one says which cached prompt is alike."""
        first = hash(pictures.images[0]) if pictures else None
        return self._slots.taken((adapter, tenant, first), to_json(prompt))

    def _in_slot(self, slot: int, tenant: str) -> dict[str, Any]:
        if self._slots.tenants.get(slot, "") == tenant:
            return {"id_slot": slot}
        self._slots.tenants[slot] = "\0"  # Until the engine has begun, it may hold either prompt.
        return {"id_slot": slot, "cache_prompt": False}

    def _lora(self, adapter: ServedAdapter | None) -> dict[str, Any]:
        # With no list, every adapter applies at once. With one, those left out have scale 0.
        scale = {"id": self._ids[adapter], "scale": 1} if adapter else {"id": 0, "scale": 0}
        return {"lora": [scale]}


def _pass_cost(facts: ModelFacts) -> int:
    """What reading the weights costs, in tokens of a batch. A draft pays only by sharing that.

    Each token has experts of its own, and llama.cpp unpacks the rarer types anew for each.
    """
    is_shared = facts.weight_type.startswith(("q4_0", "q4_k", "q6_k", "q8_0", "f", "bf"))
    return 3 if is_shared and not facts.experts else 0


def _unpatched(fault: str) -> RequestError:
    return RequestError(
        f"This llama-server lacks okazu's patches, and {fault}. Unset OKAZU_LLAMA_SERVER, to use "
        "okazu's build."
    )


def _body(request: GenerationRequest) -> dict[str, Any]:
    body = request_body(request)
    body.pop("stop_token_ids", None)
    if isinstance(request.input, Chat) and request.input.reasoning_tokens is not None:
        body["reasoning_budget_tokens"] = request.input.reasoning_tokens
    if "prompt" in body and "response_format" in body:
        body["json_schema"] = body.pop("response_format")["json_schema"]["schema"]
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    if "seed" in body:
        body["seed"] %= 2**32 - 1  # A seed has 32 bits, and the highest one means "random".
    if body.get("temperature") == 0:
        body["top_k"] = 1  # The same token, without a softmax over the whole vocabulary.
    elif "seed" in body:
        body["cache_prompt"] = False  # A cached prompt rounds differently, which changes the draw.
    if request.logprobs is not None:
        body["n_probs"] = max(request.logprobs, 1)
    if request.running_usage or request.token_ids:
        body["timings_per_token"] = True
    return body
