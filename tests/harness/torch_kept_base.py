"""The reference on a kept base, against fresh loads: `torch_kept_base.py JOBS BASE ADAPTER...`."""

import gc
import importlib
import json
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
from peft import PeftModel

jobs, base, *adapters = sys.argv[1:]
package = sys.modules.setdefault("jobs", ModuleType("jobs"))
package.__path__ = [jobs]
exec(Path(jobs, "__init__.py").read_text(), vars(package))
reference, kept = (importlib.import_module(f"jobs.{each}") for each in ("reference", "kept_base"))
TOKENS = [1, 40, 9531, 300, 7, 4000, 99, 12]


def fresh(weights, trusted, dtype, adapter):
    model = kept.load_model(weights, trusted, dtype)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def measured(adapter):
    asks = [{"tokens": TOKENS, "start": 2, "ids": [list(range(20))] * 6}]
    scales = [0, 0.5, 1] if adapter else [1]
    try:
        return reference.measure(base, False, "float32", adapter or None, scales, asks, [TOKENS], 4)
    except (RuntimeError, ValueError) as error:
        return type(error).__name__


def tensors():
    return sum(isinstance(each, torch.nn.Parameter) for each in gc.get_objects())


with patch.object(reference, "adapted", fresh):
    expected = [measured(adapter) for adapter in adapters]
kept._kept.clear()
found = []
with patch.object(kept, "load_model", wraps=kept.load_model) as loads:
    for adapter, alone in zip(adapters, expected, strict=True):
        result = measured(adapter)
        outcome = {"same": result == alone, "failed": isinstance(result, str)}
        found.append(outcome | {"loads": loads.call_count, "tensors": tensors()})
print(json.dumps(found))
