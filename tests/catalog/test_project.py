import pytest

from okazu.catalog.project import Catalog, project_folder
from okazu.catalog.sources import HubSource, parse_source
from okazu.errors import OkazuError
from tests.harness.projects import declare


@pytest.fixture
def catalog(tmp_path):
    files = {
        "models_big": "source: org/big\ncontext_length: 512\nslots: 3",
        "models_a-q4": "base: Big\nquantize: Q4_0",
        "models_other": "source: org/other",
        "adapters_lora": "base: big\nsource: ./lora",
    }
    return Catalog.load(declare(tmp_path, **files))


@pytest.mark.parametrize(
    ("names", "served"),
    [
        (["BIG"], ["big"]),
        (["lora"], ["big"]),
        (["lora", "a-q4"], ["a-q4"]),
        (["a-q4:lora", "other"], ["a-q4", "other"]),
    ],
)
def test_names_select_the_models_that_serve_them(catalog, names, served):
    assert [model.name for model in catalog.select(names)] == served


def test_two_roots_and_no_default_need_a_name(catalog):
    with pytest.raises(OkazuError, match="No model is the default"):
        catalog.select([])


def test_a_variant_shares_its_bases_adapters_and_context_but_not_its_slots(catalog):
    variant = catalog.models["a-q4"]
    assert [adapter.name for adapter in catalog.adapters_of(variant)] == ["lora"]
    assert catalog.adapters_of(catalog.models["other"]) == []
    assert (variant.options.context_length, variant.options.slots) == (512, None)


def test_a_relative_path_starts_at_the_declaration(catalog):
    assert catalog.adapters["lora"].source == catalog.folder / "adapters/lora"


def test_the_project_is_found_from_a_folder_inside_it(catalog):
    assert project_folder(catalog.folder / "adapters") == catalog.folder


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("gpt2", HubSource("gpt2")),
        ("https://huggingface.co/org/name/", HubSource("org/name")),
        ("hf.co/org/name/blob/v2/q4.gguf?download=true", HubSource("org/name", "v2", "q4.gguf")),
        ("org/name/checkpoint-5", HubSource("org/name", None, "checkpoint-5")),
    ],
)
def test_a_hub_source_is_read_as_people_paste_it(tmp_path, text, source):
    assert parse_source(text, None, tmp_path) == source


def test_a_folder_wins_over_a_hub_id(tmp_path):
    (tmp_path / "org/name").mkdir(parents=True)
    assert parse_source("org\\name", None, tmp_path) == tmp_path / "org/name"
