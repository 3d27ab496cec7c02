"""The command that starts vLLM, on GPUs or on a CPU."""

import math
import re
from dataclasses import replace
from pathlib import Path

from okazu.engines.contract import (
    SCORED_TOKENS,
    Capacity,
    Launch,
    ServedAdapter,
    ServedModel,
    declared_context,
    extra_args,
    neighbourly,
    pooling_context,
    template_file,
)
from okazu.engines.families import family_of
from okazu.engines.sizing import cache_plan
from okazu.engines.vllm.gpu import ENV_DEFAULTS, MOST_SLOTS, gpu_plan
from okazu.errors import OkazuError
from okazu.host.child import OFFLINE
from okazu.host.hardware import Hardware
from okazu.store.digests import digest_of

ENTRY = "vllm.entrypoints.launchers.api_server.entry"
BASE = "base"
_BATCH_ADAPTERS = 8
_CPU_LOADS, _SLOTS_PER_CORE = 8, 16
_DELTA_NETS = ("Qwen3_5", "Qwen3Next")
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)

_RESERVED = {
    "Set context_length instead.": ("--max-model-len",),
    "Set slots instead.": ("--max-num-seqs",),
    "Set tensor_parallel instead.": ("-tp", "--tensor-parallel-size"),
    "Set chat_template instead.": ("--chat-template",),
    "Set trust_remote_code instead.": ("--trust-remote-code",),
    "Declare the weights in models/ and adapters/.": ("--model", "--lora-modules"),
    "The engine's socket is private.": (
        *("--host", "--port", "--uds", "--api-key", "--served-model-name"),
    ),
}

_RESERVED_ON_CPU = {"On a CPU, every adapter must stay loaded.": ("--max-loras",)}

_ENV = OFFLINE | {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}

# Left alone, malloc gives each step's large tensors back to the kernel, and over a quarter of the
# time goes to faulting their pages in again. So it keeps up to 1 GiB.
CPU_ALLOCATOR = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**30}:glibc.malloc.trim_threshold={2**30}"
}


def launch(model: ServedModel, hardware: Hardware, socket: Path) -> Launch:
    options = model.options
    declared = pooling_context(model) if model.facts.pooler else declared_context(model)
    files = template_file(model, socket)
    dtype = options.dtype
    if hardware.gpus:
        plan = gpu_plan(model, hardware, _batch_adapters(model))
        slots, context, args = plan.slots, declared, plan.args
        env = {"OMP_NUM_THREADS": str(options.threads)} if options.threads else {}
    else:
        if model.facts.quantized or model.facts.architecture.startswith(_DELTA_NETS):
            what = "quantized weights" if model.facts.quantized else "this family"
            if dtype not in ("auto", "bfloat16"):  # It would pass its health check, and then die.
                raise OkazuError(f"on a CPU, vLLM runs {what} in bfloat16. Remove dtype.")
            dtype = "bfloat16"
        elif dtype == "auto" and not hardware.has_bfloat16:
            dtype = "float32"
        width = 4 if dtype == "float32" else 2
        widened = dtype == "float32" and model.facts.weight_type != "float32"
        loaded = replace(model, size=model.size * 2) if widened else model
        cache = cache_plan(loaded, hardware, declared, width)
        # Its cache is paged, so short sequences share what a few long ones would fill.
        usual = max(cache.slots, min(_SLOTS_PER_CORE * len(hardware.cores), MOST_SLOTS))
        slots, context, args = options.slots or usual, cache.context, ["--enforce-eager"]
        env = {
            "VLLM_CPU_KVCACHE_SPACE": str(math.ceil(cache.size / 2**30 / options.tensor_parallel)),
            # Left alone, vLLM keeps a core idle, which halves the speed of a small machine.
            "VLLM_CPU_OMP_THREADS_BIND": _binding(model, hardware),
            # Even when eager, it would compile its sampler mid-request, and die without g++.
            "TORCH_COMPILE_DISABLE": "1",
            **CPU_ALLOCATOR,
            **neighbourly(hardware),
        }
    extra = extra_args(options, _RESERVED if hardware.gpus else _RESERVED | _RESERVED_ON_CPU)
    capacity = _capacity(model, hardware, slots)
    if capacity.loads:
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    args = [
        # -P keeps the project's own files, such as a tokenizers.py, off vLLM's import path.
        *("-P", "-m", ENTRY),
        *("--model", str(model.weights), "--served-model-name", BASE, "--uds", str(socket)),
        *("--dtype", dtype, "--tensor-parallel-size", str(options.tensor_parallel)),
        # "auto" is the longest context that fits beside the weights.
        *("--max-model-len", str(context or "auto"), "--max-num-seqs", str(slots)),
        *args,
        *("--max-logprobs", str(SCORED_TOKENS)),
        "--language-model-only",  # okazu sends no images, so their encoder need take no memory.
        "--disable-uvicorn-access-log",
        "--disable-log-stats",
        *(word for path in files for word in ("--chat-template", str(path))),
        *(["--trust-remote-code"] if options.trust_remote_code else []),
        *(_pooling_args(model) if model.facts.pooler else _parser_args(model)),
        *_adapter_args(model, capacity.adapters),
        *extra,
    ]
    defaults = ENV_DEFAULTS if hardware.gpus else {}
    longest = context or model.facts.context_length
    return Launch(args, capacity, longest, _ENV | env, files, defaults, may_shorten=not context)


def served_name(adapter: ServedAdapter | None) -> str:
    if not adapter:
        return BASE
    # Two names may share their weights, and so their version.
    own = f"-{digest_of(adapter.chat_template)[:8]}" if adapter.chat_template else ""
    return f"{adapter.name}-{adapter.version}{own}"


def _capacity(model: ServedModel, hardware: Hardware, slots: int) -> Capacity:
    changing = bool(model.room and model.adapters)
    if not hardware.gpus:
        # The CPU kernels index the adapters with -1 for the base, and so give it the last adapter
        # whenever it shares a batch with one. A place that is never filled keeps that one all
        # zeros. An unload frees no place, so the loads are counted.
        loads = _CPU_LOADS * changing
        places = len(model.adapters) + loads + 1
        return Capacity(slots, places, base_is_free=True, loads=loads, queues=True)
    loads_left = math.inf if changing else 0
    return Capacity(slots, _batch_adapters(model), base_is_free=True, loads=loads_left, queues=True)


def _batch_adapters(model: ServedModel) -> int:
    declared = re.search(r"--max[-_]loras[ =](\d+)", " ".join(model.options.engine_args))
    usual = max(1, min(max(len(model.adapters), model.room), _BATCH_ADAPTERS))
    return int(declared[1]) if declared else usual


def max_rank(model: ServedModel) -> int:
    largest = max(model.adapters, key=lambda adapter: adapter.rank)
    if largest.rank > _RANKS[-1]:
        raise OkazuError(
            f"the adapter {largest.name} has rank {largest.rank}, but vLLM stops at {_RANKS[-1]}. "
            "Use the engine transformers."
        )
    return next(rank for rank in _RANKS if rank >= largest.rank)


def _adapter_args(model: ServedModel, batch_adapters: int) -> list[str]:
    if not model.adapters:
        return []
    return [
        *("--enable-lora", "--max-loras", str(batch_adapters)),
        *("--max-cpu-loras", str(max(len(model.adapters), batch_adapters, model.room))),
        *("--max-lora-rank", str(max_rank(model))),
        "--lora-modules",
        *(f"{served_name(each)}={each.path}" for each in model.adapters),
    ]


def tool_parser(model: ServedModel) -> str | None:
    declared = re.search(r"--tool[-_]call[-_]parser[ =](\S+)", " ".join(model.options.engine_args))
    return declared[1] if declared else family_of(model.tool_template).tool_parser


def _parser_args(model: ServedModel) -> list[str]:
    tools, reasoning = tool_parser(model), model.family().reasoning_parser
    return [
        *(["--enable-auto-tool-choice", "--tool-call-parser", tools] if tools else []),
        *(["--reasoning-parser", reasoning] if reasoning else []),
    ]


def _pooling_args(model: ServedModel) -> list[str]:
    """It reads the way of pooling from the model's own files."""
    return ["--runner", "pooling", *(["--convert", "embed"] * (model.facts.task == "embed"))]


def _binding(model: ServedModel, hardware: Hardware) -> str:
    cores, ranks = hardware.cores[: model.options.threads], model.options.tensor_parallel
    if ranks > len(cores):
        raise OkazuError(f"tensor_parallel is {ranks}, but there are {len(cores)} cores. Lower it.")
    each = len(cores) // ranks
    return "|".join(",".join(map(str, cores[i * each : (i + 1) * each])) for i in range(ranks))
