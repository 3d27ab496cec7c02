import json
import shutil

import pytest

from okazu.host.hardware import cpu_flags
from okazu.store.entries import Store
from tests.harness import commands
from tests.harness.processes import BENTOML, okazu, run
from tests.harness.projects import ROOT, append
from tests.harness.stubs import write_adapter, write_model


def listed(project, okazu=okazu, **env):
    return {e["name"]: e for e in json.loads(okazu(project, "list", "--json", **env).stdout)}


def test_init_writes_the_example_project_and_overwrites_nothing(tmp_path):
    commands.okazu(tmp_path, "init", "new")
    project = tmp_path / "new"
    assert (project / "service.py").read_text() == (ROOT / "service.py").read_text()
    assert {"smollm2", "support", "cron"} <= listed(project, commands.okazu).keys()
    assert "(not prepared)" in commands.okazu(project, "list").stdout
    append(project / "service.py", "# mine")
    commands.okazu(project, "init")
    assert (project / "service.py").read_text().endswith("# mine\n")


def test_add_reads_the_kind_from_the_source_and_remove_undoes_it(tmp_path, tiny, home):
    commands.okazu(tmp_path, "init", "--empty")
    source = shutil.copytree(tiny / "plain", tmp_path / "out/My LoRA")
    commands.okazu(tmp_path, "add", tiny / "model")
    commands.okazu(tmp_path, "add", "model", "--quantize", "Q8_0")
    commands.okazu(tmp_path, "add", "out/My LoRA")
    assert (
        tmp_path / "adapters/my-lora.yaml"
    ).read_text() == "base: model\nsource: ../out/My LoRA\n"
    items = listed(tmp_path, commands.okazu)
    kinds = {name: (item["kind"], item["weights"]) for name, item in items.items()}
    assert kinds == {
        "model": ("model", "float32"),
        "model-q8_0": ("variant", "q8_0"),
        "my-lora": ("adapter", "rank 4"),
    }
    assert items["model"]["tag"] in commands.okazu(tmp_path, "show", "my-lora").stdout

    assert "already exists" in commands.refusal(tmp_path, "add", "out/My LoRA")
    assert "Remove those first" in commands.refusal(tmp_path, "remove", "model")
    for name in ("my-lora", "model-q8_0", "model"):
        commands.okazu(tmp_path, "remove", name)
    assert listed(tmp_path, commands.okazu) == {}
    left = run(tmp_path, BENTOML, "models", "list", "-o", "json", BENTOML_HOME=tmp_path / "home")
    assert json.loads(left.stdout) == []
    assert (source / "adapter_model.safetensors").exists()


def test_gguf_files_are_added_listed_shown_and_removed(tmp_path, fake):
    def command(*arguments):
        return commands.okazu(tmp_path, *arguments, **fake).stdout

    command("init", "--empty")
    write_model(tmp_path / "Own Model.gguf", "q8_0")
    write_adapter(tmp_path / "own-lora.gguf", rank=8)
    command("add", "Own Model.gguf")
    command("add", "own-lora.gguf")
    items = listed(tmp_path, commands.okazu, **fake)
    assert {name: (item["kind"], item["weights"]) for name, item in items.items()} == {
        "own-model": ("model", "q8_0"),
        "own-lora": ("adapter", "rank 8"),
    }
    assert items["own-model"]["tag"] in command("show", "own-lora")
    for name in ("own-lora", "own-model"):
        command("remove", name)
        assert not Store.open().has(items[name]["tag"])
    assert listed(tmp_path, commands.okazu) == {} and (tmp_path / "own-lora.gguf").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "wide.gguf"], "hidden size 128"),
        (["add", "cut.gguf"], "not a complete GGUF file"),
        (["add", "./none.gguf"], "does not exist"),
        (["add", "adapters/cron.gguf"], "already exists"),
        (["add", "stub-q8", "--quantize", "q4_0"], "stub-q8"),
        (["remove", "stub"], "Remove those first"),
        (["remove", "crom"], "Did you mean cron?"),
        (["show", "crom"], "Did you mean cron?"),
        (["prepare", "stub-q5"], "Did you mean stub-q"),
        (["live", "list"], "Set OKAZU_ADMIN_KEY"),
    ],
    ids=range(10),
)
def test_a_refused_command_names_its_cause_and_changes_no_declaration(
    stub, fake, arguments, message
):
    write_adapter(stub / "wide.gguf", hidden=128)
    (stub / "cut.gguf").write_bytes((stub / "models/stub.gguf").read_bytes()[:100])
    before = {file: file.read_text() for file in stub.glob("*/*.yaml")}
    assert message in commands.refusal(stub, *arguments, **fake)
    assert {file: file.read_text() for file in stub.glob("*/*.yaml")} == before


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
    assert "Usage:" in commands.okazu(tmp_path, *arguments, status=2).stderr


def test_a_bad_setting_is_named(stub):
    assert commands.refusal(stub, "prepare", OKAZU_MAX_QUEUE="many").startswith("OKAZU_MAX_QUEUE: ")
