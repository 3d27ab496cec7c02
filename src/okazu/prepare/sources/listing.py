"""The files of a source, and which of them make up a model or an adapter."""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Protocol

from okazu.errors import OkazuError
from okazu.prepare.sources.checkpoint_files import TOKENIZER_FILES
from okazu.store.entries import MANIFEST
from okazu.store.manifest import Origin, Recipe

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_BESIDE_ADAPTER = ("chat_template.jinja", *TOKENIZER_FILES)
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_AUTO_GPTQ = re.compile(r"(gptq|awq)_model[^/]*\.(safetensors|bin)")
_BESIDE_WEIGHTS = re.compile(r".*\.(json|jinja|txt|model|tiktoken)|LICENSE.*|NOTICE.*")
_NOT_THE_MODEL = re.compile(rf"adapter_.*|trainer_state\.json|{MANIFEST}|.*\.index\.json")
_POOLING = re.compile(r"\d+_Pooling/config\.json")
_SPLIT = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


class Listing(Protocol):
    @property
    def origin(self) -> Origin: ...

    @property
    def names(self) -> Collection[str]:
        """Paths within the source. For a GGUF file, its own name and those of its other parts."""

    def recipe(self, choose: "Chooser") -> Recipe:
        """What identifies the content of the chosen files. It needs no network."""

    def size(self, name: str) -> int: ...

    def place(self, names: Sequence[str], folder: Path) -> None:
        """Put these files directly into `folder`."""


class Chooser(Protocol):
    def __call__(self, names: Collection[str], /) -> list[str]: ...


def gguf_parts(name: str, names: Collection[str]) -> list[str]:
    """This GGUF file, with the rest of it if it is split."""
    whole = _SPLIT.sub(r"\1", name)
    return sorted(each for each in names if _SPLIT.sub(r"\1", each) == whole)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_peft(names: Collection[str]) -> bool:
    return not _model_weights(names) and _adapter_folder(names) is not None


def has_adapter(names: Collection[str]) -> bool:
    """torchtune saves one beside the weights that it is merged into."""
    return ADAPTER_CONFIG in names and any(name in names for name in _ADAPTER_WEIGHTS)


def is_beside_its_base(names: Collection[str]) -> bool:
    """verl saves the base as it was, and the adapter in a folder below that."""
    return bool(_model_weights(names)) and f"lora_adapter/{ADAPTER_CONFIG}" in names


def model_files(names: Collection[str], *, with_code: bool) -> list[str]:
    """Those that identify the model, and so decide its tag. side_files.py picks among them."""
    if "config.json" in names and (weights := _model_weights(names)):
        beside = [
            name
            for name in names
            if "/" not in name
            and not _NOT_THE_MODEL.fullmatch(name)
            and (_BESIDE_WEIGHTS.fullmatch(name) or (with_code and name.endswith(".py")))
        ]
        return sorted([*weights, *beside, *filter(_POOLING.fullmatch, names)])
    if is_peft(names):
        raise OkazuError("the source is a LoRA adapter. Declare it in adapters/, with its base.")
    return _only_gguf(
        names,
        "no model. A model needs config.json with model.safetensors or pytorch_model.bin. "
        "Point source at the folder that save_pretrained wrote, or at a .gguf file.",
    )


def adapter_files(names: Collection[str]) -> list[str]:
    folder = _adapter_folder(names)
    if folder is None:
        if _model_weights(names):
            raise OkazuError("the source is a whole model, not an adapter. Declare it in models/.")
        return _only_gguf(
            names, f"no {ADAPTER_CONFIG}. Point source at the folder that PEFT saved."
        )
    weights = [folder + name for name in _ADAPTER_WEIGHTS if folder + name in names]
    if not weights:
        raise OkazuError(
            f"the source has {ADAPTER_CONFIG} but no {_ADAPTER_WEIGHTS[0]}. Copy the weights there."
        )
    return [folder + ADAPTER_CONFIG, weights[0], *_beside(folder, _BESIDE_ADAPTER, names)]


def processor_files(names: Collection[str]) -> list[str]:
    """Those that say how a model's or an adapter's images are resized."""
    return _beside(_adapter_folder(names) or "", _PROCESSOR, names)


def _beside(folder: str, wanted: Sequence[str], names: Collection[str]) -> list[str]:
    """A trainer may keep these above the adapter's own folder."""
    places = [folder, re.sub(r"[^/]+/$", "", folder), ""]
    found = ([place + name for name in wanted if place + name in names] for place in places)
    return next(filter(None, found), [])


def stored_name(name: str) -> str:
    path = PurePosixPath(name)
    if _POOLING.fullmatch(within := "/".join(path.parts[-2:])):
        return within
    if _AUTO_GPTQ.fullmatch(name):
        return "pytorch_model.bin" if path.suffix == ".bin" else "model.safetensors"
    return path.stem + ".gguf" if is_gguf_name(name) else path.name


def stored_path(name: str, folder: Path) -> Path:
    """Where this file goes in an entry. Only sentence-transformers' pooling has a folder there."""
    path = folder / stored_name(name)
    path.parent.mkdir(exist_ok=True)
    return path


def _model_weights(names: Collection[str]) -> list[str]:
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        pattern = re.compile(rf"{stem}([-._][^/]*)?\.{suffix}")
        if shards := [name for name in names if pattern.fullmatch(name)]:
            index = f"{stem}.{suffix}.index.json"
            return [*shards, index] if index in names else shards
    return sorted(filter(_AUTO_GPTQ.fullmatch, names))[-1:]


def _adapter_folder(names: Collection[str]) -> str | None:
    """The top of the source, a named adapter's folder, or else a trainer's last checkpoint."""
    pattern = re.compile(rf"((?:(?:checkpoint-|epoch_)(\d+)/)?(?:[^/]+/)?){ADAPTER_CONFIG}")
    found = [match for name in names if (match := pattern.fullmatch(name))]
    if not found:
        return None

    def rank(match: re.Match[str]) -> tuple[float, int]:
        return int(match[2]) if match[2] else math.inf, -match[1].count("/")

    best = max(map(rank, found))
    folders = sorted(match[1] for match in found if rank(match) == best)
    if len(folders) > 1:
        raise OkazuError(
            f"the source holds several adapters ({', '.join(folders[:30])}). "
            "Add one of these folders to the end of source."
        )
    return folders[0]


def _only_gguf(names: Collection[str], otherwise: str) -> list[str]:
    files = sorted(filter(is_gguf_name, names))
    if not files:
        raise OkazuError(f"the source holds {otherwise}")
    if gguf_parts(files[0], files) != files:
        raise OkazuError(
            f"the source holds several GGUF files ({', '.join(files[:30])}). "
            "Add one of their names to the end of source."
        )
    if (split := _SPLIT.search(files[0])) and int(split[1][4:9]) != len(files):
        raise OkazuError(f"only {len(files)} part(s) of {files[0]} are there. Add the others.")
    return files
