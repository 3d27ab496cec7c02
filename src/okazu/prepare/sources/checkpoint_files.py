"""The files of a checkpoint besides its weights: tokenizer, template, licence, own code."""

import shutil
from pathlib import Path

from okazu.store.entries import WEIGHT_SUFFIXES, Entry

TOKENIZER_FILES = (
    "added_tokens.json", "merges.txt", "special_tokens_map.json", "spiece.model", "tokenizer.json",
    "tokenizer.model", "tokenizer_config.json", "vocab.json",
)  # fmt: skip


def add_side_files(entry: Entry, draft: Path, *, but: tuple[str, ...] = ()) -> None:
    """Copy those that the draft lacks. transformers would rewrite a tokenizer in saving it."""
    for name in entry.manifest.files:
        skipped = name.endswith((*WEIGHT_SUFFIXES, ".index.json", "adapter_config.json"))
        if not skipped and name not in but and not (draft / name).exists():
            shutil.copyfile(entry.path / name, draft / name)
