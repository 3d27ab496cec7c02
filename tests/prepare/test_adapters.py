import pytest

from tests.harness.processes import refusal, serving
from tests.harness.projects import BASE, ROOT, declare
from tests.harness.reference import assert_as_peft, peft_answers

PROMPT = "Hello there"
# Each folder, with the one that PEFT is asked about.
KINDS = {name: name for name in ("plain", "pickled", "all-linear", "rslora", "patterns")}
KINDS["compiled"] = "plain"


@pytest.mark.parametrize("engine", ["llamacpp", pytest.param("vllm", marks=pytest.mark.full)])
def test_each_kind_of_adapter_answers_as_under_peft(tmp_path, tiny, engine):
    files = {f"adapters_{name}": f"base: tiny\nsource: {tiny / name}" for name in KINDS}
    project = declare(tmp_path, models_tiny=f"source: {tiny / 'model'}\ndtype: float32", **files)
    answers = peft_answers(tiny / "model", [(tiny / folder, PROMPT) for folder in KINDS.values()])
    with serving(project, "--engine", engine) as server:
        for name, expected in zip(KINDS, answers, strict=True):
            assert_as_peft(server, name, PROMPT, expected)


def test_an_adapter_for_another_base_is_refused_and_names_that_base(tmp_path, tiny):
    adapter = f"base: tiny\nsource: {ROOT / 'adapters/cron'}"
    project = declare(tmp_path, models_tiny=f"source: {tiny / 'model'}", adapters_cron=adapter)
    assert refusal(project, "prepare") == (
        "adapters/cron.yaml: trained on a model of hidden size 576, but tiny has 64. "
        f"Set base to the model it was trained on ({BASE}).\n"
    )


@pytest.mark.parametrize(("name", "cause"), [("dora", "use_dora"), ("saved-norm", "norm")])
def test_an_adapter_that_no_engine_would_follow_is_refused(tmp_path, tiny, name, cause):
    adapter = f"base: tiny\nsource: {tiny / name}"
    project = declare(tmp_path, models_tiny=f"source: {tiny / 'model'}", adapters_a=adapter)
    error = refusal(project, "prepare")
    assert cause in error and "Merge it into its base" in error
