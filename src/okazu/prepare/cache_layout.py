"""Which of a model's layers cache every token, which a window of them, and which a fixed state.

It is read from the files that the engine loads, and kept in the lock. A manifest cannot hold it,
because entries that were made without it never change.
"""

import json
from collections.abc import Mapping
from typing import Any

from okazu.prepare.sources.gguf_file import GgufFile
from okazu.store.documents import write_atomically
from okazu.store.entries import Entry, Store
from okazu.store.lock import CacheLayout

_STATE_BYTES = 4
# Older configs give no layer_types. In these families, every so-manyth layer is a full one.
_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}


def cache_layout(weights: Entry, served: Entry, store: Store) -> CacheLayout | None:
    """None where every layer caches every token. `served` is `weights` in the engine's form."""
    if weights.model.format != "gguf":
        config = json.loads((weights.path / "config.json").read_bytes())
        layout = layout_of_config(config.get("text_config") or config, weights.model.layers)
        if not layout or served.model.format != "gguf":
            return layout
    # llama.cpp ignores some families' windows, so its own file decides. That takes seconds to read.
    memo = store.cache / "layouts" / served.version
    if not memo.exists():
        layout = GgufFile(served.weights).cache_layout()
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(memo, layout.model_dump_json() if layout else "")
    return CacheLayout.model_validate_json(text) if (text := memo.read_text()) else None


def layout_of_config(config: Mapping[str, Any], layers: int) -> CacheLayout | None:
    kinds = _layer_kinds(config, layers)
    window = config.get("sliding_window") or 0
    sliding = kinds.count("sliding_attention") if window else 0
    state = _state_values(config)
    recurrent = sum(kind in ("linear_attention", "mamba") for kind in kinds) if state else 0
    if not sliding and not recurrent:
        return None
    # In Falcon-H1, each layer has both.
    full = layers if config.get("model_type") == "falcon_h1" else layers - sliding - recurrent
    return CacheLayout(
        full_layers=full,
        sliding_layers=sliding,
        window=window if sliding else 0,
        state_bytes=recurrent * state * _STATE_BYTES,
    )


def _layer_kinds(config: Mapping[str, Any], layers: int) -> list[str]:
    def every(period: int, between: str) -> list[str]:
        return [between if (index + 1) % period else "full" for index in range(layers)]

    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return list(kinds)
    if pattern := config.get("hybrid_override_pattern"):
        return ["mamba" if letter == "M" else "full" for letter in pattern]
    if "linear_num_value_heads" in config:
        return every(config.get("full_attention_interval", 4), "linear_attention")
    if period := _PERIODS.get(config.get("model_type", "")):
        return every(config.get("sliding_window_pattern", period), "sliding_attention")
    if period := config.get("attn_layer_period"):
        return every(period, "mamba")
    if _state_values(config):
        return ["mamba"] * layers
    # Qwen2 gives a window that it does not use.
    return ["sliding_attention" if config.get("use_sliding_window") is None else "full"] * layers


def _state_values(config: Mapping[str, Any]) -> int:
    """Of one recurrent layer: its matrix, and the inputs that its convolution still needs."""

    def first(*keys: str, otherwise: int = 0) -> int:
        return int(next((config[key] for key in keys if config.get(key)), otherwise))

    if heads := first("linear_num_value_heads"):  # A gated delta net, as in Qwen3.5
        inner, state = heads * config["linear_value_head_dim"], config["linear_key_head_dim"]
        groups, kernel = config["linear_num_key_heads"], config["linear_conv_kernel_dim"]
    else:
        state = first("mamba_d_state", "ssm_state_size", "state_size")
        expanded = first("mamba_expand", "expand", otherwise=2) * first("hidden_size")
        inner = (
            first("mamba_d_ssm") or first("mamba_num_heads") * first("mamba_head_dim") or expanded
        )
        groups = first("mamba_n_groups", "n_groups")
        kernel = first("mamba_d_conv", "conv_kernel", otherwise=4)
    return int(inner * state + (kernel - 1) * (inner + 2 * groups * state)) if state else 0
