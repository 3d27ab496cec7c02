"""The command that starts llama-server."""

import csv
import io
import math
from dataclasses import replace
from pathlib import Path

from okazu.engines.contract import (
    NEUTRAL_SAMPLING,
    Capacity,
    Launch,
    ServedModel,
    declared_context,
    extra_args,
    pooling_context,
    template_file,
)
from okazu.engines.sizing import cache_plan
from okazu.host.hardware import Hardware
from okazu.store.manifest import Pooler

# Huge pages make the cache quicker to fill at start, and to read afterwards.
_ENV = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# A waiting thread spins for some 0.2 ms, which outlasts a usual barrier, and then frees its core.
# Our build also uses fewer threads while other programs take their cores.
_SPINNING = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}
# A sliding window or a recurrent state cannot be rolled back, so llama-server saves copies of it to
# reuse a prompt from. Left alone, it keeps 32 for each slot, which can outgrow the cache itself.
_CHECKPOINTS = 2
# Every running answer waits while a step reads prompts, and by default one step reads 2,048 tokens.
_PROMPT_TOKENS_PER_THREAD, _MOST_STEP = 32, 2048
_SPARE_TOKENS = 256

# A grammar can be so ambiguous that following it takes all the memory there is.
_MOST_GROWTH = 2 * 2**30
_POOLED_TOKENS, _MOST_POOLED, _POOLED_CALLS = 8192, 32, 4

_RESERVED = {
    "Set context_length instead.": ("-c", "--ctx-size", "--kv-unified-per-slot"),
    "Set slots instead.": ("-np", "--parallel"),
    "Set gpu_layers instead.": ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    "Set chat_template instead.": ("--chat-template", "--chat-template-file"),
    "Declare the weights in models/ and adapters/.": ("-m", "--model", "--lora", "--lora-scaled"),
    "Set images instead.": ("-mm", "--mmproj", "--image-min-tokens", "--image-max-tokens"),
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


def launch(model: ServedModel, hardware: Hardware, socket: Path) -> Launch:
    if pooler := model.facts.pooler:
        return _for_pooling(model, pooler, hardware, socket)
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
    spare, encoder = _spare_tokens(model), model.encoder
    if encoder and encoder.tiling.layout == "square":  # Its tokens all attend to each other.
        step = max(step, encoder.tiling.tokens)
    flags: dict[str, object] = {
        "--model": model.weights,
        "--mmproj": encoder and encoder.weights,
        "--host": socket,
        "--threads": threads,
        "--override-kv": f"tokenizer.ggml.spare_token_count=int:{spare}" if spare else None,
        "--parallel": cache.slots,
        "--batch-size": None if hardware.gpus else step,
        "--kv-unified-per-slot": cache.context,
        "--ctx-size": cache.slots * cache.context,
        "--cache-ram": 0,
        "--ctx-checkpoints": _CHECKPOINTS if model.cache_layout else None,
        "--gpu-layers": options.gpu_layers,
        "--load-mode": "mlock" if options.mlock else None,
        "--cache-type-k": "f32" if exact else None,
        "--cache-type-v": "f32" if exact else None,
        "--flash-attn": "off" if exact else None,
        "--chat-template-file": next(iter(files), None),
        "--lora": _csv([adapter.path for adapter in model.adapters]) or None,
        "--samplers": _SAMPLERS,
        "--repeat-last-n": cache.context,
        "--reasoning-format": "deepseek",
        "--log-verbosity": 2,
    }
    for name, value in (NEUTRAL_SAMPLING | model.facts.sampling).items():
        flags[_SAMPLING_FLAGS[name]] = f"{value:g}"
    args = _words(flags)
    args += ["--cont-batching", "--no-prefill-assistant", "--no-warmup", "--no-ui", "--offline"]
    args += ["--no-mmproj-offload"] if encoder and options.gpu_layers == 0 else []
    args += ["--props", *extra_args(options, _RESERVED)]  # Our patch loads adapters under --props.
    most = model.facts.vocab_size + spare
    capacity = Capacity(cache.slots, 1, holds=lambda adapter: model.vocab_size(adapter) <= most)
    growth = _MOST_GROWTH * (2 if encoder else 1) + cache.size + model.size
    return Launch(args, capacity, cache.context, _ENV, files, _SPINNING, most_growth=growth)


def _spare_tokens(model: ServedModel) -> int:
    """For the tokens that adapters add. Each adapter has its own meaning for the same ids."""
    most = max(map(model.vocab_size, (None, *model.adapters, *model.later)))
    return math.ceil((most - model.facts.vocab_size) / _SPARE_TOKENS) * _SPARE_TOKENS


def _for_pooling(model: ServedModel, pooler: Pooler, hardware: Hardware, socket: Path) -> Launch:
    """Its slots are for single texts. Each of okazu's sequences holds several."""
    options, context = model.options, pooling_context(model)
    slots = options.slots or max(2, min(_POOLED_TOKENS // context, _MOST_POOLED))
    flags: dict[str, object] = {
        "--model": model.weights,
        "--host": socket,
        "--threads": options.threads or len(hardware.cores),
        "--pooling": pooler.method,
        "--parallel": slots,
        "--ctx-size": slots * (context + 1),  # A causal model wants a token to spare.
        # A text must fit in one step.
        **dict.fromkeys(("--batch-size", "--ubatch-size"), context),
        "--cache-ram": 0,
        "--gpu-layers": options.gpu_layers,
        "--load-mode": "mlock" if options.mlock else None,
        "--log-verbosity": 2,
    }
    args = [*_words(flags), "--embeddings", "--no-ui", "--offline", "--props"]
    args += extra_args(options, _RESERVED)
    return Launch(args, Capacity(_POOLED_CALLS, adapters=1), context, env_defaults=_SPINNING)


def _words(flags: dict[str, object]) -> list[str]:
    return [str(word) for pair in flags.items() if pair[1] is not None for word in pair]


def _csv(paths: list[Path]) -> str:
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(paths)
    return row.getvalue()
