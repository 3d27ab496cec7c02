"""The plan's figures for adapters and cache, against those of vLLM itself."""

import json
from dataclasses import replace

import pytest

from okazu.engines import vllm
from okazu.engines.sizing import GIB, sequence_bytes
from okazu.engines.vllm.places import _MODULES, KNOWN_ARCHITECTURES, WITH_ENDS, Place
from okazu.engines.vllm.session import cached_sequences
from okazu.host.child import OFFLINE
from okazu.host.hardware import Hardware
from okazu.project.start import ready_to_serve
from okazu.runner.opening import open_runner
from okazu.settings import load_settings
from okazu.store.lock import CacheLayout
from tests.engines.sizes import config, facts_of, model
from tests.harness.families import CASES, WITH_IMAGES
from tests.harness.processes import run
from tests.harness.projects import ROOT, append

pytestmark = pytest.mark.suite("vllm")
PLACES, RANK = 3, 16
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
EXPERTS |= {"norm_topk_prob": True}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 320}
HYBRID, SEEING = CASES["qwen35"].config, WITH_IMAGES["qwenvl"].config
TYPES = {
    "Gemma2ForCausalLM": ("gemma2", {}),
    "Gemma3ForCausalLM": ("gemma3_text", {}),
    "Gemma3ForConditionalGeneration": ("gemma3", {}),
    "GptOssForCausalLM": ("gpt_oss", CASES["gptoss"].config),
    "LlamaForCausalLM": ("llama", {}),
    "Mistral3ForConditionalGeneration": ("mistral3", {}),
    "MistralForCausalLM": ("mistral", {}),
    "Phi3ForCausalLM": ("phi3", {"head_dim": 64, "pad_token_id": 0}),
    "Qwen2ForCausalLM": ("qwen2", {"head_dim": 64}),
    "Qwen2MoeForCausalLM": ("qwen2_moe", SHARED | {"head_dim": 64}),
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", HYBRID),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", HYBRID | SHARED),
    "Qwen3ForCausalLM": ("qwen3", {}),
    "Qwen3MoeForCausalLM": ("qwen3_moe", EXPERTS),
    "Qwen3VLForConditionalGeneration": ("qwen3_vl", SEEING | {"head_dim": 32}),
    "Qwen3VLMoeForConditionalGeneration": ("qwen3_vl_moe", SEEING | EXPERTS | {"head_dim": 32}),
}
ENDS = frozenset({"embed_tokens", "lm_head"})
KINDS = {"attention": {"qkv_proj", "o_proj"}, "named": set(_MODULES) - ENDS, "all": None}


def text_config(architecture):
    return config(architecture, 0, 256, 448, 2, 4, 2, 1024, 1024) | TYPES[architecture][1]


@pytest.fixture(scope="module")
def allocated(tmp_path_factory):
    cases = {}
    for architecture in KNOWN_ARCHITECTURES:
        values, kind = text_config(architecture), TYPES[architecture][0]
        if architecture.endswith("ConditionalGeneration"):
            text = values | {"architectures": None}
            values = {"architectures": [architecture], "text_config": text}
            text |= {"model_type": "mistral"} if kind == "mistral3" else {}
        folder = tmp_path_factory.mktemp(architecture)
        (folder / "config.json").write_text(json.dumps(values | {"model_type": kind}))
        given = {"model": str(folder), "dtype": "bfloat16", "max_model_len": 64}
        given |= {"skip_tokenizer_init": True, "language_model_only": True, "enforce_eager": True}
        given |= {"enable_lora": True, "max_loras": PLACES, "max_lora_rank": RANK}
        for name, modules in KINDS.items():
            cases[f"{architecture} {name}"] = given | {
                "lora_target_modules": modules and [*modules]
            }
    python = vllm.install(load_settings(), Hardware.detect())
    env = OFFLINE | {"VLLM_NO_USAGE_STATS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "TORCH_COMPILE_DISABLE": 1}
    script = ROOT / "tests/harness/vllm_places.py"
    printed = run(None, python, "-P", script, stdin=json.dumps(cases), **env).stdout
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("architecture", KNOWN_ARCHITECTURES)
def test_places_take_what_the_plan_says(allocated, architecture):
    values = text_config(architecture)
    served = replace(model(), facts=facts_of(values), config=values)
    if "linear_num_value_heads" in values:
        served = replace(served, cache_layout=CacheLayout(full_layers=1))
    for name, modules in KINDS.items():
        planned = PLACES * Place(RANK, modules and frozenset(modules)).size(served, 2)
        real = allocated[f"{architecture} {name}"]["bytes"]
        # With no names, the plan counts the embeddings too, which not every family adapts.
        unsure = PLACES * Place(RANK, ENDS).size(served, 2)
        assert planned - real in ([0] if modules else [0, unsure]), name


@pytest.mark.parametrize("architecture", KNOWN_ARCHITECTURES)
def test_our_names_leave_out_no_linear_layer_that_vllm_adapts(allocated, architecture):
    named, every = (allocated[f"{architecture} {kind}"]["modules"] for kind in ("named", "all"))
    assert set(every) - set(named) <= {"embed_tokens", "embedding", "lm_head", "conv1d"}
    assert architecture not in WITH_ENDS or set(every) >= ENDS


@pytest.mark.anyio
async def test_the_cache_that_vllm_reports_is_the_memory_that_it_was_given(project, monkeypatch):
    def with_statistics(*arguments):
        launch = vllm.launch(*arguments)
        return replace(launch, args=[each for each in launch.args if each != "--disable-log-stats"])

    engines = {"vllm": replace(vllm.ENGINE, launch=with_statistics)}
    monkeypatch.setattr("okazu.runner.supervisor.ENGINES", engines)
    append(project / "models/smollm2.yaml", "dtype: float32")
    settings = load_settings(engine="vllm", models="smollm2")
    async with open_runner(ready_to_serve(project, settings), settings).running() as runner:
        supervisor = runner.supervisors["smollm2"]
        held = cached_sequences(await supervisor.session.wire.text("/metrics"))
    given = int(supervisor._plan.launch.env["VLLM_CPU_KVCACHE_SPACE"]) * GIB
    each = sequence_bytes(supervisor.model, supervisor.context, 4)
    assert held * each == pytest.approx(given, rel=0.02)
