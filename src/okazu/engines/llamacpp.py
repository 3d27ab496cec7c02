"""llama.cpp's llama-server."""

import csv
import io
import os
import re
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from okazu.engines.child import output_of
from okazu.engines.contract import (
    Capacity,
    Generate,
    Launch,
    ServedModel,
    declared_context,
    extra_args,
    template_file,
)
from okazu.engines.hardware import Hardware
from okazu.engines.installs.folders import is_complete
from okazu.engines.installs.llamacpp import build_folder, llama_server
from okazu.engines.sizing import cache_plan
from okazu.engines.slots import Slots
from okazu.engines.wire import Wire, chat_fields, request_body, token_logprob
from okazu.generation import Chat, Event, GenerationRequest, JsonObject, TokenLogprob
from okazu.settings import Settings

_NOT_INSTRUCTIONS = ("LLAMAFILE", "OPENMP", "REPACK", "ACCELERATE", "KLEIDIAI")

# Huge pages make the cache quicker to fill at start, and to read afterwards.
_ENV = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

_RESERVED = {
    "Set context_length instead.": ("-c", "--ctx-size", "--kv-unified-per-slot"),
    "Set slots instead.": ("-np", "--parallel"),
    "Set gpu_layers instead.": ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    "Set chat_template instead.": ("--chat-template", "--chat-template-file"),
    "Declare the weights in models/ and adapters/.": ("-m", "--model", "--lora", "--lora-scaled"),
    "The engine's socket is private.": ("--host", "--port", "--api-key", "--api-prefix"),
    "That cache leaks one adapter's prompts to another.": ("-cram", "--cache-ram"),
}

# Unless the model has its own defaults, sample as OpenAI and vLLM do, not as llama.cpp does.
_SAMPLING = {
    "temperature": ("--temp", 1.0),
    "top_p": ("--top-p", 1.0),
    "top_k": ("--top-k", 0),
    "min_p": ("--min-p", 0.0),
    "repetition_penalty": ("--repeat-penalty", 1.0),
}


def install(settings: Settings, hardware: Hardware) -> Path:
    return llama_server(settings, hardware)


def installed(settings: Settings, hardware: Hardware) -> Path | None:
    is_there = settings.llama_server or is_complete(build_folder(settings, hardware))
    return install(settings, hardware) if is_there else None


def vector_instructions(program: Path, hardware: Hardware) -> list[str]:
    # It reports them on the way to loading a model, so give it one that fails to load.
    with tempfile.TemporaryDirectory() as folder:
        log = output_of([program, "-lv", 4, "--model", os.devnull, "--host", f"{folder}/a.sock"])
    report = re.search(r"CPU : (.*)", log)
    features = re.findall(r"(\w+) = 1", report[1]) if report else []
    return [feature for feature in features if feature not in _NOT_INSTRUCTIONS]


def offloads_to_gpu(program: Path) -> bool:
    return "MiB" in output_of([program, "--list-devices"])


def launch(model: ServedModel, hardware: Hardware, socket: Path) -> Launch:
    options = model.options
    # With float32 weights the point is exactness, which a float16 cache would lose. So would
    # flash attention, which rounds the cache to float16 whatever its type.
    exact = model.facts.weight_type == "f32"
    cache = cache_plan(model, hardware, declared_context(model), value_bytes=4 if exact else 2)
    files = template_file(model, socket)
    flags: dict[str, object] = {
        "--model": model.weights,
        "--host": socket,
        "--threads": options.threads or len(hardware.cores),
        "--parallel": cache.slots,
        "--kv-unified-per-slot": cache.context,
        "--ctx-size": cache.slots * cache.context,
        "--cache-ram": 0,
        "--gpu-layers": options.gpu_layers,
        "--load-mode": "mmap+mlock" if options.mlock else None,
        "--cache-type-k": "f32" if exact else None,
        "--cache-type-v": "f32" if exact else None,
        "--flash-attn": "off" if exact else None,
        "--chat-template-file": next(iter(files), None),
        "--lora": _csv([adapter.path for adapter in model.adapters]) or None,
        "--reasoning-format": "none",
        "--log-verbosity": 2,
    }
    for name, (flag, neutral) in _SAMPLING.items():
        flags[flag] = f"{model.facts.sampling.get(name, neutral):g}"
    args = [str(word) for pair in flags.items() if pair[1] is not None for word in pair]
    args += ["--cont-batching", "--no-prefill-assistant", "--no-warmup", "--no-ui", "--offline"]
    args += extra_args(options, _RESERVED)
    return Launch(args, Capacity(cache.slots, adapters=1), cache.context, _ENV, files)


def connect(wire: Wire, model: ServedModel, capacity: Capacity) -> Generate:
    return partial(_stream, wire, model, Slots(capacity.slots))


async def _stream(
    wire: Wire, model: ServedModel, slots: Slots, adapter: int | None, request: GenerationRequest
) -> AsyncIterator[Event]:
    if request.logprobs is not None and isinstance(request.input, Chat):
        # The chat route drops the logprobs of any token whose text it holds back.
        rendered = await wire.call("/apply-template", chat_fields(request.input))
        request = replace(request, input=rendered["prompt"])
    body = _body(request)
    if model.adapters:
        # With no list, every adapter applies at once. With one, those left out have scale 0.
        body["lora"] = [{"id": adapter or 0, "scale": float(adapter is not None)}]

    def logprobs(report: JsonObject) -> tuple[TokenLogprob, ...]:
        return tuple(token_logprob(entry, request.logprobs or 0) for entry in report["content"])

    with slots.taken(adapter, to_json(body.get("messages") or body["prompt"])) as body["id_slot"]:
        async for event in wire.events(body, logprobs):
            yield event


def _body(request: GenerationRequest) -> dict[str, Any]:
    body = request_body(request)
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
    return body


def _csv(paths: list[Path]) -> str:
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(paths)
    return row.getvalue()
