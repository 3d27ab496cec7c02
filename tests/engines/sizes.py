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


ATTENTION = tuple(f"self_attn.{each}_proj" for each in "qkvo")
ALL_LINEAR = (*ATTENTION, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
ON_EXPERTS = (*ATTENTION, "mlp.experts.0.gate_proj", "mlp.experts.0.down_proj")


def config(architecture, gigabytes, hidden, inner, layers, heads, cached, context, vocabulary):
    return {
        "architectures": [architecture],
        "weights_size": int(gigabytes * 1e9),
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": cached,
        "head_dim": 128,
        "max_position_embeddings": context,
        "vocab_size": vocabulary,
    }


LLAMA_8B = config("LlamaForCausalLM", 16.06, 4096, 14336, 32, 32, 8, 131072, 128256)
QWEN3_8B = config("Qwen3ForCausalLM", 16.38, 4096, 12288, 36, 32, 8, 40960, 151936)
QWEN3_30B = config("Qwen3MoeForCausalLM", 61.06, 2048, 6144, 48, 32, 4, 40960, 151936)
QWEN3_30B |= {"num_experts": 128, "moe_intermediate_size": 768}
GEMMA3_1B = config("Gemma3ForCausalLM", 2.0, 1152, 6912, 26, 4, 1, 32768, 262144)
QWEN35_9B = config("Qwen3_5ForConditionalGeneration", 19.3, 4096, 12288, 32, 16, 4, 262144, 248320)
QWEN35_9B |= {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vision_config": {},
    "tensors": {"model.visual.blocks.0.weight": 912 * 10**6, "mtp.layers.0.weight": 487 * 10**6},
}


def facts_of(config):
    weight_type = config.get("weight_type", "bfloat16")
    return ModelFacts(
        format="transformers",
        architecture=config["architectures"][0],
        weight_type=weight_type,
        quantized=weight_type != "bfloat16",
        experts=config.get("num_experts") or config.get("num_local_experts"),
        hidden_size=config["hidden_size"],
        layers=config["num_hidden_layers"],
        kv_width=2 * config["head_dim"] * config["num_key_value_heads"],
        context_length=config["max_position_embeddings"],
        vocab_size=config["vocab_size"],
    )


def adapter(index, rank, modules=ALL_LINEAR):
    names = frozenset("experts" if "experts" in m else m.rpartition(".")[2] for m in modules)
    return ServedAdapter(
        f"lora{index}", f"v{index}", Path(f"/store/lora{index}"), rank, modules=names
    )


def model(ranks=(), template=None, **options):
    facts = facts_of(LLAMA_8B).model_copy(update={"chat_template": template})
    adapters = tuple(adapter(*pair) for pair in enumerate(ranks))
    served = "m", Path("/store/m"), 15 * GIB, facts, EngineOptions(**options), adapters
    return ServedModel(*served, config=LLAMA_8B)
