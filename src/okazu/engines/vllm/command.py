"""The command that starts vLLM, on GPUs or on a CPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from okazu.engines.contract import (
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
from okazu.engines.session import SCORED_TOKENS
from okazu.engines.sizing import cache_plan
from okazu.engines.vllm.gpu import env_defaults, gpu_args
from okazu.engines.vllm.images import adapts_encoder, image_args
from okazu.engines.vllm.limits import check_options
from okazu.engines.vllm.memory import LEAST_CONTEXT, MOST_SLOTS, gpu_plan, planned_capacity
from okazu.engines.vllm.options import declared
from okazu.engines.vllm.places import Place, places_for
from okazu.errors import OkazuError
from okazu.host.child import OFFLINE
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.store.digests import digest_of

ENTRY = "vllm.entrypoints.launchers.api_server.entry"
BASE = "base"
_CPU_LOADS, _SLOTS_PER_CORE = 8, 16
_DELTA_NETS = ("Qwen3_5", "Qwen3Next")

_RESERVED = {
    "Set context_length instead.": ("--max-model-len",),
    "Set slots instead.": ("--max-num-seqs",),
    "Set tensor_parallel instead.": ("-tp", "--tensor-parallel-size"),
    "Set chat_template instead.": ("--chat-template",),
    "Set trust_remote_code instead.": ("--trust-remote-code",),
    "Declare the weights in models/ and adapters/.": ("--model", "--lora-modules"),
    "okazu names the modules that the adapters are on.": ("--lora-target-modules",),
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


@dataclass(frozen=True)
class _Fit:
    """The part of a launch that follows from the hardware."""

    capacity: Capacity
    context: int
    dtype: str
    place: Place | None
    args: list[str]
    env: dict[str, str]


def launch(model: ServedModel, hardware: Hardware, socket: Path) -> Launch:
    options, gpus = model.options, hardware.gpus
    given = pooling_context(model) if model.facts.pooler else declared_context(model)
    extra = extra_args(options, _RESERVED if gpus else _RESERVED | _RESERVED_ON_CPU)
    fit = _on_gpus(model, gpus) if gpus else _on_cpu(model, hardware, given)
    files, capacity, may_shorten = template_file(model, socket), fit.capacity, gpus and not given
    # Or it would take BentoML's folder, and mix its metrics with those of other models.
    env = _ENV | fit.env | {"PROMETHEUS_MULTIPROC_DIR": str(socket.parent)}
    if fit.place and capacity.loads:
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        capacity = replace(capacity, holds=fit.place.holds)
    if fit.place and fit.place.spoils_scores(model, on_cpu=not gpus):
        capacity = replace(capacity, scores_by_step=True)
    args = [
        # -P keeps the project's own files, such as a tokenizers.py, off vLLM's import path.
        *("-P", "-m", ENTRY),
        *("--model", str(model.weights), "--served-model-name", BASE, "--uds", str(socket)),
        *("--dtype", fit.dtype, "--tensor-parallel-size", str(options.tensor_parallel)),
        # "auto" is the longest context that fits beside the weights.
        *("--max-model-len", "auto" if may_shorten else str(fit.context)),
        *fit.args,
        *("--max-logprobs", str(SCORED_TOKENS)),
        *image_args(model),
        "--disable-uvicorn-access-log",
        *([] if capacity.cache else ["--disable-log-stats"]),  # They tell the size of its cache.
        *(word for path in files for word in ("--chat-template", str(path))),
        *(["--trust-remote-code"] if options.trust_remote_code else []),
        *(_pooling_args(model) if model.facts.pooler else _parser_args(model)),
        *(_adapter_args(model, fit.place, capacity.adapters) if fit.place else []),
        *extra,
    ]
    return Launch(
        args,
        capacity,
        fit.context,
        env,
        files,
        env_defaults(gpus) if gpus else {},
        least_context=min(LEAST_CONTEXT, model.facts.context_length) if may_shorten else 0,
        rank=fit.place.rank if fit.place else 0,
    )


def _on_gpus(model: ServedModel, gpus: Sequence[Gpu]) -> _Fit:
    options = model.options
    check_options(model.facts, options, gpus)
    plan = gpu_plan(model, gpus)
    loads = math.inf if model.room and plan.place else 0
    capacity = replace(planned_capacity(model, gpus, plan), loads=loads)
    args = ["--max-num-seqs", str(plan.sequences), *gpu_args(gpus)]
    env = {"OMP_NUM_THREADS": str(options.threads)} if options.threads else {}
    return _Fit(capacity, plan.context, options.dtype, plan.place, args, env)


def _on_cpu(model: ServedModel, hardware: Hardware, context: int | None) -> _Fit:
    options, dtype = model.options, model.options.dtype
    if model.facts.quantized or model.facts.architecture.startswith(_DELTA_NETS):
        what = "quantized weights" if model.facts.quantized else "this family"
        if dtype not in ("auto", "bfloat16"):  # It would pass its health check, and then die.
            raise OkazuError(f"on a CPU, vLLM runs {what} in bfloat16. Remove dtype.")
        dtype = "bfloat16"
    elif dtype == "auto" and not hardware.has_bfloat16:
        dtype = "float32"
    widened = dtype == "float32" and model.facts.weight_type != "float32"
    loaded = replace(model, size=model.size * 2) if widened else model
    cache = cache_plan(loaded, hardware, context, 4 if dtype == "float32" else 2)
    # Its cache is paged, so short sequences share what a few long ones would fill.
    usual = max(cache.slots, min(_SLOTS_PER_CORE * len(hardware.cores), MOST_SLOTS))
    slots = options.slots or usual
    # The CPU kernels index the adapters with -1 for the base, and so give it the last adapter
    # whenever it shares a batch with one. A place that is never filled keeps that one all zeros.
    # An unload frees no place, so the loads are counted.
    loads = _CPU_LOADS if model.room and model.adapters else 0
    places = len(model.adapters) + loads + 1
    capacity = Capacity(slots, places, base_is_free=True, loads=loads, queues=True)
    # A spare rank would slow every step here.
    kinds = [*places_for(model)] if model.adapters else []
    place = next((each for each in kinds if each.rank == kinds[-1].rank), None)
    env = {
        "VLLM_CPU_KVCACHE_SPACE": str(math.ceil(cache.size / 2**30 / options.tensor_parallel)),
        # Left alone, vLLM keeps a core idle, which halves the speed of a small machine.
        "VLLM_CPU_OMP_THREADS_BIND": _binding(model, hardware),
        # Even when eager, it would compile its sampler mid-request, and die without g++.
        "TORCH_COMPILE_DISABLE": "1",
        **CPU_ALLOCATOR,
        **neighbourly(hardware),
    }
    args = ["--max-num-seqs", str(slots), "--enforce-eager"]
    return _Fit(capacity, cache.context, dtype, place, args, env)


def served_name(adapter: ServedAdapter | None) -> str:
    if not adapter:
        return BASE
    # Two names may share their weights, and so their version.
    own = f"-{digest_of(adapter.chat_template)[:8]}" if adapter.chat_template else ""
    return f"{adapter.name}-{adapter.version}{own}"


def _adapter_args(model: ServedModel, place: Place, places: int) -> list[str]:
    loaded = [f"{served_name(each)}={each.path}" for each in model.adapters]
    return [
        *("--enable-lora", "--max-loras", str(places)),
        *("--max-cpu-loras", str(max(len(model.adapters), places, model.room))),
        *("--max-lora-rank", str(place.rank)),
        *(["--enable-tower-connector-lora"] if adapts_encoder(model) else []),
        *(["--lora-target-modules", *sorted(place.modules)] if place.modules else []),
        *(["--lora-modules", *loaded] if loaded else []),
    ]


def tool_parser(model: ServedModel) -> str | None:
    given = declared(model.options, "--tool-call-parser")
    return given or family_of(model.tool_template).tool_parser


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
