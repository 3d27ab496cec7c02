"""The conformance cases. Each is a tiny random model, with its family's real chat template."""

from dataclasses import dataclass, field

EVERY_ENGINE = ("llamacpp", "transformers", "vllm")
# vLLM's CPU build puts no LoRA on a mixture of experts, and runs Qwen3.5 only in bfloat16.
NOT_VLLM = EVERY_ENGINE[:2]


@dataclass(frozen=True)
class Case:
    title: str
    model_type: str
    template: str
    """Its name among llama.cpp's templates."""
    end: str
    special: str
    """Its other special tokens, with blanks between."""
    config: dict = field(default_factory=dict)
    added: str = ""
    """Single tokens that are not special."""
    opening: str = ""
    """The token that each of its answers begins with, if there is one."""
    reasons: bool = False
    calls: bool = True
    engines: tuple = EVERY_ENGINE
    vocabulary: str | None = None
    """One of llama.cpp's, where transformers would not take SmolLM2's as it is."""


_QWEN = {"end": "<|im_end|>", "special": "<|im_start|>"}
_CALLS, _THINKS = "<tool_call> </tool_call>", "<tool_call> </tool_call> <think> </think>"
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "head_dim": 64,
    "mtp_num_hidden_layers": 0,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
# llama.cpp always rounds YaRN's bounds, which gpt-oss's own config does not.
_YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "truncate": True}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
_MISTRAL = {
    "end": "</s>",
    "special": "<s> [INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
    "[TOOL_RESULTS] [/TOOL_RESULTS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]",
}
CASES = {
    "llama": Case(
        "Llama 3",
        "llama",
        "meta-llama-Llama-3.1-8B-Instruct",
        "<|eot_id|>",
        "<|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>",
    ),
    "qwen2": Case(
        "Qwen2.5", "qwen2", "Qwen-Qwen2.5-7B-Instruct", **_QWEN, added=_CALLS, vocabulary="qwen2"
    ),
    "qwen3": Case("Qwen3", "qwen3", "Qwen-Qwen3-0.6B", **_QWEN, added=_THINKS, reasons=True),
    "qwen35": Case(
        "Qwen3.5",
        "qwen3_5",
        "Qwen3.5-4B",
        **_QWEN,
        config=_HYBRID,
        added=_THINKS,
        reasons=True,
        vocabulary="qwen35",
        engines=NOT_VLLM,
    ),
    "qwen3moe": Case(
        "Qwen3-MoE",
        "qwen3_moe",
        "Qwen-Qwen3-0.6B",
        **_QWEN,
        config={"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"norm_topk_prob": True},
        added=_THINKS,
        reasons=True,
        engines=NOT_VLLM,
    ),
    "gemma3": Case(
        "Gemma 3",
        "gemma3",
        "google-gemma-2-2b-it",
        "<end_of_turn>",
        "<start_of_turn>",
        {"query_pre_attn_scalar": 32, "sliding_window": 512},
        calls=False,
    ),
    "mistral": Case(
        "Mistral",
        "mistral",
        "mistralai-Mistral-Nemo-Instruct-2407",
        **_MISTRAL,
        config={"sliding_window": None},
    ),
    "phi": Case(
        "Phi",
        "phi3",
        "microsoft-Phi-3.5-mini-instruct",
        "<|end|>",
        "<|system|> <|user|> <|assistant|>",
        {"original_max_position_embeddings": 1024},
        calls=False,
    ),
    "gptoss": Case(
        "gpt-oss",
        "gpt_oss",
        "openai-gpt-oss-120b",
        "<|return|>",
        "<|start|> <|end|> <|message|> <|channel|> <|call|> <|constrain|>",
        _EXPERTS | {"head_dim": 64, "max_position_embeddings": 131072, "rope_parameters": _YARN},
        opening="<|channel|>",
        reasons=True,
        engines=NOT_VLLM,
    ),
}
# Text-and-image checkpoints, of which only the text model is served.
WITH_IMAGES = {
    "mistral3": Case(
        "Mistral 3",
        "mistral3",
        "mistralai-Mistral-Nemo-Instruct-2407",
        **_MISTRAL,
        config={"sliding_window": None},
    ),
    "qwenvl": Case(
        "Qwen3-VL",
        "qwen3_vl",
        "Qwen-Qwen2.5-7B-Instruct",
        **_QWEN,
        config={
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}
            | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
        },
    ),
}
