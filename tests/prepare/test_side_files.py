"""A user's data beside a model's weights stays where it is. No job reads these checkpoints."""

import json

import pytest

from okazu.bundle.payload import Payload
from okazu.prepare import importing
from okazu.prepare.job_runner import JobRunner
from okazu.project.shipping import shipment
from okazu.settings import load_settings
from okazu.store.entries import Store
from okazu.store.lock import Lock
from tests.harness.commands import okazu
from tests.harness.projects import append, declare
from tests.harness.stubs import unread_checkpoint

NEEDED = {"config.json", "tokenizer.json", "model.safetensors", "vocab.txt", "LICENSE.txt"}
STRAYS = {"train.json", "notes.txt", "wandb_config.json", "upload.py"}
FACTS = {"format": "transformers", "architecture": "LlamaForCausalLM", "weight_type": "float16"}
FACTS |= dict.fromkeys(("hidden_size", "layers", "kv_width", "context_length", "vocab_size"), 64)


@pytest.fixture
def project(tmp_path, monkeypatch, home):
    source = unread_checkpoint(tmp_path / "source")
    for name in NEEDED | STRAYS:
        (source / name).write_text("{}")
    answers = {"checkpoints.describe": FACTS}
    monkeypatch.setattr(JobRunner, "run", lambda _, __, job, **given: answers.get(job))
    return declare(tmp_path / "project", models_m="source: ../../source\nengine: vllm\n")


def shipped(project):
    store = Store.open()
    tag, own = Payload.of(project, shipment(project, load_settings()), store).contents.entries
    assert own.startswith("m.tokenizer:")
    return store.get(tag)


def test_an_import_takes_only_what_the_model_needs(project):
    assert set(shipped(project).manifest.files) == NEEDED
    assert [set(entry.manifest.files) for entry in Store.open().versions("m")] == [NEEDED]


def test_a_models_own_code_goes_as_far_as_its_config_leads(project, tmp_path):
    code = {
        "own.py": "from .layers import Layer\nfrom . import (\n    ops,\n)",
        "layers.py": "WORDS = 'words.txt'",
        "ops.py": "",
        "words.txt": "",
        "config.json": json.dumps({"auto_map": {"AutoModel": "own.Own"}, "data": "train.json"}),
    }
    for name, text in code.items():
        (tmp_path / "source" / name).write_text(text)
    append(project / "models/m.yaml", "trust_remote_code: true")
    assert set(shipped(project).manifest.files) == {*NEEDED, *code}


def test_an_earlier_import_stays_as_it_is_and_its_strays_stay_here(project, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(importing, "always_needed", list)
        shipped(project)
    store, before = Store.open(), Lock.of(project).models["m"]
    entry = store.find(before.weights)
    assert "train.json" in entry.manifest.files
    lean = shipped(project)
    assert set(lean.manifest.files) == NEEDED and lean.manifest.root == entry.manifest.root
    assert (lean.path / "model.safetensors").samefile(entry.path / "model.safetensors")
    store.hollow(entry)
    okazu(project, "export", "m", tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} == NEEDED
    assert Lock.of(project).models["m"] == before and not store.find(before.weights).is_hollow
