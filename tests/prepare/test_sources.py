import json
import shutil
from functools import partial

import huggingface_hub
import pytest
from huggingface_hub import constants

from okazu import progress
from okazu.catalog.sources import HubSource
from okazu.prepare.sources.hub import HubListing
from okazu.store.entries import Store
from tests.harness import commands
from tests.harness.hub import COMMIT, TOKEN, hub
from tests.harness.inprocess import really_hosting
from tests.harness.processes import free_port, okazu, refusal, until
from tests.harness.projects import CRON, CRON_PROMPT, ROOT, TICKET, TICKET_PROMPT, append, declare


def test_a_gated_model_and_an_adapter_come_from_the_hub_with_a_token(tmp_path, tiny):
    project = declare(
        tmp_path, models_m="source: org/gated", adapters_a="base: m\nsource: org/lora"
    )
    with hub({"org/gated": tiny / "model", "org/lora": tiny / "plain"}) as (url, _):
        env = {"HF_ENDPOINT": url, "HF_HOME": tmp_path / "hf", "HF_TOKEN": ""}
        error = refusal(project, "prepare", **env)
        assert error.startswith("models/m.yaml: org/gated is gated.") and "HF_TOKEN" in error
        okazu(project, "prepare", **env | {"HF_TOKEN": TOKEN})
    for name, source in (("m", "org/gated"), ("a", "org/lora")):
        entry = json.loads(commands.okazu(project, "show", name, "--json").stdout)["entries"][0]
        assert entry["origin"] == {"source": source, "commit": COMMIT}


@pytest.mark.parametrize("lists_sizes", [True, False], ids=["the Hub", "a mirror"])
def test_a_download_reports_its_progress_into_a_log(tmp_path, monkeypatch, lists_sizes):
    (source := tmp_path / "source").mkdir()
    (source / "weights").write_bytes(bytes(4 * constants.DOWNLOAD_CHUNK_SIZE))
    lines = []

    def halfway():
        until(lambda: any("from org/large: 50% after" in line for line in lines), 10)

    with hub({"org/large": source}, halfway, lists_sizes) as (url, _):
        client = huggingface_hub.HfApi(endpoint=url)
        for name in ("model_info", "hf_hub_download"):
            monkeypatch.setattr(huggingface_hub, name, getattr(client, name))
        at_url = partial(huggingface_hub.hf_hub_url, endpoint=url)
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", at_url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(progress, "_LOG_SECONDS", 0.02)
        monkeypatch.setattr(progress, "note", lines.append)
        HubListing(HubSource("org/large"), Store.open(), None).place(["weights"], tmp_path)
    assert any("50% after" in line for line in lines)
    assert (tmp_path / "weights").stat().st_size == 4 * constants.DOWNLOAD_CHUNK_SIZE


@pytest.mark.suite("slow")
def test_a_missing_source_is_named_with_the_fix(tmp_path, fake, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("OKAZU_LLAMA_SERVER", str(fake["OKAZU_LLAMA_SERVER"]))
    project = declare(tmp_path, models_m="source: org/none")
    with hub({}) as (url, _):
        assert "Check the spelling" in refusal(project, "prepare", HF_ENDPOINT=url)
    nobody = f"http://127.0.0.1:{free_port()}"
    assert "cannot reach the Hub" in refusal(project, "prepare", HF_ENDPOINT=nobody)
    declare(project, models_m="source: ./none")
    assert "models/none does not exist" in commands.refusal(project, "prepare")


def test_a_gguf_file_is_served_with_a_gguf_adapter_and_a_peft_one(tmp_path, entries):
    project = declare(tmp_path)
    commands.okazu(project, "add", entries["smollm2-q8"], "--name", "file")
    commands.okazu(project, "add", entries["cron.gguf"], "--name", "converted")
    commands.okazu(project, "add", ROOT / "adapters/support", "--name", "peft")
    with really_hosting(project) as server:
        assert server.answer("converted", CRON_PROMPT) == CRON
        assert json.loads(server.answer("peft", TICKET_PROMPT)) == TICKET


def test_a_models_own_code_runs_only_when_its_declaration_allows_it(tmp_path, tiny):
    source, mark = shutil.copytree(tiny / "model", tmp_path / "source"), tmp_path / "ran"
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (source / "config.json").write_text(json.dumps(config))
    (source / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    project = declare(tmp_path, models_m="source: ../source\nengine: vllm\n")
    assert "set `trust_remote_code: true`" in refusal(project, "prepare", HF_HOME=tmp_path / "hf")
    assert not mark.exists()
    append(project / "models/m.yaml", "trust_remote_code: true")
    okazu(project, "prepare", HF_HOME=tmp_path / "hf")
    assert mark.exists()


def test_a_git_lfs_pointer_is_not_taken_for_weights(tmp_path, tiny):
    source = shutil.copytree(tiny / "model", tmp_path / "source")
    (source / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(declare(tmp_path, models_m="source: ../source"), "prepare")
