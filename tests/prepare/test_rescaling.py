import json
import shutil
from types import SimpleNamespace

import pytest

from okazu.catalog.project import Catalog
from okazu.errors import OkazuError
from okazu.prepare.context import open_context
from okazu.prepare.convert import adapter_form
from okazu.prepare.rescaling import Rescaling, rescaling_of
from okazu.project.shipping import for_servers, shipment
from okazu.project.start import ready_to_serve
from okazu.runner.table import AdapterTable
from okazu.settings import load_settings
from okazu.store.entries import Store
from okazu.store.lock import Lock
from tests.harness import commands
from tests.harness.inprocess import really_hosting
from tests.harness.projects import declare
from tests.harness.reference import peft_answers
from tests.harness.warm import with_torch

PROMPT = "Hello there"


@pytest.fixture(scope="module")
def variants(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("variants")
    with_torch("torch_rescaled.py", tiny / "model", folder)
    return folder


def project_of(folder, tiny, variants, *names, adapter=None):
    files = {f"models_{name}": f"base: tiny\nsource: {variants / name}" for name in names}
    files["adapters_a"] = f"base: tiny\nsource: {adapter or tiny / 'all-linear'}"
    return declare(folder, models_tiny=f"source: {tiny / 'model'}", **files)


@pytest.mark.parametrize("loads", ["peft", "plain"])
def test_a_rescaled_adapter_on_rescaled_weights_answers_as_it_was_trained(
    tmp_path, tiny, variants, context, loads
):
    project = project_of(tmp_path, tiny, variants, "smoothed", "rounded")
    assert "not served" not in commands.okazu(project, "prepare", "smoothed", "rounded").stderr
    models, get = Lock.of(project).models, context.store.get
    locked = {name: model.adapters["a"] for name, model in models.items()}
    assert locked["rounded"].stable.served == locked["rounded"].stable.weights
    variant, adapter = (
        get(models["smoothed"].weights.tag),
        get(locked["smoothed"].stable.weights.tag),
    )
    root = get(adapter.manifest.parent)
    rescaling = rescaling_of(variant, root, context)
    form = adapter_form("a", adapter, root, loads, False, context, rescaling)
    assert (form.ref == locked["smoothed"].stable.served) == (loads == "peft")
    own, rescaled = tiny / "all-linear", form.path

    # Rounding alone changes a random model's answers, so these weights are not rounded.
    [trained] = peft_answers(tiny / "model", [(own, PROMPT)])
    right, wrong = peft_answers(variants / "exact", [(rescaled, PROMPT), (own, PROMPT)])
    assert len(trained["logprobs"]) >= 4
    assert right["text"] == trained["text"] != wrong["text"]
    assert right["logprobs"] == pytest.approx(trained["logprobs"], abs=0.1)


def test_a_server_takes_only_the_form_that_was_rescaled_for_its_variant(tmp_path, tiny, variants):
    project = project_of(tmp_path, tiny, variants, "smoothed", "rounded")
    with really_hosting(project, "smoothed", "rounded", OKAZU_ADMIN_KEY="key") as server:
        for model, locked in Lock.of(project).models.items():
            body, other = (
                {"tag": locked.adapters["a"].stable.served.tag},
                {"smoothed", "rounded"} - {model},
            )
            refused = server.call(
                "PUT", "/admin/adapters/b", body | {"model": other.pop()}, key="key"
            )
            assert (refused.status_code, "other scales" in refused.text) == (409, True)
        body = {"tag": Lock.of(project).models["smoothed"].adapters["a"].stable.served.tag}
        assert server.call("PUT", "/admin/adapters/b", body, key="key").status_code == 200
        assert server.answer("smoothed:b", "Hi", max_tokens=4) == server.answer(
            "smoothed:a", "Hi", max_tokens=4
        )


def test_an_adapter_that_cannot_be_rescaled_is_not_served_even_if_its_form_is_stored(
    tmp_path, tiny, variants, monkeypatch
):
    project = project_of(tmp_path, tiny, variants, "rotated", "rounded")
    with monkeypatch.context() as earlier:  # It served whatever it had not rescaled.
        earlier.setattr(Rescaling, "_was_base_of", lambda *_: True)
        earlier.setattr("okazu.prepare.convert.WHOLLY_RESCALED", "earlier")
        commands.okazu(project, "prepare", "rotated", "rounded")
    assert "a" in Lock.of(project).models["rotated"].adapters

    assert "a@1 cannot be served on rotated" in commands.refusal(project, "promote", "a@1")
    settings = load_settings().model_copy(update={"models": ("rotated",)})
    lock, get = Lock.of(project), Store.open().get
    old = lock.models["rotated"]
    table = SimpleNamespace(lock=lock, weights={"rotated": get(old.weights.tag)})
    form = get(old.adapters["a"].stable.served.tag)
    assert "only in part" in AdapterTable._misfit(table, "rotated", form)
    with monkeypatch.context() as stale, pytest.raises(OkazuError, match="only in part"):
        stale.setattr("okazu.project.shipping.plan", lambda _, models, __: models)
        shipment(project, settings.model_copy(update={"allow_stale": True}))
    with open_context(project, settings) as context:
        engines = [(name, model.engine) for name, model in lock.models.items()]
        sent = for_servers(Catalog.load(project), "a", engines, context)
    assert list(sent[old.engine]) == ["rounded"]
    assert not shipment(project, settings).models["rotated"].adapters
    done = commands.okazu(project, "prepare", "rotated", "rounded")
    assert "its model.layers.0.self_attn.q_proj cannot be fitted" in done.stderr
    served = {name: list(model.adapters) for name, model in Lock.of(project).models.items()}
    assert served == {"rotated": [], "rounded": ["a"]}
    commands.okazu(project, "promote", "a@1")
    assert not ready_to_serve(project, settings).models["rotated"].adapters


def test_an_adapter_that_was_trained_on_the_variant_itself_keeps_its_weights(
    tmp_path, tiny, variants
):
    shutil.copytree(tiny / "plain", own := tmp_path / "own")
    config = json.loads((own / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "someone/Smoothed"
    (own / "adapter_config.json").write_text(json.dumps(config))
    project = project_of(tmp_path / "project", tiny, variants, "smoothed", adapter=own)
    commands.okazu(project, "prepare", "smoothed")
    locked = Lock.of(project).models["smoothed"].adapters["a"]
    imported, served = (
        Store.open().find(ref).manifest for ref in (locked.stable.weights, locked.stable.served)
    )
    assert served.files["adapter_model.safetensors"] == imported.files["adapter_model.safetensors"]
