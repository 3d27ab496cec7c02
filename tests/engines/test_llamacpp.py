import json
import platform
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest

from okazu.engines import llamacpp, transformers
from okazu.engines.installs.folders import filled
from okazu.engines.installs.llamacpp_build import build_folder, build_here
from okazu.engines.sizing import cache_plan
from okazu.engines.slots import Slots
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from tests.engines.sizes import CPU, GIB, GPUS, SOCKET, model
from tests.harness.processes import run, serving
from tests.harness.projects import CRON, CRON_PROMPT, TICKET, TICKET_PROMPT, append
from tests.harness.tools import program


@pytest.mark.parametrize("variant", ["smollm2-q8", "smollm2-q4"])
def test_a_quantized_variant_keeps_the_base_and_each_adapter_apart(project, variant):
    append(project / f"models/{variant}.yaml", "mlock: true\ngpu_layers: 0")
    with serving(project, variant) as server:
        assert server.answer("cron", CRON_PROMPT) == CRON
        assert json.loads(server.answer(f"{variant}:support", TICKET_PROMPT)) == TICKET
        assert CRON not in server.answer(variant, CRON_PROMPT)
        assert "category" not in server.answer(variant, TICKET_PROMPT)
        assert f"/{variant}/" in " ".join(server.engine().cmdline())


def test_declared_options_reach_the_command():
    options = {"threads": 3, "slots": 2, "context_length": 1024, "gpu_layers": 20, "mlock": True}
    command = " ".join(llamacpp.launch(model(**options), CPU, SOCKET).args)
    for flag in (
        "--threads 3",
        "--parallel 2",
        "--ctx-size 2048",
        "--gpu-layers 20",
        "--load-mode mlock",
    ):
        assert flag in command


def test_on_a_cpu_a_long_prompt_is_read_in_slices_between_the_steps_of_other_answers():
    on_cpu, on_gpu = (llamacpp.launch(model(slots=8), each, SOCKET).args for each in (CPU, GPUS))
    assert "--batch-size 136 " in " ".join(on_cpu) and "--batch-size" not in on_gpu


@pytest.mark.parametrize("memory", [16, 18, 24, 64, 512])
def test_the_cache_fits_beside_the_weights(memory):
    plan = cache_plan(model(), replace(CPU, memory=memory * GIB), None, value_bytes=2)
    assert plan.size == plan.slots * plan.context * 128 * 1024
    assert plan.size + 15 * GIB < memory * GIB
    assert plan.context >= 4096


def test_a_model_too_large_for_the_memory_is_refused_with_the_figures():
    with pytest.raises(OkazuError, match=r"needs 16\.1 GB for weights.*only 8\.6 GB.*quantized"):
        llamacpp.launch(model(), replace(CPU, memory=8 * GIB), SOCKET)


def test_weights_that_stay_on_the_host_or_are_widened_must_fit_there():
    with pytest.raises(OkazuError, match="may use only"):
        llamacpp.launch(model(gpu_layers=0), replace(GPUS, memory=8 * GIB), SOCKET)
    with pytest.raises(OkazuError, match=r"needs 32\.2 GB"):
        transformers.launch(model(), replace(CPU, memory=24 * GIB), SOCKET)


def test_a_small_model_beside_a_large_one_has_room_for_vllm_itself():
    small = replace(model(slots=1, context_length=512), size=GIB // 4)
    large, little = (ENGINES["vllm"].wanted_memory(each) for each in (model(), small))
    assert little / (large + little) * 24 > 2.25


def test_busy_slots_stay_next_to_each_other():
    slots = Slots(8)
    for size in (3, 2, 4, 5, 8, 1, 6):
        with ExitStack() as batch:
            taken = sorted(batch.enter_context(slots.taken(size, b"")) for _ in range(size))
        assert taken == list(range(taken[0], taken[0] + size))


def test_a_conversation_returns_to_the_slot_that_caches_it():
    slots, first, second = Slots(4), b"a" * 600, b"b" * 600

    def slot_of(adapter, prompt):
        with slots.taken(adapter, prompt) as slot:
            return slot

    homes = slot_of(1, first), slot_of(1, second)
    assert slot_of(2, first) not in homes
    assert (slot_of(1, first + b"more"), slot_of(1, second + b"more")) == homes


@pytest.mark.suite("asan")
def test_the_matrix_kernel_is_built_to_prefetch_on_x86(tmp_path):
    """CMake says nothing when an option's source file has moved. The wheel has no symbols."""
    machine = load_settings(), Hardware.detect()
    built = filled(build_folder(*machine), partial(build_here, *machine)) / "llama-server"
    functions = run(tmp_path, program("objdump"), "-d", built).stdout.split("\n\n")
    kernels = [each for each in functions if "gemm4xN" in each.partition("\n")[0]]
    assert any("prefetch" in each for each in kernels) == (platform.machine() == "x86_64")


def test_with_speculation_the_answer_is_the_same_and_every_token_has_its_logprob(project):
    spec = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4"
    append(project / "models/smollm2-q8.yaml", f"engine_args: {spec}")
    passage = " The red fox ran over the old bridge, and then it slept under a tall green tree."
    fields = {"model": "smollm2-q8", "temperature": 0, "max_tokens": 12}
    with serving(project, "smollm2-q8") as server:
        plain, scored = (
            server.client.completions.create(prompt=passage * 2 + " The red", **fields, **more)
            for more in ({}, {"logprobs": 1})
        )
    assert plain.choices[0].text == scored.choices[0].text
    assert " The red" + plain.choices[0].text in passage
    assert len(scored.choices[0].logprobs.token_logprobs) == 12
