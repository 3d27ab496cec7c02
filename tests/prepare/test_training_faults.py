"""Real training of a tiny model on the CPU, with the faults that a GPU would have."""

import json

import numpy as np
import pytest

from okazu.engines.installs.environments import training_python
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from okazu.store.entries import Store
from tests.harness import nvml
from tests.harness.commands import okazu
from tests.harness.faults import Faults
from tests.harness.projects import declare

pytestmark = pytest.mark.suite("training")
STEPS = 4


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    python = training_python(load_settings(), Hardware.detect())
    return Faults(tmp_path_factory.mktemp("faults"), python)


@pytest.fixture
def train(tmp_path, tiny, faults, home, fake):
    """In a new project and store. The answers' lengths differ, so a mean of means is wrong."""

    def run(name, status=0, options="", answers=None, **given):
        home(name)
        faults.set(**given)
        how = f"data: ../data.csv, epochs: 2, batch_size: 5, rank: 2, held_out: 30%, {options}"
        files = {
            "models_m": f"source: {tiny / 'model'}",
            "adapters_a": f"train: {{{how}}}\nbase: m",
        }
        project = declare(tmp_path / name / "project", **files)
        answers = answers or [f"{'ok so ' * index}ok" for index in range(13)]
        rows = "".join(f"Item {index},{answers[index % len(answers)]}\n" for index in range(13))
        (project / "data.csv").write_text(f"prompt,completion\n{rows}")
        env = fake | {"OKAZU_TRAINING_PYTHON": faults.python}
        return okazu(project, "prepare", status=status, **env).stderr

    return run


def trained():
    [entry] = Store.open().versions("a")
    return entry.tag, entry.adapter.training


def distance(found, expected):
    return np.linalg.norm(np.subtract(found, expected), axis=1) / np.linalg.norm(expected, axis=1)


@pytest.fixture
def ample(train, faults):
    train("ample", records=5)
    assert max(faults.seen("records")) == 5 and len(faults.seen("gradients")) == STEPS
    return faults.seen("gradients"), *trained()


@pytest.mark.parametrize(
    "fault", [{"records": 3}, {"records": 1}, {"killed_over": 1}], ids=json.dumps
)
def test_short_of_memory_it_goes_on_with_the_same_gradients(train, faults, ample, fault):
    gradients, tag, facts = ample
    train("short", **fault)
    found = faults.seen("gradients")
    # After a kill, it repeats the steps since its checkpoint, which is the first step's.
    assert len(found) == STEPS + ("killed_over" in fault)
    errors = distance([found[0], *found[1 - STEPS :]], gradients)
    print(errors)
    assert errors.max() < 1e-4 and faults.seen("records")[-1] <= max(fault.values())
    assert trained()[0] == tag
    assert trained()[1].model_dump() == pytest.approx(facts.model_dump(), rel=1e-5)


def test_only_when_one_record_does_not_fit_does_it_stop_and_advise(train, faults):
    error = train("none", status=1, records=0)
    assert faults.seen("records") == [5, 3, 2, 1]
    assert "Even one record at a time does not fit" in error and "slots" not in error


def test_on_a_t4_it_follows_float32s_gradients_and_skips_no_step(train, faults, ample, monkeypatch):
    nvml.plug_in(monkeypatch, nvml.T4)
    train("t4", records=5)
    assert faults.seen("load") == ["torch.float16"] and "triton" in faults.seen("hidden")[0]
    assert faults.seen("step") == [["torch.float32"]] * STEPS
    assert len(faults.seen("records")) > STEPS + 2, "no step overflowed, so this shows nothing"
    errors = distance(faults.seen("gradients"), ample[0])
    print(errors)
    assert errors.max() < 0.05 and trained()[0] == ample[1]


@pytest.mark.parametrize(("options", "step"), [("", 0), ("qlora: true", 2)])
def test_a_model_that_overflows_float16_goes_on_in_float32(
    train, faults, monkeypatch, options, step
):
    nvml.plug_in(monkeypatch, nvml.T4)
    notes = train("t4", options=options, overflow_from=step)
    assert faults.seen("load") == ["torch.float16", "torch.float32"]
    assert ("went on from its checkpoint" in notes) == bool(step)
    assert np.isfinite(faults.seen("gradients")).all()
    assert trained()[1].held_out_loss < trained()[1].base_held_out_loss


def test_a_head_is_trained_in_parts_after_a_kill_and_in_float16_too(train, faults, monkeypatch):
    def gradients(name, **fault):
        train(name, options="head: true", answers=("yes", "no"), **fault)
        found = faults.seen("gradients")
        return [found[0], *found[1 - STEPS :]]

    ample = gradients("ample", records=5)
    assert distance(gradients("killed", killed_over=1), ample).max() < 1e-3
    nvml.plug_in(monkeypatch, nvml.T4)
    assert distance(gradients("t4", records=5), ample).max() < 0.2
