import json
from pathlib import Path

import pytest

from okazu.engines.installs.environments import tools_python
from okazu.prepare import jobs
from okazu.settings import load_settings
from tests.harness.commands import okazu
from tests.harness.faults import Faults
from tests.harness.projects import ROOT, append, declare
from tests.harness.warm import with_torch

pytestmark = pytest.mark.suite("verify")
SHARING = {
    "model": ["dora", "saved-norm", "lora-bias", "embeddings", "trained-tokens", "activated"],
    "tied": ["tied-head", "saved-head", "biases", "saved-embeddings"],
}


def in_turn(tiny, base, names, **options):
    """Measure each, with the base itself before and after it, as the job does and from afresh."""
    adapters = ["", *(each for name in names for each in (tiny / name, ""))]
    printed = with_torch(
        "torch_kept_base.py", Path(jobs.__file__).parent, base, *adapters, **options
    )
    found = json.loads(printed.splitlines()[-1])
    assert [each["same"] for each in found] == [True] * len(adapters)
    return found


@pytest.mark.parametrize("base", SHARING)
def test_no_adapter_leaves_anything_in_the_base_or_in_memory(tiny, base):
    found = in_turn(tiny, tiny / base, [*SHARING[base], "plain"])
    assert found[-1]["loads"] == 1 and not any(each["failed"] for each in found)
    assert len({each["tensors"] for each in found[::2]}) == 1


def test_nor_does_one_that_fails_to_load(tiny):
    found = in_turn(tiny, tiny / "model", ["wrong-rank", "added-tokens", "plain"])
    assert [each["failed"] for each in found[1::2]] == [True, True, False]
    assert found[-1]["loads"] == 1


def test_one_that_changes_the_base_costs_another_load(tiny):
    found = in_turn(tiny, tiny / "model", ["pissa", "replicated", "plain"])
    assert [each["loads"] for each in found] == [1, 1, 2, 2, 3, 3, 3]
    assert not any(each["failed"] for each in found)


@pytest.mark.parametrize("weights", ["bnb-nf4", "bnb-int8", "gptq-4bit", "awq"])
def test_a_quantized_base_is_kept_too(tmp_path, tiny, weights):
    project = declare(tmp_path, models_m=f"source: {tiny / 'wide'}")
    if weights == "awq":
        arguments = tiny / "wide", ROOT / "LICENSE", project / "out", weights
        with_torch("torch_gptqmodel.py", *arguments, quantizers=True)
    else:
        options = ["--calibration", ROOT / "LICENSE"] if weights == "gptq-4bit" else []
        okazu(project, "add", "m", "--quantize", weights, "--name", "small", *options)
        okazu(project, "export", "small", "out")
    found = in_turn(tiny, project / "out", ["wide-all", "wide-attention"], quantizers=True)
    assert found[-1]["loads"] == 1 and not any(each["failed"] for each in found)


def test_verify_loads_the_base_once_for_20_adapters(tmp_path, tiny, home):
    faults = Faults(tmp_path, tools_python(load_settings()))
    kinds = ["plain", "rslora", "patterns", "one-layer"] * 5
    files = {f"adapters_a{n}": f"base: m\nsource: {tiny / kind}" for n, kind in enumerate(kinds)}
    project = declare(tmp_path / "project", models_m=f"source: {tiny / 'model'}\n", **files)
    append(project / "models/m.yaml", "engine: llamacpp")
    okazu(project, "prepare")
    proofs = json.loads(okazu(project, "verify", "--json", OKAZU_TOOLS_PYTHON=faults.python).stdout)
    assert len(proofs) == 21 and all("kl" in proof["figures"] for proof in proofs)
    assert faults.seen("load") == ["torch.float32"]
