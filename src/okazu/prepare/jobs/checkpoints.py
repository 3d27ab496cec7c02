"""Read a transformers checkpoint's configuration, and check its weight files."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from . import Refusal, poolers
from .quantized import quantization_config, quantized_type

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one where there is no file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise Refusal(
            f"{path.name} is not a JSON object ({error}). Correct or restore it."
        ) from None


def chat_template(folder: Path, name: str = "default") -> str | None:
    if name == "default" and (file := folder / "chat_template.jinja").exists():
        return file.read_text("utf-8-sig")
    template = read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        named = {each["name"]: each["template"] for each in template}
        return named.get(name) or None
    return template or None if name == "default" else None


def describe(folder: str, trust_remote_code: bool) -> dict[str, Any]:
    """The facts of a model, from every file but its weights."""
    path = Path(folder)
    for file in path.glob("*config.json"):
        values = read_json(file)
        # Engines read these as plain UTF-8, whatever an editor saved.
        if not file.read_bytes().lstrip().startswith(b"{") or b"\0" in file.read_bytes():
            file.write_text(json.dumps(values, indent=2))
        # llama.cpp's converter trusts the code of some tokenizers unasked.
        if not trust_remote_code and "--" in json.dumps(values.get("auto_map", "")):
            raise Refusal(
                f"its {file.name} runs code from another repository. Read that code, then set "
                "`trust_remote_code: true`."
            )
    files = ("config.json", "quantize_config.json", "quant_config.json")
    saved, *beside = (read_json(path / name) for name in files)
    quantization = quantization_config(saved, *beside)
    if quantization and not saved.get("quantization_config"):
        saved["quantization_config"] = quantization
        (path / "config.json").write_text(json.dumps(saved, indent=2))
    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code=True" not in str(error):
            raise
        raise Refusal(
            "it needs its own Python code. Read that code, then set `trust_remote_code: true`."
        ) from None
    config = whole.get_text_config()
    # A text-and-image model may keep its template where only its processor looks.
    if not chat_template(path) and (kept := read_json(path / "chat_template.json")):
        (path / "chat_template.jinja").write_text(kept.get("chat_template", ""), "utf-8")
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    floats = str(whole.dtype or "float32").removeprefix("torch.")
    generation = read_json(path / "generation_config.json")
    return {
        "format": "transformers",
        "architecture": (whole.architectures or [whole.model_type])[0],
        "weight_type": quantized_type(quantization) if quantization else floats,
        "quantized": bool(quantization),
        "encoder_decoder": bool(whole.is_encoder_decoder),
        "experts": next(filter(None, (getattr(config, key, None) for key in _EXPERTS)), None),
        "hidden_size": config.hidden_size,
        "layers": config.num_hidden_layers,
        "kv_width": 2 * head_size * (getattr(config, "num_key_value_heads", None) or heads),
        "context_length": _context_length(config),
        "vocab_size": config.vocab_size,
        "chat_template": chat_template(path),
        "tool_template": chat_template(path, "tool_use"),
        "sampling": {key: generation[key] for key in _SAMPLING if generation.get(key) is not None},
    } | poolers.describe(path, whole, read_json)


def check_weights(folder: str) -> None:
    path = Path(folder)
    for index in path.glob("*.index.json"):
        for shard in set(read_json(index).get("weight_map", {}).values()):
            if not (path / shard).exists():
                raise Refusal(f"{shard} is missing from the source. Download or copy it.")
    for file in path.glob("*.safetensors"):
        try:
            safe_open(file, "numpy")
        except SafetensorError as error:
            raise damaged(file, error) from None


def damaged(file: Path, error: Exception) -> Refusal:
    return Refusal(
        f"{file.name} is not a complete weights file ({str(error).splitlines()[0][:200]}). "
        "Download or copy it again; in a git clone, run `git lfs pull`."
    )


def _context_length(config: Any) -> int:
    length = getattr(config, "max_position_embeddings", None) or 2048
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        original = rope.get("original_max_position_embeddings") or length
        length = max(length, original * (rope.get("factor") or 1))
    return int(length)
