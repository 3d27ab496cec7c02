"""An 8B model, and machines to plan it for."""

from pathlib import Path

from okazu.catalog.declarations import EngineOptions
from okazu.engines.contract import ServedAdapter, ServedModel
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.store.manifest import ModelFacts

GIB = 2**30
SOCKET = Path("/run/okazu/engine.sock")
CPU = Hardware(cores=(0, 1, 2, 3), memory=64 * GIB, cpu_flags=frozenset({"avx2"}))
GPUS = Hardware(
    CPU.cores,
    CPU.memory,
    CPU.cpu_flags,
    tuple(Gpu("H100", 80 * GIB, 72 * GIB, (9, 0), str(index)) for index in range(2)),
)


def model(ranks=(), template=None, **options):
    facts = ModelFacts(
        format="transformers",
        architecture="LlamaForCausalLM",
        weight_type="bfloat16",
        hidden_size=4096,
        layers=32,
        kv_width=2048,
        context_length=131072,
        vocab_size=128256,
        chat_template=template,
    )
    adapters = tuple(
        ServedAdapter(f"lora{index}", f"v{index}", Path(f"/store/lora{index}"), rank)
        for index, rank in enumerate(ranks)
    )
    return ServedModel("m", Path("/store/m"), 15 * GIB, facts, EngineOptions(**options), adapters)
