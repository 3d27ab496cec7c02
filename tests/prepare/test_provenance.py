import pytest

from okazu.catalog.project import Catalog
from okazu.prepare.provenance import recorded_base, same_name
from okazu.prepare.sources.gguf_file import GgufFile
from okazu.store.entries import Store
from okazu.store.manifest import Description
from tests.harness.projects import BASE, declare
from tests.harness.stubs import write_model


@pytest.mark.parametrize(
    ("recorded", "same"),
    [
        ("unsloth/llama-3.1-8b-instruct-unsloth-bnb-4bit", True),
        ("someone/Meta-Llama-3.1-8B-Instruct-GPTQ-INT4", True),
        ("/cache/hub/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/0e9e39f/", True),
        ("D:\\models\\Llama-3.1-8B-Instruct", True),
        ("someone/meta-llama_Llama-3.1-8B-Instruct-GGUF", True),
        ("meta-llama/Llama-3.1-8B", False),
        ("meta-llama/Meta-Llama-3-8B-Instruct", False),
        ("someone/Llama-3.1-8B-Instruct-abliterated", False),
    ],
)
def test_a_re_upload_or_a_path_keeps_a_models_name_and_a_sibling_does_not(recorded, same):
    assert same_name(recorded, "meta-llama/Llama-3.1-8B-Instruct") == same


@pytest.fixture(scope="module")
def root():
    """An unquantized model's entry, of which only the digests and the format count here."""

    def make(draft):
        write_model(draft / "model.safetensors")
        facts = GgufFile(draft / "model.safetensors").model_facts()
        return Description(model=facts.model_copy(update={"format": "transformers"}))

    return Store.open().ensure("recorded", "model", {}, make)


@pytest.mark.parametrize(
    ("source", "recorded", "verdict"),
    [
        (BASE, "unsloth/SmolLM2-135M-Instruct-bnb-4bit", "same"),
        (BASE, "HuggingFaceTB/SmolLM2-135M", "other"),
        (BASE, "{weights}", "same"),
        (BASE, "{folder}/a/final", "other"),
        (BASE, "/gone/base", "unknown"),
        (BASE, "models/base", "unknown"),
        (BASE, "base_model", "unknown"),
        (BASE, "/" + "a" * 5000, "unknown"),
        (BASE, None, "unknown"),
        ("/b/final", "{folder}/a/final", "other"),
        ("/b/final", "/gone/final", "unknown"),
        ("/b/SmolLM2-135M-Instruct", BASE, "same"),
        ("/b/mine", BASE, "unknown"),
    ],
    ids=range(13),
)
def test_a_recorded_base_is_judged_only_by_what_it_proves(
    tmp_path, root, context, source, recorded, verdict
):
    (tmp_path / "a/final").mkdir(parents=True)
    (tmp_path / "a/final/model.safetensors").write_text("other weights")
    base = Catalog.load(declare(tmp_path, models_m=f"source: {source}")).models["m"]
    recorded = recorded and recorded.format(weights=root.path, folder=tmp_path)
    assert recorded_base(recorded, base, root, context)[0] == verdict
