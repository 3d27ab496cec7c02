"""Requests to a running vLLM."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from okazu.engines.contract import ServedAdapter, pooling_context
from okazu.engines.labels import NextTokens, Tokens
from okazu.engines.pooling import token_rows
from okazu.engines.schemas.rewriting import held_soon
from okazu.engines.session import Passage, Scores, Session
from okazu.engines.vllm.command import BASE, served_name, tool_parser
from okazu.engines.vllm.images import image_fields, with_text
from okazu.engines.vllm.memory import with_real_cache
from okazu.engines.vllm.steps import Reports, Step, forced
from okazu.engines.wire import as_completion, request_body, token_logprob
from okazu.generation import (
    Beams,
    Chat,
    Delta,
    Event,
    Finish,
    GenerationRequest,
    JsonObject,
    Pooling,
    Prompt,
    RequestError,
    TokenLogprob,
)
from okazu.images import Pictures

_CACHE_METRIC = "vllm:cache_config_info"


class VllmSession(Session):
    _has_grammars = False

    @cached_property
    def _reports(self) -> Reports:
        return Reports()

    @cached_property
    def _alone(self) -> asyncio.Lock:
        """Only `verify` and `compare` score beside an image, and a batch of one is safe."""
        return asyncio.Lock()

    async def generate(
        self, adapter: ServedAdapter | None, request: GenerationRequest
    ) -> AsyncGenerator[Event]:
        request = await held_soon(request, native=True)
        if request.schema is not None:
            await self._choose_xgrammar()
        chat, pictures = request.input, request.prompt.pictures if request.prompt else None
        if isinstance(chat, Chat) and chat.continued and not chat.tools and not pictures:
            request = as_completion(request)  # Its parsers would take the answer for reasoning.
        body = request_body(request)
        body |= _named(adapter, request.tenant)
        if isinstance(request.input, Chat):
            assert request.prompt
            body |= self._chat_options(adapter, request.input)
            body["kv_transfer_params"] = {"prompt_token_ids": request.prompt.tokens}
            if pictures:
                body |= await image_fields(self.model, pictures, _named(adapter, request.tenant))
                body = with_text(body, pictures.text)
        elif request.prompt:
            body.setdefault("max_tokens", request.prompt.room)
        if request.beams:
            yield await self._beam_search(body, request.beams)
            return
        if not isinstance(request.input, Chat):
            body["logprobs"] = request.logprobs
        elif request.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": request.logprobs}
        body["return_token_ids"] = request.token_ids
        body["stream_options"]["continuous_usage_stats"] = request.running_usage
        wanted = request.logprobs or 0

        def logprobs(report: JsonObject) -> tuple[TokenLogprob, ...]:
            entries = report["content"] if "content" in report else _as_chat_entries(report)
            return tuple(token_logprob(entry, wanted) for entry in entries or ())

        unclosed: list[str] | None = []
        apart = nullcontext() if request.logprobs is None else self._reports.of_likeliest()
        async with apart, aclosing(self.wire.events(body, logprobs)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    unclosed = None if event.text or event.tool_calls else unclosed
                    if unclosed is not None and event.reasoning:
                        unclosed.append(event.reasoning)
                elif unclosed and event.reason == "stop":
                    # Its parsers take all before </think> for reasoning, even with no <think>.
                    yield Delta("".join(unclosed))
                yield event

    async def _choose_xgrammar(self) -> None:
        """vLLM keeps the grammar back end of its first request, and only this one reads tools."""
        if not self._has_grammars and not self.model.family().id_length:  # Mistral has its own.
            body = {"model": BASE, "prompt": "1", "max_tokens": 1}
            await self.wire.call("/v1/completions", body | {"structured_outputs": {"regex": "1"}})
            self._has_grammars = True

    def _chat_options(self, adapter: ServedAdapter | None, chat: Chat) -> dict[str, Any]:
        if chat.tools and chat.tool_choice != "none" and not tool_parser(self.model):
            raise RequestError(
                f"okazu does not know how {self.model.name} writes a tool call. Leave out tools, "
                "or name vLLM's --tool-call-parser in its engine_args.",
                param="tools",
            )
        variables = dict(chat.template_variables or {})
        options = {"thinking_token_budget": chat.reasoning_tokens}
        if self.model.family().thought and not self.model.family(adapter).thought:
            # This adapter's template teaches no reasoning, so the parser must not wait for any.
            return {"chat_template_kwargs": variables | {"enable_thinking": False}}
        return {name: value for name, value in options.items() if value is not None}

    async def _beam_search(self, body: dict[str, Any], beams: Beams) -> Finish:
        del body["stream"], body["stream_options"]
        body |= {"use_beam_search": True, "n": beams.width, "length_penalty": beams.length_penalty}
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        async with self._reports.of_likeliest():
            reply = await self.wire.call(route, body)
        choices, usage = reply["choices"], reply["usage"]
        texts = tuple(c["text"] if "text" in c else c["message"]["content"] for c in choices)
        counts = usage["prompt_tokens"], usage["completion_tokens"]
        return Finish(choices[0]["finish_reason"], *counts, beams=texts)

    async def score(self, adapter: ServedAdapter | None, passage: Passage) -> Scores:
        if self.capacity.scores_by_step and not passage.pictures:
            return await self._score_by_step(adapter, passage)
        body = _named(adapter, passage.tenant) | {"prompt_logprobs": passage.top}
        if shown := passage.pictures:
            body |= await image_fields(self.model, shown, _named(adapter, passage.tenant))
            async with self._alone:
                reply = await self._after_pictures(adapter, body, shown, passage.tokens)
        else:
            body |= {"prompt": passage.tokens, "max_tokens": 1}
            reply = (await self.wire.worked("/v1/completions", body))["choices"][0]
        steps = reply["prompt_logprobs"][passage.start - len(passage.tokens) :]
        return [{int(token): each["logprob"] for token, each in step.items()} for step in steps]

    async def _score_by_step(self, adapter: ServedAdapter | None, passage: Passage) -> Scores:
        after, tokens = self._steps(adapter, passage.tenant, None), passage.tokens
        async with self._reports.of_likeliest():
            return [
                await forced(after(tokens[:at]), tokens[at], passage.top)
                for at in range(passage.start, len(tokens))
            ]

    @contextmanager
    def after(
        self, adapter: ServedAdapter | None, tenant: str, prompt: Prompt
    ) -> Iterator[NextTokens]:
        after = self._steps(adapter, tenant, prompt.pictures)
        yield lambda begun, ids: self._reports.of_chosen(after(prompt.tokens + begun), ids)

    def _steps(
        self, adapter: ServedAdapter | None, tenant: str, shown: Pictures | None
    ) -> Callable[[Tokens], Step]:
        """Its prefix cache keeps the prompt from one step to the next."""
        named, images = _named(adapter, tenant), dict[str, Any]()
        given = named | {"max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True}

        async def step(tokens: Tokens, more: dict[str, Any], top: int) -> dict[int, float]:
            if shown:
                images.update(images or await image_fields(self.model, shown, named))
                body = given | more | images | {"logprobs": True, "top_logprobs": top}
                reply = await self._after_pictures(adapter, body, shown, tokens)
                entry = reply["choices"][0]["logprobs"]["content"][0]
            else:
                body = given | more | {"prompt": tokens, "logprobs": top}
                reply = await self.wire.worked("/v1/completions", body)
                entry = _as_chat_entries(reply["choices"][0]["logprobs"])[0]
            listed = (entry, *entry["top_logprobs"])
            return {int(e["token"].removeprefix("token_id:")): e["logprob"] for e in listed}

        return lambda tokens: partial(step, tokens)

    async def _after_pictures(
        self, adapter: ServedAdapter | None, body: dict[str, Any], shown: Pictures, tokens: Tokens
    ) -> Any:
        """One step. The tokens that follow the prompt go as text too, and must come out alike."""
        more = list(tokens[shown.length :])
        text = shown.text + (await self.decode(adapter, more) if more else "")
        body = with_text(body, text) | {"max_tokens": 1, "return_token_ids": True}
        reply = await self.wire.worked("/v1/chat/completions", body)
        if more and reply["prompt_token_ids"][-len(more) :] != more:
            raise RequestError(
                "Beside an image, vLLM scores only text, and reads this answer as other tokens. "
                "Take the blanks off its start, or use the engine llamacpp."
            )
        return reply

    async def pool(self, pooling: Pooling) -> Finish:
        assert self.model.facts.pooler
        body: dict[str, Any] = {"model": BASE} | {
            "truncate_prompt_tokens": -1 if pooling.truncate else None
        }
        own, room = self.model.vocabulary.tokenizer, pooling_context(self.model)
        rows = await asyncio.to_thread(token_rows, own, pooling, room) if own else None
        if pooling.query is None:
            body |= {
                "input": rows or pooling.texts,
                "use_activation": self.model.facts.pooler.activated,
            }
        else:
            body |= {"query": pooling.query, "documents": pooling.texts, "use_activation": False}
        return await self.wire.pooled(body)

    async def context(self) -> int:
        reply = await self.wire.call("/tokenize", {"model": BASE, "prompt": "a"})
        return int(reply["max_model_len"])

    async def tokenize(self, text: str, *, opened: bool = False) -> tuple[int, ...]:
        body = {"model": BASE, "prompt": text, "add_special_tokens": opened}
        return tuple((await self.wire.call("/tokenize", body))["tokens"])

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str(
            (await self.wire.call("/detokenize", {"model": BASE, "tokens": tokens}))["prompt"]
        )

    async def learn_capacity(self) -> None:
        if self.capacity.cache and (held := cached_sequences(await self.wire.text("/metrics"))):
            self.capacity = with_real_cache(self.capacity, await self.context(), held)

    async def load(self, adapter: ServedAdapter) -> None:
        self.capacity = replace(self.capacity, loads=self.capacity.loads - 1)
        body = {"lora_name": served_name(adapter), "lora_path": str(adapter.path)}
        await self.wire.call("/v1/load_lora_adapter", body)

    async def unload(self, adapter: ServedAdapter) -> None:
        await self.wire.call("/v1/unload_lora_adapter", {"lora_name": served_name(adapter)})


def _named(adapter: ServedAdapter | None, tenant: str) -> dict[str, Any]:
    return {"model": served_name(adapter)} | ({"cache_salt": tenant} if tenant else {})


def cached_sequences(metrics: str) -> float:
    """How many of the whole context vLLM's caches hold, or 0 where it does not say."""
    families = text_string_to_metric_families(metrics)
    caches = (each for family in families for each in family.samples if each.name == _CACHE_METRIC)
    counts = (cache.labels.get("kv_cache_max_concurrency", "None") for cache in caches)
    return sum(float(count) for count in counts if count != "None")


def _as_chat_entries(report: JsonObject) -> list[JsonObject]:
    def entry(token: str, logprob: float) -> dict[str, object]:
        return {"token": token, "logprob": logprob, "bytes": token.encode()}

    columns = zip(report["tokens"], report["token_logprobs"], report["top_logprobs"], strict=True)
    return [
        entry(token, logprob)
        | {"top_logprobs": [entry(*pair) for pair in sorted(top.items(), key=lambda p: -p[1])]}
        for token, logprob, top in columns
    ]
