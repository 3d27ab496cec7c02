"""Whether the base that an adapter records is the one that it is served on.

Two models of one shape take each other's adapters with no error, so the record is the only clue
short of examples.
"""

import re
from pathlib import Path
from typing import Literal

from okazu.catalog.project import Model
from okazu.catalog.sources import HubSource
from okazu.prepare.workspace import Workspace
from okazu.store.entries import WEIGHT_SUFFIXES, Entry

Verdict = Literal["same", "other", "unknown"]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# What a re-upload adds to a model's name.
_PACKAGING = re.compile(
    r"(?:[-_.](?:unsloth|bnb|gptq|awq|gguf|hf|sharded|safetensors|quantized|nf4|marlin"
    r"|\d+-?bits?|int\d|b?fp?(?:8|16|32)|w\da\d+|i?q\d(?:_\w+)?|\d+g|g\d+))+$"
)


def model_name(reference: str) -> str:
    """The name in a Hub id, a path or a path into the Hub's cache, without its packaging."""
    text = reference.replace("\\", "/").rstrip("/").lower()
    cached = re.search(r"models--(?:[^/]+?--)?([^/]+)/snapshots", text)
    name = _PACKAGING.sub("", cached[1] if cached else text.rpartition("/")[2])
    return re.sub(r"[^a-z0-9]", "", re.sub(r"^meta-", "", name))


def recorded_base(
    trained_on: str | None, base: Model, root: Entry, space: Workspace
) -> tuple[Verdict, str]:
    if not trained_on:
        return "unknown", "nothing records its base"
    folder = Path(trained_on)
    files = folder.glob("*model*") if folder.is_absolute() else ()
    weights = [file for file in files if file.name.endswith(WEIGHT_SUFFIXES)]
    stored = {file.sha256 for file in root.manifest.files.values()}
    if weights and all(space.digest(file) in stored for file in weights):
        return "same", f"trained on the very weights of {base.name}"
    source = f"a merge into {base.declared.base}" if base.merged else str(base.source)
    differs = f"trained on {trained_on}, but {base.name} is {source}"
    names = [base.name] if base.merged else [source, getattr(base.source, "repo", "")]
    if model_name(trained_on) in map(model_name, filter(None, names)):
        return "same", f"trained on {trained_on}"
    # A folder's name proves nothing, and nor do its files against a quantized copy.
    is_named = isinstance(base.source, HubSource) or base.merged
    if _HUB_ID.fullmatch(trained_on) and is_named and not folder.exists():
        return "other", differs
    if weights and not root.model.quantized and root.model.format != "gguf":
        return "other", differs
    return "unknown", f"it records {trained_on}, which cannot be matched with {source}"
