"""Which of the small files beside a model's weights it needs. The rest may be a user's data."""

import re
from collections.abc import Collection
from pathlib import Path

from okazu.store.entries import Entry

_DOUBTFUL = re.compile(r"[^/]*\.(json|jinja|txt|py)")
_KNOWN = re.compile(
    r"(|(generation|tokenizer|quant|quantize|quantization|hf_quant|sentence_\w+)_)config\.json"
    r"|((video_)?pre)?processor_config\.json|.*\.index\.json|.*template.*\.jinja"
    r"|(added_tokens|special_tokens_map|chat_template|tokenizer(\.[\d.]+)?|tekken|params|modules"
    r"|config_sentence_transformers|normalizer|emoji|byte_maps|word_shape|word_pronunciation)\.json"
    r"|((source|target|entity)_)?vocab(-src|-tgt)?\.(json|txt)|(merges|dict)\.txt"
    r"|(?i:(\w+[-_])?(licen[cs]e|notice|use_policy).*\.txt)"
)
_AUTO_MAP = re.compile(r'"auto_map"\s*:\s*(\{[^}]*\}|\[[^]]*\])')
_OWN_CLASS = re.compile(r'"(?:[^"]*--)?([\w-]+)\.\w+"')
_IMPORT = re.compile(r"\b(?:from|import)\s+\.?(\w+)")
_LISTED_IMPORT = re.compile(r"\bfrom\s+\.\s+import\s+(\([^)]*|.*)")


def always_needed(names: Collection[str]) -> list[str]:
    """The weights, and the files that transformers and the engines look for by name."""
    return [name for name in names if not _DOUBTFUL.fullmatch(name) or _KNOWN.fullmatch(name)]


def named_by(readers: Collection[str], folder: Path, names: Collection[str]) -> list[str]:
    """Those of `names` that these files in `folder` lead to: a model's own code, and its files."""
    found: set[str] = set()
    for reader in readers:
        if reader.endswith(("config.json", ".py")):
            text = (folder / reader).read_bytes().decode("utf-8", "replace").replace("\0", "")
            if reader.endswith(".py"):
                listed = re.findall(r"\w+", " ".join(_LISTED_IMPORT.findall(text)))
                modules = [*_IMPORT.findall(text), *listed]
                found |= {n for n in names if re.search(rf"[\"'/]{re.escape(n)}[\"']", text)}
            else:
                modules = _OWN_CLASS.findall(" ".join(_AUTO_MAP.findall(text)))
            found |= {f"{module}.py" for module in modules}
    return sorted(found.intersection(names))


def needed_files(entry: Entry) -> list[str]:
    """Of any entry. Earlier releases imported every small file beside a model's weights."""
    names = list(entry.manifest.files)
    if not entry.manifest.model:
        return names
    needed = new = always_needed(names)
    while new := named_by(new, entry.path, {*names} - {*needed}):
        needed = [*needed, *new]
    return needed
