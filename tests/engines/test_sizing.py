from dataclasses import replace

import gguf
import pytest

from okazu.engines import llamacpp, vllm
from okazu.engines.sizing import sequence_bytes
from okazu.errors import OkazuError
from okazu.prepare.cache_layout import layout_of_config
from okazu.prepare.sources.gguf_file import GgufFile
from okazu.store.lock import CacheLayout
from tests.engines.sizes import CPU, GIB, GPUS, SOCKET, model
from tests.harness.stubs import finish

GEMMA = CacheLayout(full_layers=4, sliding_layers=20, window=1024)
# A layer keeps 32 matrices of 128 by 128, and three inputs of 8,192 values, all in float32.
HYBRID = CacheLayout(full_layers=6, state_bytes=18 * (32 * 128 * 128 + 3 * 8192) * 4)
DELTA_NET = {
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        ({"model_type": "llama"}, None),
        ({"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False}, None),
        ({"model_type": "gemma3_text", "sliding_window": 1024}, GEMMA),
        ({"layer_types": [*["sliding_attention"] * 5, "full"] * 4, "sliding_window": 1024}, GEMMA),
        (DELTA_NET, HYBRID),
        (DELTA_NET | {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 6}, HYBRID),
    ],
)
def test_a_config_tells_what_each_layer_caches(config, layout):
    assert layout_of_config(config, 24) == layout


SSM = {"ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.conv_kernel": 4}


@pytest.mark.parametrize(
    ("family", "keys", "layout"),
    [
        ("llama", {}, None),
        ("gemma3", {"attention.sliding_window": 1024}, GEMMA),
        (
            "qwen35",
            SSM | {"full_attention_interval": 4},
            HYBRID,
        ),
    ],
)
def test_a_gguf_file_tells_the_same(tmp_path, family, keys, layout):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", family)
    for key, number in {"block_count": 24, "attention.head_count_kv": 4, **keys}.items():
        writer.add_uint32(f"{family}.{key}", number)
    finish(writer)
    assert GgufFile(tmp_path / "m.gguf").cache_layout() == layout


def test_a_sliding_layer_stops_growing_past_its_window():
    windowed, token = replace(model(), cache_layout=GEMMA), 2 * model().facts.kv_width
    assert sequence_bytes(windowed, 1000) == 24 * 1000 * token
    assert sequence_bytes(windowed, 9000) - sequence_bytes(windowed, 8000) == 4 * 1000 * token


def test_a_7b_model_in_4_bits_gets_a_long_context_on_a_large_cpu_machine():
    facts = model().facts.model_copy(update={"layers": 28, "kv_width": 1024})
    qwen = replace(model(), facts=facts, size=4_700_000_000)
    launch = llamacpp.launch(qwen, CPU, SOCKET)
    assert launch.context >= 16384 and launch.capacity.slots >= 16
    assert launch.capacity.slots * sequence_bytes(qwen, launch.context) < CPU.memory / 3


def test_a_hybrid_model_gets_no_more_slots_than_its_states_fit():
    one = replace(GPUS, gpus=(replace(GPUS.gpus[0], memory=24 * GIB, free=21 * GIB),))
    assert vllm.launch(model(), one, SOCKET).capacity.sequences == 256
    slots = vllm.launch(replace(model(), cache_layout=HYBRID), one, SOCKET).capacity.sequences
    assert slots >= 16 and slots * HYBRID.state_bytes < 21 * GIB - model().size


def test_bitsandbytes_weights_are_not_split_by_tensor():
    split = model(tensor_parallel=2)
    split = replace(split, facts=split.facts.model_copy(update={"weight_type": "bnb-nf4"}))
    with pytest.raises(OkazuError, match="--pipeline-parallel-size 2"):
        vllm.launch(split, GPUS, SOCKET)
