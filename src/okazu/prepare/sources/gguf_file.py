"""What a GGUF file's header says."""

from pathlib import Path
from typing import Any

import gguf

from okazu.errors import OkazuError
from okazu.store.lock import CacheLayout
from okazu.store.manifest import AdapterFacts, ModelFacts, Pooler

_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_POOLING: dict[int, Any] = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_FLOATS = ("f32", "f16", "bf16")
# Where the header gives no pattern, llama.cpp makes every so-manyth layer a full one.
_SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4}


class GgufFile:
    def __init__(self, path: Path) -> None:
        try:
            self._reader = gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError) as error:
            raise OkazuError(
                f"{path.name} is not a complete GGUF file ({error}). Download or copy it again."
            ) from None
        self.is_adapter = self._value("general.type") == "adapter"

    def model_facts(self) -> ModelFacts:
        if self.is_adapter:
            raise OkazuError(
                "the source is a LoRA adapter. Declare it in adapters/, with its base."
            )
        tokens = self._reader.get_field("tokenizer.ggml.tokens")
        if tokens is None or not self._size("embedding_length"):
            raise OkazuError(
                "the GGUF file holds no language model. Point source at one that does."
            )
        head = self._size("embedding_length") // (self._size("attention.head_count") or 1)
        widths = (self._size(f"attention.{part}_length") or head for part in ("key", "value"))
        heads = self._size("attention.head_count_kv") or self._size("attention.head_count") or 1
        names = {each.value: each.name for each in gguf.LlamaFileType}
        weight_type = names.get(self._value("general.file_type"), "_gguf").split("_", 1)[1].lower()
        sampling = {name: self._value(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        return ModelFacts(
            format="gguf",
            architecture=self._value("general.architecture"),
            weight_type=weight_type,
            quantized=weight_type not in _FLOATS,
            encoder_decoder=self._value("general.architecture") == "t5",
            hidden_size=self._size("embedding_length"),
            layers=self._size("block_count"),
            kv_width=heads * sum(widths),
            context_length=self._size("context_length") or 2048,
            vocab_size=len(tokens.data),
            chat_template=self._value("tokenizer.chat_template"),
            tool_template=self._value("tokenizer.chat_template.tool_use"),
            sampling={name: value for name, value in sampling.items() if value is not None},
            pooler=self._pooler(),
        )

    def _pooler(self) -> Pooler | None:
        """A GGUF file does not say whether to normalise, and llama-server does by default."""
        method = _POOLING.get(self._size("pooling_type"))
        if method == "rank" or any(t.name.startswith("cls.") for t in self._reader.tensors):
            has_softmax = self._value("general.architecture").startswith("qwen3")
            return Pooler(task="rerank", method="rank", activated=not has_softmax)
        return Pooler(task="embed", method=method, activated=True) if method else None

    def cache_layout(self) -> CacheLayout | None:
        """As llama.cpp reads these keys."""
        family, layers = self._value("general.architecture"), self._size("block_count")
        window = self._size("attention.sliding_window")
        pattern = self._value(f"{family}.attention.sliding_window_pattern")
        pattern = pattern or _SLIDING_PERIODS.get(family, 1)
        sliding = sum(pattern) if isinstance(pattern, list) else layers - layers // pattern
        sliding = sliding if window else 0
        inner, state = self._size("ssm.inner_size"), self._size("ssm.state_size")
        heads = self._value(f"{family}.attention.head_count_kv")
        if not state:
            attending, recurrent = layers, 0
        elif isinstance(heads, list) or not heads:
            attending = sum(map(bool, heads or ()))
            recurrent = layers - attending
        elif period := self._size("full_attention_interval"):
            attending, recurrent = layers // period, layers - layers // period
        else:  # Each layer has both.
            attending = recurrent = layers
        if not sliding and not recurrent:
            return None
        inputs = inner + 2 * self._size("ssm.group_count") * state
        values = inner * state + max(self._size("ssm.conv_kernel") - 1, 0) * inputs
        return CacheLayout(
            full_layers=attending - sliding,
            sliding_layers=sliding,
            window=window if sliding else 0,
            state_bytes=recurrent * values * 4,
        )

    def adapter_facts(self, base: ModelFacts, base_name: str) -> AdapterFacts:
        if not self.is_adapter:
            raise OkazuError("the source is a whole model, not an adapter. Declare it in models/.")
        inputs = {t.name: t.shape for t in self._reader.tensors if t.name.endswith(".lora_a")}
        if not inputs:
            raise OkazuError("the GGUF adapter holds no LoRA weights. Convert it again.")
        for name, shape in inputs.items():
            reads_hidden = any(part in name for part in (".attn_q", ".attn_v", ".ffn_up"))
            if reads_hidden and shape[0] != base.hidden_size:
                raise OkazuError(
                    f"it was trained on a model of hidden size {shape[0]}, but {base_name} has "
                    f"{base.hidden_size}. Set base to the model it was trained on."
                )
        return AdapterFacts(format="gguf", rank=max(int(min(shape)) for shape in inputs.values()))

    def _value(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return field.contents() if field else None

    def _size(self, key: str) -> int:
        """A size of the architecture. Some models give one for each layer."""
        value = self._value(f"{self._value('general.architecture')}.{key}")
        return int(max(value) if isinstance(value, list) else value or 0)
