"""Find how a quantizer rescaled a model's layers, and rescale an adapter to match.

AWQ and SmoothQuant turn a weight W into diag(rows) W diag(columns), and fold the inverse into the
norm or the layer before it. A LoRA's B A is added to W, so it needs the same factors. Checkpoints
do not record them. They are fitted to the two sets of weights, which works for any architecture.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert import converters
from safetensors.torch import load_file, save_file

from . import Refusal
from .checkpoints import read_json
from .loading import show_progress
from .lora_tensors import module_of, read_tensors, stored_tensors, write_tensors
from .text_model import is_text, tail

Tensors = dict[str, Any]

_IN_A_LAYER = re.compile(r"\.\d+\.")
_ROUNDS = 8
# Rounding to 4 bits leaves about a tenth unexplained, and a rotation nearly all.
_MOST_UNEXPLAINED = 0.5


def find(original: str, variant: str, target: str) -> None:
    """Write the factors to `target`, unless the variant has the norms of the original."""
    before, after = _modules(Path(original)), _modules(Path(variant))
    weights = {name: _weight(tensors) for name, tensors in before.items() if name in after}
    weights = {name: weight for name, weight in weights.items() if weight is not None}
    norms = ((weight, _weight(after[name])) for name, weight in weights.items() if weight.ndim == 1)
    if all(new is None or old.float().allclose(new.float(), 0.01, 1e-4) for old, new in norms):
        return
    # An imported adapter has a layer's experts in one tensor, which gets no factors.
    layers = [name for name, w in weights.items() if w.ndim == 2 and ".experts." not in name]
    factors = {}
    # For a layout that the library does not know, every module is `uncovered`.
    with suppress(KeyError, ValueError, NotImplementedError):
        unpack = _unpacker(Path(variant))
        for done, name in enumerate(layers):
            show_progress(done, len(layers))
            if fitted := _fit(weights[name], _weight(unpack(after[name]))):
                factors[f"{name}.lora_B.weight"], factors[f"{name}.lora_A.weight"] = fitted
    save_file(factors, target)


def uncovered(source: str, factors: str) -> list[str]:
    """The adapter's modules in the model's layers that `factors` does not cover."""
    return _rescale(read_tensors(Path(source)), load_file(factors))


def apply(source: str, target: str, factors: str | None) -> None:
    tensors = read_tensors(Path(source))
    if factors and (left := _rescale(tensors, load_file(factors))):
        raise Refusal(f"its {left[0]} cannot be rescaled. Use a variant that okazu quantizes.")
    has_tokenizer = Path(source, "tokenizer.json").exists()
    for file in Path(source).glob("*.json" if has_tokenizer else "adapter_config.json"):
        if file.name != "okazu.json":
            shutil.copy(file, target)
    write_tensors(tensors, Path(target))


def _rescale(tensors: Tensors, factors: Tensors) -> list[str]:
    """In place. Return the modules that needed factors and had none."""
    left = set()
    for key, tensor in tensors.items():
        module = module_of(key)
        if (factor := factors.get(tail(module) + key.partition(module)[2])) is not None:
            tensors[key] = tensor.float() * factor
        elif is_text(module) and _IN_A_LAYER.search(key):
            left.add(module)
    return sorted(left)


def _modules(folder: Path) -> dict[str, Tensors]:
    """The tensors of each module in the text model's layers, under their names in the files."""
    modules: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in stored_tensors(folder).items():
        if is_text(key) and _IN_A_LAYER.search(key):
            modules[tail(key.rpartition(".")[0])][key] = tensor
    return dict(modules)


def _weight(module: Tensors) -> Any:
    return next((tensor for key, tensor in module.items() if key.endswith(".weight")), None)


def _unpacker(variant: Path) -> Callable[[Tensors], Tensors]:
    """What gives a module's weight in floats."""
    config = read_json(variant / "config.json")["quantization_config"]
    if config["quant_method"] != "awq":
        dequantizer = converters.CompressedTensorsDequantizer(str(variant), dtype=torch.float32)
        return lambda module: dict(dequantizer.process(module))
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    repacker = converters.AutoAWQConverter.from_autoawq_config(config | {"version": layout})
    (scheme,) = repacker.update_config(None).config_groups.values()

    def unpack(module: Tensors) -> Tensors:
        state = {key.rpartition(".")[2]: each for key, each in repacker.process(module).items()}
        if "weight_packed" in state:
            state = PackedQuantizationCompressor.decompress(state, scheme)
        return {f".{key}": tensor for key, tensor in state.items()}

    return unpack


def _fit(old: Any, new: Any) -> tuple[Any, Any] | None:
    """By alternating least squares: a column of the rows' factors, and a row of the columns'."""
    if new is None or new.shape != old.shape or new.itemsize == 1:  # It is still packed.
        return None
    old, new = old.float(), new.float()
    products, squares, columns = old * new, old.square(), torch.ones(1, old.shape[1])
    for _ in range(_ROUNDS):
        rows = (products @ columns.T / (squares @ columns.T.square())).nan_to_num(1)
        columns = (rows.T @ products / (rows.T.square() @ squares)).nan_to_num(1)
    is_explained = (new - rows * old * columns).norm() <= _MOST_UNEXPLAINED * new.norm()
    return (rows, columns) if is_explained else None
