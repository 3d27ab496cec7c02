"""Embedding and reranking models: what their files say, and what sentence-transformers gives."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import Refusal

_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_MODES |= {"mean": "mean", "cls": "cls"}
_MODULES = ("Transformer", "Pooling", "Normalize")


def describe(path: Path, config: Any, read: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """The facts in which such a model differs from one that generates. For that one, none."""
    own = read(path / "config_sentence_transformers.json")
    if pooling := next(path.glob("*_Pooling/config.json"), None):
        pooler = _embedder(path, read(pooling))
    elif (config.architectures or [""])[0].endswith("ForSequenceClassification"):
        if config.num_labels != 1:
            raise Refusal(
                f"it sorts texts into {config.num_labels} classes, which okazu does not serve. A "
                "reranker has one label."
            )
        named = own.get("activation_fn") or getattr(config, "sentence_transformers", None)
        named = named or getattr(config, "sbert_ce_default_activation_function", "")
        pooler = {"task": "rerank", "method": "rank", "activated": "Identity" not in str(named)}
    else:
        return {}
    if prompt := (own.get("prompts") or {}).get(own.get("default_prompt_name")):
        raise Refusal(
            f"it puts {prompt!r} before every text, which no engine does. In a copy, remove "
            "default_prompt_name from config_sentence_transformers.json, and send that prompt."
        )
    limits = [
        read(path / "sentence_bert_config.json").get("max_seq_length")
        or read(path / "tokenizer_config.json").get("model_max_length"),
        getattr(config, "max_position_embeddings", 512),
    ]
    return {"pooler": pooler, "context_length": int(min(filter(None, limits)))}


def _embedder(path: Path, pooling: dict[str, Any]) -> dict[str, Any]:
    listed = path / "modules.json"
    modules = json.loads(listed.read_bytes()) if listed.exists() else []
    kinds = [each["type"].rpartition(".")[2] for each in modules]
    named = pooling.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, value in pooling.items()
        if key.startswith("pooling_mode_") and value
    ]
    mode = named if isinstance(named, str) else "+".join(named)
    if odd := [kind for kind in kinds if kind not in _MODULES] + [mode] * (mode not in _MODES):
        raise Refusal(
            f"its embeddings go through {odd[0]}, which okazu does not serve. Use a model that "
            "pools by the mean, the first token or the last."
        )
    return {"task": "embed", "method": _MODES[mode], "activated": "Normalize" in kinds}


def reference(
    folder: str, trusted: bool, length: int, texts: list[str], queries: list[str] | None
) -> Any:
    """Each text's embedding; or for each query, each text's score."""
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    options = {"trust_remote_code": trusted, "model_kwargs": {"dtype": torch.float32}}
    model = (CrossEncoder if queries else SentenceTransformer)(folder, **options)
    model.max_seq_length = length
    if queries:
        return [model.predict([(query, text) for text in texts]).tolist() for query in queries]
    return model.encode(texts).tolist()
