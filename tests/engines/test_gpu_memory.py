"""How a GPU is filled: well-known models on simulated cards, through the real launch path."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from okazu.engines.vllm.memory import LEAST_CONTEXT, gpu_plan
from okazu.errors import OkazuError
from okazu.generation import GenerationRequest, RequestError, Sampling
from tests.engines.sizes import (
    ATTENTION,
    GEMMA3_1B,
    GIB,
    GPUS,
    ON_EXPERTS,
    QWEN3_8B,
    QWEN3_30B,
    QWEN35_9B,
    adapter,
    model,
)
from tests.harness.nvml import A100, B200, H100, L4, T4
from tests.harness.projects import ROOT

SLOW = 7
"""A prompt that starts with this token waits while the file `reading` is there."""


def reported(machine):
    [report] = json.loads(machine.okazu("doctor", "--json").stdout)["models"]
    return report


def submit(runner, name, tokens, most=None, **sampling):
    request = GenerationRequest((SLOW,) * tokens, Sampling(max_tokens=most, **sampling))
    return runner.submit(runner.routes.find(name), [request])


async def running_at_once(machine, runner, requests):
    (machine.vllm / "reading").touch()
    sent = [submit(runner, *request) for request in requests]
    admission = runner.supervisors["m"].admission
    count = len(admission._running)
    (machine.vllm / "reading").unlink()
    await asyncio.gather(*(each.whole() for each in sent))
    return count


def test_adapters_of_a_high_rank_leave_a_small_card_its_cache(machine):
    machine.has(L4)
    machine.declare(**QWEN3_8B)
    for index in range(8):
        machine.adapter(f"a{index}", rank=64)
    machine.serve()
    flags, report = machine.started().flags, reported(machine)
    assert (flags["--max-loras"], flags["--max-lora-rank"]) == ("3", "64")
    assert (report["batch_adapters"], report["rank"], report["slots"]) == (3, 64, 7)
    assert 14_000 < report["context_length"] < 15_000
    assert "3 adapter(s) in a batch, up to rank 64" in machine.doctor().output


def test_adapters_on_attention_take_no_room_in_the_experts(machine):
    machine.has(H100)
    machine.declare(**QWEN3_30B)
    for index in range(8):
        machine.adapter(f"a{index}", modules=ATTENTION)
    machine.serve()
    assert machine.started().modules == {"qkv_proj", "o_proj"}
    slots = reported(machine)["slots"]
    assert machine.started().flags["--max-loras"] == "8" and slots > 60

    machine.adapter("experts", modules=ON_EXPERTS)
    machine.serve()
    assert machine.started().modules == {"qkv_proj", "o_proj", "experts"}
    assert machine.started().flags["--max-loras"] == "2"
    assert 2 / 3 * slots <= reported(machine)["slots"] < slots


@pytest.mark.parametrize(
    ("architecture", "modules"),
    [("Lfm2ForCausalLM", ATTENTION), ("Qwen3ForCausalLM", (*ATTENTION, "conv1d"))],
)
def test_no_module_is_left_out_whose_name_in_vllm_is_not_known(machine, architecture, modules):
    machine.has(H100)
    machine.declare(**QWEN3_8B | {"architectures": [architecture]})
    machine.adapter("a", modules=modules)
    machine.serve()
    assert "--enable-lora" in machine.started().flags and not machine.started().modules


def test_an_adapter_that_leaves_no_context_is_refused_with_the_figures(machine):
    machine.has(L4)
    machine.declare(**QWEN3_8B | {"weights_size": 18 * GIB})
    machine.adapter("a", rank=256)
    with pytest.raises(
        OkazuError, match=r"1\.4 GB for adapters and 604\.0 MB for a context of 4096"
    ):
        machine.serve()
    assert machine.doctor().exit_code == 1


@given(
    gib=st.integers(14, 180),
    ranks=st.lists(st.sampled_from([4, 16, 64, 256]), max_size=32),
    room=st.sampled_from([0, 32]),
    context=st.sampled_from([None, 512, 32768]),
)
def test_a_plan_never_gives_out_more_than_there_is(gib, ranks, room, context):
    served = replace(model(ranks, context_length=context), room=room)
    try:
        plan = gpu_plan(served, [replace(GPUS.gpus[0], free=gib * GIB)])
    except OkazuError:
        assert gib < 22
        return
    for_places = plan.places * plan.place.size(served, 2) if plan.place else 0
    assert served.size + GIB + for_places + plan.cache <= gib * GIB
    assert plan.context >= (context or LEAST_CONTEXT) and plan.context * 2**17 <= plan.cache
    assert all(plan.places and plan.place.holds(adapter) for adapter in served.adapters)


@pytest.mark.anyio
async def test_a_large_card_runs_all_the_users_of_twenty_adapters_at_once(machine):
    machine.has(H100)
    machine.has_cache(350_000)
    machine.declare(**QWEN3_8B)
    for index in range(20):
        machine.adapter(f"a{index}")
    async with machine.runner().running() as runner:
        users = [(f"a{index % 20}", 500) for index in range(64)]
        assert await running_at_once(machine, runner, users) == 64
    assert machine.started().flags["--max-loras"] == "20"


@pytest.mark.anyio
async def test_what_the_real_cache_cannot_hold_waits_in_our_queue(machine):
    machine.has(L4)
    machine.has_cache(17_000)
    machine.declare(**QWEN3_8B)
    runner = machine.runner()
    assert runner.supervisors["m"].capacity.slots == 10
    async with runner.running():
        assert runner.supervisors["m"].capacity.slots == 8
        assert await running_at_once(machine, runner, [("m", 1024, 1024)] * 30) == 8
        assert await running_at_once(machine, runner, [("m", 8000, 1)] * 4) == 2
        assert await running_at_once(machine, runner, [("m", 169, 1)] * 120) == 100


def test_declared_slots_stand(machine):
    machine.has(L4)
    machine.declare(text="slots: 40", **QWEN3_8B)
    assert machine.serve().supervisors["m"].capacity.sequences == 40
    assert machine.started().flags["--max-num-seqs"] == "40"


def test_a_hybrid_model_is_planned_without_the_encoder_that_is_not_loaded(machine):
    machine.has(L4)
    machine.declare(**QWEN35_9B)
    machine.serve()
    assert reported(machine)["slots"] == 9
    assert machine.started().flags["--max-num-seqs"] == "32"


def test_doctor_divides_a_gpu_among_the_models_that_a_start_serves(machine):
    machine.has(A100)
    for name in "ab":
        machine.declare(name, **QWEN3_8B)
    runner = machine.runner()
    reports = json.loads(machine.okazu("doctor", "--json").stdout)["models"]
    assert [r["slots"] for r in reports] == [s.capacity.slots for s in runner.supervisors.values()]


@pytest.mark.anyio
@pytest.mark.parametrize(("busy", "survives"), [(100, True), (0, False)])
async def test_a_long_prompt_is_no_hang_while_the_gpu_works(machine, busy, survives):
    machine.has(L4 | {"busy": busy})
    machine.declare()
    (machine.vllm / "reading").touch()
    async with machine.runner(hang_timeout=0.4).running() as runner:
        answer = asyncio.ensure_future(submit(runner, "m", 10).whole())
        await asyncio.wait([answer], timeout=1.5 if survives else 7)
        (machine.vllm / "reading").unlink()
        [outcome] = await asyncio.gather(answer, return_exceptions=True)
    assert isinstance(outcome, RequestError) != survives


@pytest.mark.anyio
async def test_more_stop_strings_than_vllm_takes_all_count(machine):
    machine.has(L4)
    machine.declare()
    async with machine.runner().running() as runner:
        [(answer, end)] = await submit(runner, "m", 10, stop=tuple("bcdea")).whole()
    assert (answer.text, end.reason) == ("", "stop")


@pytest.mark.parametrize(("card", "avoids"), [(B200, True), (H100, False)], ids=["B200", "H100"])
def test_int8_takes_the_kernel_that_the_card_has(machine, card, avoids):
    machine.has(card)
    machine.declare(**QWEN3_8B | {"weight_type": "w8a8"})
    machine.serve()
    disabled = machine.started().env.get("VLLM_DISABLED_KERNELS")
    assert (disabled == "CutlassInt8ScaledMMLinearKernel") == avoids


BNB_30B = QWEN3_30B | {"weight_type": "bnb-nf4", "weights_size": 17 * GIB}
FAILURES = {
    "Gemma on a T4": (T4, GEMMA3_1B, "", ATTENTION, "no other type on the Tesla T4"),
    "float32": (H100, QWEN3_8B, "dtype: float32", ATTENTION, "adapters take no float32"),
    "bitsandbytes": (H100, BNB_30B, "", ON_EXPERTS, "no adapter on experts in bitsandbytes"),
    "GPTQ": (T4, GEMMA3_1B | {"weight_type": "gptq-4bit"}, "", (), "gptq-4bit take no float32"),
    "mxfp4": (T4, GEMMA3_1B | {"weight_type": "mxfp4"}, "", (), "need bfloat16"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_what_vllm_would_fail_on_is_refused_before_it_starts(machine, case):
    card, config, text, modules, cause = FAILURES[case]
    machine.has(card)
    machine.declare(text=f"engine: vllm\n{text}", **config)
    if modules:
        machine.adapter("a", modules=modules)
    with pytest.raises(OkazuError, match=cause):
        machine.serve()
    assert not (machine.vllm / "m.jsonl").exists()


def test_gemma_on_a_t4_goes_to_another_engine_only_for_its_adapters(machine, capsys):
    machine.has(T4)
    machine.declare(**GEMMA3_1B)
    machine.serve(admin_key="k")
    assert "--enable-lora" not in machine.started().flags
    machine.adapter("a")
    assert machine.serve().supervisors["m"].engine_name == "llamacpp"
    assert "vllm cannot run here: its kernels for adapters" in capsys.readouterr().err


def test_bitsandbytes_experts_take_adapters_on_attention(machine):
    machine.has(H100)
    machine.declare(**BNB_30B)
    machine.adapter("a", modules=ATTENTION)
    machine.serve(admin_key="k")
    assert "qkv_proj" in machine.started().modules and "experts" not in machine.started().modules


@pytest.mark.suite("slow")
def test_deploy_plans_for_a_named_card_as_a_start_on_it_does(machine, tmp_path):
    machine.has(H100)
    machine.declare(**QWEN3_8B)
    machine.adapter("a", rank=64)
    (machine.project / "service.py").write_text((ROOT / "service.py").read_text())
    slots = machine.runner().supervisors["m"].capacity.slots
    assert machine.okazu("build").exit_code == 0

    def deployed(*options):
        return machine.okazu("deploy", "skypilot", "--out", str(tmp_path / "out"), *options).output

    assert "at once on the A100. For another card, give --gpu" in deployed()
    planned = re.search(
        r"runs (\d+) requests at once on the H100", deployed("--gpu", "nvidia-h100")
    )
    assert slots * 0.97 <= int(planned[1]) <= slots * 1.03
    assert "accelerators: H100:1" in (tmp_path / "out/task.yaml").read_text()
    assert re.search("On the T4: m: .* may use only", deployed("--gpu", "t4"))


@pytest.mark.parametrize(("card", "places"), [(H100, "32"), (L4, "9")], ids=["H100", "L4"])
def test_a_large_card_has_places_for_all_the_adapters_that_may_come(machine, card, places):
    machine.has(card)
    machine.declare(**QWEN3_8B)
    machine.adapter("a")
    machine.serve(admin_key="k")
    assert machine.started().flags["--max-loras"] == places


def test_an_earlier_version_that_vllm_could_not_take_stops_no_start():
    served = model([16], engine_args="--max-lora-rank 16")
    facts = served.facts.model_copy(update={"experts": 4, "weight_type": "bnb-nf4"})
    served = replace(served, facts=facts, later=(adapter(1, 64), adapter(2, 8, ON_EXPERTS)))
    place = gpu_plan(served, GPUS.gpus[:1]).place
    assert place.rank == 16 and "experts" not in place.modules
