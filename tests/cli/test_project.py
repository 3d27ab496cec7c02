import json
import shutil

import pytest

from okazu.host.hardware import cpu_flags
from tests.harness.processes import BENTOML, okazu, refusal, run
from tests.harness.projects import ROOT, append


def listed(project, **env):
    return {e["name"]: e for e in json.loads(okazu(project, "list", "--json", **env).stdout)}


def test_init_writes_the_example_project_and_overwrites_nothing(tmp_path):
    okazu(tmp_path, "init", "new")
    project = tmp_path / "new"
    assert (project / "service.py").read_text() == (ROOT / "service.py").read_text()
    assert {"smollm2", "support", "cron"} <= listed(project).keys()
    assert "(not prepared)" in okazu(project, "list").stdout
    append(project / "service.py", "# mine")
    okazu(project, "init")
    assert (project / "service.py").read_text().endswith("# mine\n")


@pytest.mark.full
def test_add_reads_the_kind_from_the_source_and_remove_undoes_it(tmp_path, tiny):
    home = {"BENTOML_HOME": tmp_path / "home"}
    okazu(tmp_path, "init", "--empty")
    source = shutil.copytree(tiny / "plain", tmp_path / "out/My LoRA")
    okazu(tmp_path, "add", tiny / "model", **home)
    okazu(tmp_path, "add", "model", "--quantize", "Q8_0", **home)
    okazu(tmp_path, "add", "out/My LoRA", **home)
    assert (
        tmp_path / "adapters/my-lora.yaml"
    ).read_text() == "base: model\nsource: ../out/My LoRA\n"
    items = listed(tmp_path, **home)
    kinds = {name: (item["kind"], item["weights"]) for name, item in items.items()}
    assert kinds == {
        "model": ("model", "float32"),
        "model-q8_0": ("variant", "q8_0"),
        "my-lora": ("adapter", "rank 4"),
    }
    assert items["model"]["tag"] in okazu(tmp_path, "show", "my-lora", **home).stdout

    assert "already exists" in refusal(tmp_path, "add", "out/My LoRA", **home)
    assert "Remove those first" in refusal(tmp_path, "remove", "model", **home)
    for name in ("my-lora", "model-q8_0", "model"):
        okazu(tmp_path, "remove", name, **home)
    assert listed(tmp_path, **home) == {}
    assert json.loads(run(tmp_path, BENTOML, "models", "list", "-o", "json", **home).stdout) == []
    assert (source / "adapter_model.safetensors").exists()


def test_a_failed_add_leaves_no_declaration(project, tiny):
    assert "hidden size 64" in refusal(project, "add", tiny / "plain")
    assert "plain" not in listed(project)


def test_doctor_shows_the_instructions_that_llama_server_uses(project):
    okazu(project, "prepare", "smollm2-q4")
    report = json.loads(okazu(project, "doctor", "--json").stdout)
    [used] = [e["vector_instructions"] for e in report["engines"] if e["name"] == "llamacpp"]
    for instructions, flag in (("AVX2", "avx2"), ("AVX512", "avx512f"), ("NEON", "asimd")):
        assert (instructions in used) == (flag in cpu_flags())
    assert [model["name"] for model in report["models"]] == ["smollm2-q4"]
    assert (
        "Did you mean OKAZU_MODELS?" in okazu(project, "doctor", status=1, OKAZU_MODEL="x").stdout
    )


@pytest.mark.parametrize(
    "arguments", [["nonsense"], ["serve", "--engine", "tgi"], ["show"], ["query"]]
)
def test_bad_usage_exits_with_2(tmp_path, arguments):
    assert "Usage:" in okazu(tmp_path, *arguments, status=2).stderr


def test_a_bad_setting_is_named(project):
    assert refusal(project, "prepare", OKAZU_MAX_QUEUE="many").startswith("OKAZU_MAX_QUEUE: ")
