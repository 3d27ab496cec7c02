import shutil

import pytest

from okazu.catalog.project import Catalog
from okazu.catalog.sources import HubSource
from tests.harness import commands
from tests.harness.inprocess import really_hosting
from tests.harness.processes import serving
from tests.harness.projects import declare
from tests.harness.reference import assert_as_peft, peft_answers
from tests.harness.warm import with_torch

ON_A_CPU = dict.fromkeys(("phi", "mistral", "falcon", "starcoder"), "llamacpp")
# llama.cpp knows no OPT, and not the tokenizer that this Qwen borrows.
ON_A_CPU |= dict.fromkeys(("opt", "qwen"), "transformers")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
T5 = "google/flan-t5-small"
USUAL, FAMILIES = pytest.mark.suite("engines"), pytest.mark.suite("families")


@pytest.fixture(scope="module")
def models(tmp_path_factory, entries):
    folder = tmp_path_factory.mktemp("architectures")
    with_torch("torch_tiny.py", entries["smollm2"], folder, *ON_A_CPU)
    return folder


@FAMILIES
class TestOneServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(models):
        files = {f"models_{name}": f"source: {models / name}" for name in ON_A_CPU}
        with serving(declare(models / "project", **files), *ON_A_CPU, **NO_GPU) as server:
            yield server

    @pytest.mark.parametrize("name", ON_A_CPU)
    def test_each_architecture_answers_as_under_transformers(self, server, models, name):
        [expected] = peft_answers(models / name, [(None, "Hello there")])
        assert f"{name} is ready on {ON_A_CPU[name]}" in server.log
        assert_as_peft(server, name, expected, within=0.05)


@pytest.mark.parametrize(
    ("source", "prompt", "answer"),
    [
        pytest.param("gpt2", "One, two, three, four,", " five, six", marks=FAMILIES),
        pytest.param(
            T5, "Translate English to German: The house is old.", "Das Haus ist", marks=USUAL
        ),
    ],
)
def test_a_real_model_with_no_chat_template_completes(tmp_path, source, prompt, answer):
    with really_hosting(declare(tmp_path, models_m=f"source: {source}")) as server:
        reply = server.client.completions.create(model="m", prompt=prompt, temperature=0)
        assert reply.choices[0].text.startswith(answer)


@FAMILIES
@pytest.mark.parametrize("source", ["gpt2", T5])
def test_a_real_model_with_no_chat_template_verifies(tmp_path, source):
    project = declare(tmp_path, models_m=f"source: {source}")
    assert "1 of 1 passed" in commands.okazu(project, "verify").stdout


def test_a_ready_declaration_is_inert_until_it_is_moved_up(tmp_path):
    commands.okazu(tmp_path, "init")
    before = set(Catalog.load(tmp_path).models)
    for file in (tmp_path / "models/ready").iterdir():
        shutil.copy(file, tmp_path / "models")
        assert "Not run" in file.read_text()
    models = Catalog.load(tmp_path).models
    assert {models[name].source for name in models.keys() - before} == {
        HubSource("microsoft/phi-2"),
        HubSource("meta-llama/Llama-3.2-3B-Instruct"),
        HubSource("mistralai/Mistral-7B-Instruct-v0.3"),
    }
