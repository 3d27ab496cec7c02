"""llama.cpp's llama-server."""

import csv
import io
import math
import os
import re
import tempfile
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from okazu.catalog.declarations import EngineOptions
from okazu.engines.contract import (
    NEUTRAL_SAMPLING,
    SCORED_TOKENS,
    Capacity,
    Launch,
    Passage,
    Scores,
    ServedAdapter,
    ServedModel,
    Session,
    declared_context,
    extra_args,
    neighbourly,
    template_file,
)
from okazu.engines.engine import ANYWHERE, Engine
from okazu.engines.installs.environments import is_own
from okazu.engines.installs.folders import is_complete
from okazu.engines.installs.llamacpp import IMAGE, VERSION, build_folder, llama_server
from okazu.engines.reasoning import counted, parted, special_tokens
from okazu.engines.sizing import cache_plan
from okazu.engines.slots import Slots
from okazu.engines.wire import Wire, chat_fields, content_logprobs, request_body
from okazu.generation import Chat, Event, Finish, GenerationRequest, RequestError
from okazu.host.child import output_of
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.host.toolchain import nvcc_gpus
from okazu.settings import Settings

_NOT_INSTRUCTIONS = ("LLAMAFILE", "OPENMP", "REPACK", "ACCELERATE", "KLEIDIAI")

# Huge pages make the cache quicker to fill at start, and to read afterwards.
_ENV = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# A sliding window or a recurrent state cannot be rolled back, so llama-server saves copies of it to
# reuse a prompt from. Left alone, it keeps 32 for each slot, which can outgrow the cache itself.
_CHECKPOINTS = 2
# Every running answer waits while a step reads prompts, and by default one step reads 2,048 tokens.
_PROMPT_TOKENS_PER_THREAD, _MOST_STEP = 32, 2048

# It ends an answer at any of these that a model has, whatever the model's own end token is.
_END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "</s>")

_RESERVED = {
    "Set context_length instead.": ("-c", "--ctx-size", "--kv-unified-per-slot"),
    "Set slots instead.": ("-np", "--parallel"),
    "Set gpu_layers instead.": ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    "Set chat_template instead.": ("--chat-template", "--chat-template-file"),
    "Declare the weights in models/ and adapters/.": ("-m", "--model", "--lora", "--lora-scaled"),
    "The engine's socket is private.": ("--host", "--port", "--api-key", "--api-prefix"),
    "That cache leaks one adapter's prompts to another.": ("-cram", "--cache-ram"),
}

_SAMPLING_FLAGS = {
    "temperature": "--temp",
    "top_p": "--top-p",
    "top_k": "--top-k",
    "min_p": "--min-p",
    "repetition_penalty": "--repeat-penalty",
}
# Its own order applies the temperature last, so that top_p keeps other tokens than elsewhere.
# Those that no request sets are off, unless engine_args turns them on.
_SAMPLERS = "penalties;dry;top_n_sigma;top_k;temperature;typ_p;top_p;min_p;xtc"


def install(settings: Settings, hardware: Hardware) -> Path:
    return llama_server(settings, hardware)


def installed(settings: Settings, hardware: Hardware) -> Path | None:
    is_there = settings.llama_server or is_complete(build_folder(settings, hardware))
    return install(settings, hardware) if is_there else None


def version(settings: Settings, hardware: Hardware) -> str:
    return str(settings.llama_server or f"llama.cpp of llama-cpp-python {VERSION}")


def vector_instructions(program: Path, hardware: Hardware) -> list[str]:
    # It reports them on the way to loading a model, so give it one that fails to load.
    with tempfile.TemporaryDirectory() as folder:
        log = output_of([program, "-lv", 4, "--model", os.devnull, "--host", f"{folder}/a.sock"])
    report = re.search(r"CPU : (.*)", log)
    features = re.findall(r"(\w+) = 1", report[1]) if report else []
    return [feature for feature in features if feature not in _NOT_INSTRUCTIONS]


def warnings(program: Path, options: EngineOptions) -> list[str]:
    if not options.gpu_layers or "MiB" in output_of([program, "--list-devices"]):
        return []
    return [
        "gpu_layers has no effect, because llama-server finds no GPU. Its CUDA build needs an "
        "nvcc that suits the GPU and the driver; or set OKAZU_LLAMA_SERVER to a build of your own."
    ]


def usable_gpus(settings: Settings, hardware: Hardware) -> tuple[Gpu, ...]:
    if settings.llama_server:  # The image's build is for a CPU.
        return hardware.gpus if is_own(settings.llama_server) else ()
    return nvcc_gpus(hardware)


def launch(model: ServedModel, hardware: Hardware, socket: Path) -> Launch:
    options = model.options
    # With float32 weights the point is exactness, which a float16 cache would lose. So would
    # flash attention, which rounds the cache to float16 whatever its type.
    exact = model.facts.weight_type == "f32"
    if "--swa-full" in options.engine_args and (layout := model.cache_layout):
        whole = {"full_layers": layout.full_layers + layout.sliding_layers, "sliding_layers": 0}
        model = replace(model, cache_layout=layout.model_copy(update=whole))
    declared, value_bytes = declared_context(model), 4 if exact else 2
    cache = cache_plan(model, hardware, declared, value_bytes, copies=1 + _CHECKPOINTS)
    files, threads = template_file(model, socket), options.threads or len(hardware.cores)
    step = min(cache.slots + _PROMPT_TOKENS_PER_THREAD * threads, _MOST_STEP)
    flags: dict[str, object] = {
        "--model": model.weights,
        "--host": socket,
        "--threads": threads,
        "--parallel": cache.slots,
        "--batch-size": None if hardware.gpus else step,
        "--kv-unified-per-slot": cache.context,
        "--ctx-size": cache.slots * cache.context,
        "--cache-ram": 0,
        "--ctx-checkpoints": _CHECKPOINTS if model.cache_layout else None,
        "--gpu-layers": options.gpu_layers,
        "--load-mode": "mmap+mlock" if options.mlock else None,
        "--cache-type-k": "f32" if exact else None,
        "--cache-type-v": "f32" if exact else None,
        "--flash-attn": "off" if exact else None,
        "--chat-template-file": next(iter(files), None),
        "--lora": _csv([adapter.path for adapter in model.adapters]) or None,
        "--samplers": _SAMPLERS,
        "--reasoning-format": "deepseek",
        "--log-verbosity": 2,
    }
    for name, value in (NEUTRAL_SAMPLING | model.facts.sampling).items():
        flags[_SAMPLING_FLAGS[name]] = f"{value:g}"
    args = [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
    args += ["--cont-batching", "--no-prefill-assistant", "--no-warmup", "--no-ui", "--offline"]
    args += ["--props", *extra_args(options, _RESERVED)]  # Our patch loads adapters under --props.
    return Launch(
        args, Capacity(cache.slots, adapters=1), cache.context, _ENV | neighbourly(hardware), files
    )


class _Session(Session):
    def __init__(self, wire: Wire, model: ServedModel, capacity: Capacity) -> None:
        super().__init__(wire, model, capacity)
        self._slots = Slots(capacity.slots)
        self._ids = {adapter: index for index, adapter in enumerate(model.adapters)}
        self._unmixed: set[ServedAdapter] = set()
        """The loaded adapters that share a batch with no other."""

    async def learn_capacity(self) -> None:
        """Only a server with our patch reports these."""
        if (await self.wire.call("/props")).get("endpoint_lora_load"):
            self.capacity = replace(self.capacity, loads=math.inf)
        reports = zip(self.model.adapters, await self.wire.call("/lora-adapters"), strict=False)
        self._unmixed = {adapter for adapter, report in reports if not report.get("per_sequence")}
        self._count_places()

    async def load(self, adapter: ServedAdapter) -> bool:
        if not self.capacity.loads or not self.model.has_template_of(adapter):
            return False
        report = await self.wire.call("/lora-adapters/load", {"path": adapter.path})
        self._ids[adapter] = report["id"]
        if not report["per_sequence"]:
            self._unmixed.add(adapter)
        self._count_places()
        return True

    async def unload(self, adapter: ServedAdapter) -> None:
        await self.wire.call("/lora-adapters/unload", {"id": self._ids.pop(adapter)})
        self._unmixed.discard(adapter)
        self._count_places()

    async def always_acts(self, adapter: ServedAdapter) -> bool:
        reports = {each["id"]: each for each in await self.wire.call("/lora-adapters")}
        return "alora_invocation_tokens" not in reports[self._ids[adapter]]

    def _count_places(self) -> None:
        mixes = not self._unmixed
        places = self.capacity.slots if mixes else 1
        self.capacity = replace(self.capacity, adapters=places, base_is_free=mixes)

    async def generate(
        self, adapter: ServedAdapter | None, request: GenerationRequest
    ) -> AsyncGenerator[Event]:
        ends, chat = await self._end_tokens(request), request.input
        thought = self.model.family(adapter).thought if isinstance(chat, Chat) else None
        # The chat route drops the logprobs of any token whose text it holds back, and has no text
        # for a special token to stop at.
        if isinstance(chat, Chat) and (request.logprobs is not None or ends):
            request = await self._as_text(chat, request)
        body = _body(replace(request, running_usage=request.running_usage or bool(thought)))
        body |= self._lora(adapter)
        if ends:
            body["stop"] = [*body.get("stop", ()), *ends]
        if "prompt" in body and (ends or thought):
            body["preserved_tokens"] = [*ends, *(special_tokens(thought) if thought else ())]
        events = self.wire.events(body, partial(content_logprobs, request.logprobs or 0))
        if thought and "prompt" in body and request.schema is None:
            events = parted(events, thought, body["prompt"])
        events = counted(events) if thought else events
        prompt, seen = to_json(body.get("messages") or body["prompt"]), 0
        with self._slots.taken(adapter, prompt) as body["id_slot"]:
            async with aclosing(events):
                async for event in events:
                    if request.token_ids:
                        event, seen = await self._with_ids(event, seen, body["prompt"])
                    yield event

    async def _end_tokens(self, request: GenerationRequest) -> list[str]:
        texts = [await self.detokenize([token]) for token in request.sampling.stop_token_ids or ()]
        return [text for text in texts if text not in _END_TOKENS]

    async def _as_text(self, chat: Chat, request: GenerationRequest) -> GenerationRequest:
        if chat.tools or chat.reasoning_tokens is not None:
            raise RequestError(
                "With logprobs, stop_token_ids or an adapter's own end token, the engine llamacpp "
                "takes no tools, and cannot shorten the reasoning. Leave out one of the two.",
                param="tools" if chat.tools else "reasoning_effort",
            )
        if request.schema is not None:  # On this route, a grammar holds from the first token.
            variables = {**(chat.template_variables or {}), "enable_thinking": False}
            chat = replace(chat, template_variables=variables)
        return replace(request, input=await self.render(chat))

    async def _with_ids(self, event: Event, seen: int, prompt: Any) -> tuple[Event, int]:
        if isinstance(event, Finish):
            body = {"content": prompt, "add_special": isinstance(prompt, str)}
            ids = tuple((await self.wire.call("/tokenize", body))["tokens"])
            return replace(event, prompt_token_ids=ids), seen
        count = event.usage[1] if event.usage else seen
        if count - seen > 1:
            # It is silent on tokens that end within a character, so their text must tell them.
            skipped = (await self.tokenize(event.text))[seen - count : -1]
            event = replace(event, token_ids=skipped + event.token_ids)
        return event, count

    async def tokenize(self, text: str, *, opened: bool = False) -> tuple[int, ...]:
        body = {"content": text, "add_special": opened}
        return tuple((await self.wire.call("/tokenize", body))["tokens"])

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self.wire.call("/detokenize", {"tokens": tokens}))["content"])

    async def chat_tokens(self, chat: Chat, *, for_answer: bool) -> tuple[int, ...]:
        """It renders a chat without the first special token, and adds that when it tokenizes."""
        return await self.tokenize(await self.render(chat, for_answer=for_answer), opened=True)

    async def render(self, chat: Chat, *, for_answer: bool = True) -> str:
        body = chat_fields(chat) | {"add_generation_prompt": for_answer}
        return str((await self.wire.call("/apply-template", body))["prompt"])

    async def score(self, adapter: ServedAdapter | None, passage: Passage) -> Scores:
        """It reports on generated tokens only, so each is forced in turn, on the cached prompt."""

        async def report(end: int, forced: int, count: int) -> dict[int, float] | None:
            body = {"prompt": passage.tokens[:end], "n_predict": 1, "n_probs": count, "id_slot": 0}
            body |= {"logit_bias": [[forced, 1e9]], "top_k": 1, "temperature": 0}
            reply = await self.wire.call("/completion", body | self._lora(adapter))
            for step in reply.get("completion_probabilities", ()):
                listed = [*step["top_logprobs"], step]
                # JSON has no NaN, so it writes null.
                return {e["id"]: math.nan if e["logprob"] is None else e["logprob"] for e in listed}
            return None

        scores: Scores = []
        whole = passage.tokens[0]
        for end in range(passage.start, len(passage.tokens)):
            token = passage.tokens[end]
            if step := await report(end, token, SCORED_TOKENS):
                whole = token
            else:
                # The token ends within a character. Ask for all, through another.
                every = await report(end, whole, self.model.facts.vocab_size) or {}
                step = {each: every[each] for each in [*every][:SCORED_TOKENS]}
                step[token] = every[token]
            scores.append(step)
        return scores

    def _lora(self, adapter: ServedAdapter | None) -> dict[str, Any]:
        # With no list, every adapter applies at once. With one, those left out have scale 0.
        scale = {"id": self._ids[adapter], "scale": 1} if adapter else {"id": 0, "scale": 0}
        return {"lora": [scale]}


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


def _csv(paths: list[Path]) -> str:
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(paths)
    return row.getvalue()


ENGINE = Engine(
    loads="gguf",
    runs={
        "unquantized weights": ANYWHERE,
        "GGUF": ANYWHERE,
        "adapters on an architecture that vLLM cannot adapt": ANYWHERE,
        "adapters on a mixture of experts": ANYWHERE,
        "a GGUF adapter": ANYWHERE,
    },
    install=install,
    installed=installed,
    version=version,
    launch=launch,
    connect=_Session,
    refused_features=("logprobs together with tools", "beam search"),
    unused_options=("tensor_parallel",),
    warnings=warnings,
    vector_instructions=vector_instructions,
    usable_gpus=usable_gpus,
    gpu_count=lambda options: 0 if options.gpu_layers == 0 else None,
    image=IMAGE,
    start_seconds=60,
)
