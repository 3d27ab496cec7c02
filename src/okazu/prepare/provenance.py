"""Whether the base that an adapter records is the one that it is served on.

Two models of one shape take each other's adapters with no error, so the record is the only clue
short of examples.
"""

import os
import re
from pathlib import Path
from typing import Literal

from okazu.catalog.project import Model
from okazu.catalog.sources import HubSource
from okazu.prepare.context import Context
from okazu.store.entries import WEIGHT_SUFFIXES, Entry

Verdict = Literal["same", "other", "unknown"]

# A bare name, or one within a folder of a usual name, is as likely a relative path.
_HUB_ID = re.compile(
    r"(?!(?:(?:base[-_]?)?models?|outputs?|out|runs?|checkpoints?|ckpts?|weights|data|tmp)/)"
    r"\w[\w.-]*/\w[\w.-]*"
)
# What a re-upload adds to a model's name.
_PACKAGING = re.compile(
    r"(?:[-_.](?:unsloth|bnb|gptq|awq|gguf|hf|sharded|safetensors|quantized|nf4|marlin|reference"
    r"|\d+-?bits?|int\d|b?fp?(?:8|16|32)|w\da\d+|i?q\d(?:_\w+)?|\d+g|g\d+))+$"
)


def same_name(one: str, other: str) -> bool:
    """Some re-uploads put the maker before the name, as in Qwen_Qwen3-8B."""
    first, second = (re.sub(r"/[^/_]+_", "/", each) for each in (one, other))
    return _name(one) in (_name(other), _name(second)) or _name(first) == _name(other)


def _name(reference: str) -> str:
    """The name in a Hub id, a path or a path into the Hub's cache, without its packaging."""
    text = reference.replace("\\", "/").rstrip("/").lower()
    cached = re.search(r"models--(?:[^/]+?--)?([^/]+)/snapshots", text)
    name = _PACKAGING.sub("", cached[1] if cached else text.rpartition("/")[2])
    return re.sub(r"[^a-z0-9]", "", re.sub(r"^meta-", "", name))


def recorded_base(
    trained_on: str | None, base: Model, root: Entry, context: Context
) -> tuple[Verdict, str]:
    if not trained_on:
        return "unknown", "nothing records its base"
    folder = Path(trained_on)
    # os.path says no, where pathlib raises, for another user's folder or too long a name.
    is_there = folder.is_absolute() and os.path.isdir(folder) and os.access(folder, os.R_OK)  # noqa: PTH112
    files = folder.glob("*model*") if is_there else ()
    weights = [file for file in files if file.name.endswith(WEIGHT_SUFFIXES)]
    stored = {file.sha256 for file in root.manifest.files.values()}
    if weights and all(context.digest(file) in stored for file in weights):
        return "same", f"trained on the very weights of {base.name}"
    source = f"a merge into {base.declared.base}" if base.merged else str(base.source)
    differs = f"trained on {trained_on}, but {base.name} is {source}"
    # A quantized copy's files prove nothing.
    has_other_weights = weights and not root.model.quantized and root.model.format != "gguf"
    is_hub_id = _HUB_ID.fullmatch(trained_on)
    if isinstance(base.source, HubSource) and not base.merged:
        if same_name(trained_on, base.source.repo):
            return "same", f"trained on {trained_on}"
        if is_hub_id or has_other_weights:
            return "other", differs
    # A folder's name proves little: two runs may both end in "final".
    elif is_hub_id and not base.merged and same_name(trained_on, source):
        return "same", f"trained on {trained_on}"
    elif (is_hub_id and base.merged) or has_other_weights:
        return "other", differs
    return "unknown", f"it records {trained_on}, which cannot be matched with {source}"
