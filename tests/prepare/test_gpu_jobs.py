"""From a command to a job's process, with NVML replaced and a stand-in for PyTorch's Python."""

import json
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from okazu.catalog.declarations import EngineOptions
from okazu.engines.installs.environments import TOOLS, TRAINING, TRANSFORMERS
from okazu.engines.installs.folders import filled
from okazu.errors import OkazuError
from okazu.prepare.context import open_context
from okazu.settings import load_settings
from okazu.store.entries import Entry, Store
from okazu.verify.reference import Reference
from tests.engines.sizes import model
from tests.harness import nvml
from tests.harness.commands import okazu
from tests.harness.nvml import A100, H100, L4, T4
from tests.harness.projects import declare
from tests.harness.stubs import unread_checkpoint
from tests.harness.training import write_records

NO_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
TRAIN = ("train", "data.csv")
GPTQ, NF4 = (("add", "m", "--quantize", each) for each in ("gptq-4bit", "bnb-nf4"))


def serving(card):
    return card | {"used": int(0.88 * card["mib"])}


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.patch = folder, monkeypatch
        self.project = declare(folder / "p", models_m=f"source: {unread_checkpoint(folder / 'm')}")
        write_records(self.project / "data.csv", "yes")
        (folder / "gcc").touch(0o755)
        (folder / "Python.h").touch()
        monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(folder))
        monkeypatch.delenv("CC", raising=False)
        for name, value in {"PATH": folder, "FAKE_JOBS": folder, "OKAZU_HOME": folder}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("OKAZU_ENGINE", "transformers")
        monkeypatch.setattr(Store, "require_space", lambda *_: None)
        for environment in (TOOLS, TRAINING, TRANSFORMERS):
            filled(environment.folder(load_settings()), self._install)

    @staticmethod
    def _install(folder):
        script = Path(nvml.__file__).with_name("fake_jobs.py").read_text()
        (folder / "bin").mkdir()
        (folder / "bin/python").write_text(f"#!{sys.executable} -IS\n{script}")
        (folder / "bin/python").chmod(0o755)

    def has(self, *cards, gigabytes=1, outcomes=(), weight_type="bfloat16"):
        nvml.plug_in(self.patch, *cards)
        self.patch.setattr(Entry, "size", gigabytes * 10**9)
        facts = model().facts.model_dump() | {"weight_type": weight_type}
        (self.folder / "plan.json").write_text(json.dumps({"facts": facts, "outcomes": outcomes}))
        (self.folder / "runs.json").write_text("[]")

    def fails(self, *command):
        return okazu(self.project, *command, status=1).stderr

    def measure(self):
        okazu(self.project, "prepare")
        [root] = Store.open().versions("m")
        with (
            open_context(self.project, load_settings()) as context,
            pytest.raises(OkazuError) as failure,
        ):
            Reference(root, EngineOptions(), context).measure("m", None, [1], [], [], 1)
        return str(failure.value)

    def do(self, work):
        return self.measure() if work == "verify" else self.fails(*work)

    def runs(self, key):
        return [run[key] for run in json.loads((self.folder / "runs.json").read_text())]


@pytest.fixture
def machine(tmp_path, monkeypatch, home):
    return Machine(tmp_path, monkeypatch)


each_job = pytest.mark.parametrize(
    "work", [TRAIN, GPTQ, NF4, "verify"], ids=["train", "gptq", "nf4", "verify"]
)


@pytest.mark.parametrize(
    ("cards", "stored", "dtype"),
    [
        ([T4], "bfloat16", "float16"),
        ([T4], "float32", "float16"),
        ([L4], "float16", "bfloat16"),
        ([T4, serving(H100)], "bfloat16", "float16"),
        ([T4, L4], "bfloat16", "bfloat16"),
        ([serving(L4)], "bfloat16", "float32"),
    ],
)
def test_training_takes_the_precision_of_the_card_that_it_gets(machine, cards, stored, dtype):
    machine.has(*cards, weight_type=stored)
    machine.fails(*TRAIN)
    assert machine.runs("dtype") == [dtype]


def test_the_card_is_no_part_of_the_recipe(machine):
    folders = set()
    for card in (T4, H100, serving(H100)):
        machine.has(card)
        machine.fails(*TRAIN)
        folders.update(machine.runs("folder"))
    assert len(folders) == 1  # It is named after the entry's version.


@each_job
def test_a_job_leaves_a_servers_gpu_alone(machine, work):
    machine.has(serving(H100), L4)
    machine.do(work)
    assert (machine.runs("devices"), machine.runs("hidden")) == (["1"], [[]])


@pytest.mark.parametrize("work", [TRAIN, GPTQ, NF4])
def test_with_every_gpu_busy_it_runs_on_the_cpu_and_says_so(machine, work):
    machine.has(serving(H100))
    assert "using every GPU, so this work runs on the CPU" in machine.do(work)
    assert machine.runs("devices") == [""]


@pytest.mark.parametrize(
    ("work", "gigabytes", "devices"),
    [(TRAIN, 8, "0"), (TRAIN, 30, "0,2"), ((*TRAIN, "--qlora"), 30, "0"), (NF4, 200, "")],
)
def test_it_takes_as_few_gpus_as_hold_the_model(machine, work, gigabytes, devices):
    machine.has(L4, serving(A100), L4, L4, gigabytes=gigabytes)
    machine.do(work)
    assert machine.runs("devices") == [devices]


def test_a_server_that_starts_during_the_command_is_seen(machine):
    machine.has(L4)
    with open_context(machine.project, load_settings()) as context:
        machine.has(serving(L4))
        [gpu] = context.jobs.gpus("training")
    assert gpu.free < gpu.memory / 8


@each_job
@pytest.mark.parametrize(("card", "missing"), [(L4, "gcc"), (L4, "Python.h"), (T4, None)])
def test_where_triton_cannot_build_its_kernels_a_job_goes_without(machine, work, card, missing):
    machine.has(card)
    if missing:
        (machine.folder / missing).unlink()
    machine.do(work)
    assert (machine.runs("devices"), machine.runs("hidden")) == (["0"], [["triton"]])


@pytest.mark.parametrize(
    ("card", "gigabytes", "message"),
    [(T4, 16, "need 16.0 GB, but the GPUs .* `qlora: true`"), (serving(H100), 9000, "GPU is busy")],
)
def test_weights_that_cannot_fit_are_refused_before_the_install(machine, card, gigabytes, message):
    shutil.rmtree(folder := TRAINING.folder(load_settings()))
    machine.has(card, gigabytes=gigabytes)
    assert re.search(message, machine.fails(*TRAIN)) and not folder.exists()


@each_job
def test_a_job_that_runs_out_of_memory_gets_no_advice_for_an_engine(machine, work):
    machine.has(L4, outcomes=[NO_MEMORY])
    error = machine.do(work)
    assert "There is too little memory." in error and "slots" not in error
    assert ("Even one record at a time" in error) == ("qlora" in error) == (work == TRAIN)


def test_another_failure_of_a_training_is_not_blamed_on_memory(machine):
    machine.has(L4, outcomes=["ValueError: no such module"])
    error = machine.fails(*TRAIN)
    assert "no such module" in error and "memory" not in error.partition("Error: ")[2]


def test_a_killed_training_goes_on_once_with_one_record_at_a_time(machine):
    machine.has(L4, outcomes=["killed"] * 3)
    assert "Even one record at a time does not fit" in machine.fails(*TRAIN)
    assert machine.runs("one_at_a_time") == [False, True]


@pytest.mark.parametrize(("card", "dtypes"), [(T4, ["float16", "float32"]), (L4, ["bfloat16"])])
def test_only_an_overflow_in_float16_is_tried_again(machine, card, dtypes):
    machine.has(card, outcomes=["overflow"] * 3)
    assert "Lower learning_rate" in machine.fails(*TRAIN)
    assert (machine.runs("dtype"), set(machine.runs("devices"))) == (dtypes, {"0"})
