"""From a declaration to a started process, with NVML replaced and a stand-in for each engine."""

import shutil
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from okazu.cli import main
from okazu.engines.installs.environments import TRAINING
from okazu.errors import OkazuError
from okazu.generation import GenerationRequest, RequestError
from okazu.host.hardware import Hardware
from okazu.prepare.job_runner import JobRunner
from okazu.runner.opening import open_runner
from okazu.settings import load_settings
from tests.engines.sizes import GIB
from tests.harness.nvml import A100, B200, L4, MIB, T4, V100


@pytest.mark.parametrize("card", [T4, A100, B200], ids=["T4", "A100", "B200"])
def test_an_idle_gpu_runs_vllm_with_nothing_that_needs_nvcc(machine, card):
    machine.has(card)
    machine.declare()
    machine.serve()
    vllm = machine.started()
    assert (vllm.devices, vllm.env["CUDA_DEVICE_ORDER"], vllm.share) == ("0", "PCI_BUS_ID", 0.9)
    assert vllm.env["VLLM_USE_FLASHINFER_SAMPLER"] == vllm.env["VLLM_USE_DEEP_GEMM"] == "0"
    assert (vllm.flags["--gdn-prefill-backend"], vllm.flags["--dtype"]) == ("triton", "auto")
    assert "--language-model-only" in vllm.flags


def test_a_user_with_a_toolkit_can_turn_those_kernels_on(machine, monkeypatch):
    machine.has(B200)
    machine.declare()
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    machine.serve()
    assert machine.started().env["VLLM_USE_DEEP_GEMM"] == "1"


def test_a_gpu_in_use_is_asked_only_for_what_is_free(machine):
    machine.has(L4 | {"used": 3072})
    machine.declare()
    machine.serve()
    free = (L4["mib"] - 3072 - 500) * MIB
    assert free - 1.5 * GIB < machine.started().share * L4["mib"] * MIB <= free - GIB


def test_two_models_get_a_gpu_each(machine):
    machine.has(A100, A100)
    machine.declare("a")
    machine.declare("b")
    machine.serve()
    a, b = machine.started("a"), machine.started("b")
    assert ({a.devices, b.devices}, a.share, b.share) == ({"0", "1"}, 0.9, 0.9)


def test_two_models_on_one_gpu_divide_it(machine):
    machine.has(A100)
    machine.declare("a", "slots: 16")
    machine.declare("b")
    machine.serve()
    a, b = machine.started("a"), machine.started("b")
    assert (a.devices, b.devices) == ("0", "0")
    assert a.share > b.share and 0.88 <= a.share + b.share <= 0.9


@pytest.mark.parametrize("text", ["tensor_parallel: 2", "engine_args: --pipeline-parallel-size 2"])
def test_a_model_over_two_gpus_gets_the_two_with_most_room(machine, text):
    machine.has(A100, A100 | {"used": 60000}, A100 | {"used": 10000})
    machine.declare(text=text)
    machine.serve()
    assert (machine.started().devices, machine.started().share) == ("0,2", 0.85)


def test_an_old_gpu_beside_a_new_one_is_left_out(machine):
    machine.has(V100 | {"mib": 32768}, T4)
    machine.declare()
    machine.serve()
    assert machine.started().devices == "1"


def test_a_mig_slice_is_sized_by_its_own_memory(machine):
    machine.has(A100 | {"slices": {3: 9728}})
    machine.declare()
    machine.serve()
    assert (machine.started().devices, machine.started().share) == ("0", 0.89)


def test_the_context_is_the_one_that_vllm_shortened_it_to(machine):
    machine.has(T4)
    machine.has_cache(5000)
    machine.declare()
    runner = machine.serve()
    assert runner.supervisors["m"].context == 5000
    with pytest.raises(RequestError, match="the context holds 5000"):
        runner.submit(runner.routes.find("m"), [GenerationRequest((1,) * 5000)])


def test_a_context_too_short_to_be_of_use_is_served_only_if_declared(machine):
    machine.has(T4)
    machine.has_cache(300)
    machine.declare()
    with pytest.raises(OkazuError, match=r"only 300 tokens.*set context_length"):
        machine.serve()
    (machine.project / "models/m.yaml").write_text("source: ./m\ncontext_length: 300")
    assert machine.serve().supervisors["m"].context == 300


def without_compiler(machine):
    (machine.tools / "gcc").unlink()


def without_headers(machine):
    (machine.tools.parent / "Python.h").unlink()


def with_a_full_disk(machine):
    shutil.rmtree(machine.vllm.parent)
    machine.patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4 * 10**9))


OBSTACLES = {
    "V100": (V100, {}, None, "Tesla V100-SXM2-16GB has compute capability 7.0, and CUDA 13 needs"),
    "535": (L4, {"driver": "535.183.01"}, None, "535.183.01, and CUDA 13 needs 580 or newer"),
    "compiler": (L4, {}, without_compiler, "no C compiler (gcc or clang)"),
    "headers": (L4, {}, without_headers, "no Python.h"),
    "disk": (L4, {}, with_a_full_disk, "the install needs 9.0 GB"),
    "busy": (L4 | {"used": 21000}, {}, None, "may use only 534.8 MB. Stop what else is on the GPU"),
}


@pytest.fixture(params=OBSTACLES)
def cause(request, machine):
    card, options, change, cause = OBSTACLES[request.param]
    machine.has(card, **options)
    if change:
        change(machine)
    return cause


def test_where_vllm_cannot_run_another_engine_serves_and_one_line_says_why(machine, cause, capsys):
    machine.declare()
    assert machine.serve().supervisors["m"].engine_name == "llamacpp"
    [line] = [line for line in capsys.readouterr().err.splitlines() if "vllm" in line]
    assert line.startswith("Warning: models/m.yaml: llamacpp is used, because vllm cannot run here")
    assert cause in line
    assert line.removeprefix("Warning: models/m.yaml: ") in machine.doctor().output


def test_a_named_vllm_that_cannot_run_is_refused_before_any_import(machine, cause, capsys):
    machine.declare(text="engine: vllm")
    with pytest.raises(OkazuError, match="name no engine, and llamacpp runs it") as refusal:
        machine.serve()
    assert cause in str(refusal.value)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "needed"), [("bfloat16", "17.2"), ("float32", "33.3")])
def test_weights_too_large_for_the_gpu_are_refused_by_their_listed_size(machine, dtype, needed):
    machine.has(T4)
    machine.declare(text=f"engine: vllm\ndtype: {dtype}", size=15 * GIB)
    with pytest.raises(OkazuError, match=f"needs {needed} GB .* may use only 14.5 GB"):
        machine.serve()


def test_a_busy_gpu_changes_the_engine_of_a_start_and_not_of_prepare(machine):
    machine.has(L4 | {"used": 21000})
    machine.declare()
    assert machine.doctor().exit_code == 0
    assert "prepared for vllm" in CliRunner().invoke(main, ["prepare"]).output
    assert machine.serve().supervisors["m"].engine_name == "llamacpp"
    machine.has(L4)
    assert machine.serve().supervisors["m"].engine_name == "vllm"


def test_a_users_own_vllm_may_be_built_for_an_older_driver(machine, monkeypatch):
    machine.has(V100, driver="535.183.01")
    machine.declare()
    monkeypatch.setenv("OKAZU_VLLM_PYTHON", str(machine.vllm / "python"))
    machine.serve()
    assert machine.started().devices == "0"


def test_a_lock_from_another_machine_is_refused_before_vllm_is_installed(machine):
    machine.has(A100)
    machine.declare()
    locked = machine.serve().table.lock
    machine.has(A100, driver="535.183.01")
    with pytest.raises(OkazuError, match=r"m: vllm cannot run here: .* Update the driver"):
        open_runner(locked, load_settings())


@pytest.mark.parametrize(
    ("cards", "text", "message"),
    [
        ([T4], "dtype: bfloat16", "Tesla T4 has no bfloat16"),
        ([T4], "tensor_parallel: 2", r"1 GPU\(s\) are visible"),
        ([A100 | {"slices": {0: 9728}}] * 2, "tensor_parallel: 2", "MIG slices cannot work"),
    ],
)
def test_an_option_that_these_gpus_cannot_follow_is_refused(machine, cards, text, message):
    machine.has(*cards)
    machine.declare(text=text)
    with pytest.raises(OkazuError, match=message):
        machine.serve()


def test_pytorch_jobs_are_kept_from_a_gpu_that_pytorch_cannot_use(machine):

    machine.has(V100)
    hardware = Hardware.detect()
    assert TRAINING.on(hardware).cpu_torch
    assert not JobRunner(load_settings(), hardware).gpus("training")
