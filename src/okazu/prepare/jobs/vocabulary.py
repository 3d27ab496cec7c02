"""A model's tokenizer as transformers builds it, with the escapes of `engines/vocabulary.py`."""

import json
from pathlib import Path
from typing import Any

from tokenizers import normalizers, pre_tokenizers

from .loading import load_tokenizer
from .prompts import CUT, ESCAPE


def reading_escapes(weights: str, trusted: bool) -> Any:
    """Added tokens are found first, most of them before the text is normalised."""
    tokenizer = load_tokenizer(weights, trusted)
    if own := getattr(tokenizer, "backend_tokenizer", None):
        _before(own, "normalizer", normalizers, normalizers.Replace(ESCAPE, ""))
        _before(own, "pre_tokenizer", pre_tokenizers, pre_tokenizers.Split(CUT, "removed"))
    return tokenizer


def _before(own: Any, stage: str, kind: Any, first: object) -> None:
    usual = getattr(own, stage)
    setattr(own, stage, first if usual is None else kind.Sequence([first, usual]))


def write(weights: str, trusted: bool, target: str) -> None:
    tokenizer = reading_escapes(weights, trusted)
    added = {
        id: {"content": token.content, "special": token.special, "normalized": token.normalized}
        for id, token in tokenizer.added_tokens_decoder.items()
    }
    config = tokenizer.special_tokens_map | {"added_tokens_decoder": added}
    Path(target, "tokenizer_config.json").write_text(json.dumps(config))
    if own := getattr(tokenizer, "backend_tokenizer", None):
        embedder = Path(weights, "sentence_bert_config.json")
        if embedder.exists() and json.loads(embedder.read_bytes()).get("do_lower_case"):
            _before(own, "normalizer", normalizers, normalizers.Lowercase())
        own.no_padding()
        own.no_truncation()
        own.save(str(Path(target, "tokenizer.json")), pretty=False)
