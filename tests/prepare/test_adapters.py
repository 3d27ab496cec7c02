import json
import shutil

import openai
import pytest

from okazu.store.lock import Lock
from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import really_hosting
from tests.harness.projects import BASE, ROOT, append, declare
from tests.harness.reference import assert_as_peft, peft_answers
from tests.harness.warm import with_torch

PROMPT = "Hello there"
# Each folder, with the one that PEFT is asked about: it serves the base for keys that it misses.
PLAIN = {
    **{name: name for name in ("plain", "pickled", "regex", "all-linear", "one-layer", "rslora")},
    **{name: name for name in ("patterns", "rank-96", "own-template", "pad-token")},
    **dict.fromkeys(("compiled", "wrapped", "state-dict", "stale-path", "re-upload"), "plain"),
    **dict.fromkeys(("other-prefix", "mlx", "torchtune"), "plain"),
    **{"pissa": "pissa", "olora": "olora", "tinker": "all-and-output"},
    "named": "named/mine",
    "trainer": "trainer/checkpoint-10",
}
BEYOND = ("dora", "saved-norm", "lora-bias", "activated")
ON_TIED = ("tied-head", "saved-head", "saved-embeddings")
VLLM = pytest.param("vllm", marks=pytest.mark.suite("vllm"))


def project_of(folder, tiny, names, base="model", options=""):
    files = {f"adapters_{name}": f"base: tiny\nsource: {tiny / name}" for name in names}
    return declare(folder, models_tiny=f"source: {tiny / base}\ndtype: float32\n{options}", **files)


def assert_all_as_peft(server, base, folders):
    cases = {"tiny": None} | {name: base.parent / folder for name, folder in folders.items()}
    answers = peft_answers(base, [(folder, PROMPT) for folder in cases.values()])
    assert all(answer["logprobs"] != answers[0]["logprobs"] for answer in answers[1:])
    # The base comes first and last: no adapter may leave anything behind.
    for name, expected in [*zip(cases, answers, strict=True), ("tiny", answers[0])]:
        assert_as_peft(server, name, expected)


@pytest.mark.parametrize("engine", ["llamacpp", VLLM])
def test_each_kind_of_plain_adapter_answers_as_under_peft(tmp_path, tiny, engine, capsys, caplog):
    with really_hosting(project_of(tmp_path, tiny, PLAIN), OKAZU_ENGINE=engine) as server:
        assert "Warning" not in capsys.readouterr().err and "WARNING" not in caplog.text
        assert_all_as_peft(server, tiny / "model", PLAIN)


@pytest.mark.parametrize(
    ("base", "folders"),
    [
        ("model", PLAIN | {name: name for name in BEYOND}),
        pytest.param("tied", {name: name for name in ON_TIED}, marks=pytest.mark.suite("families")),
    ],
    ids=["untied", "tied"],
)
def test_transformers_answers_as_under_peft_beyond_plain_lora_too(tmp_path, tiny, base, folders):
    with really_hosting(
        project_of(tmp_path, tiny, folders, base, "engine: transformers")
    ) as server:
        assert_all_as_peft(server, tiny / base, folders)


def engines_in(project):
    return {name: (m.engine, *m.adapters) for name, m in Lock.of(project).models.items()}


def test_an_adapter_that_needs_transformers_moves_no_neighbour_there(tmp_path, tiny):
    project = project_of(tmp_path, tiny, ["plain"])
    error = refusal(project, "add", tiny / "dora")
    assert error.startswith(f"{tiny / 'dora'}: it sets use_dora") and "process of its own" in error
    declare(project, adapters_dora=f"base: tiny\nsource: {tiny / 'dora'}")
    assert "in models/tiny-transformers.yaml" in okazu(project, "prepare").stderr
    assert engines_in(project) == {"tiny": ("llamacpp", "plain")}
    declare(
        project, **{"models_tiny-transformers": "base: tiny\nengine: transformers\ndtype: float32"}
    )
    with really_hosting(project, "tiny", "tiny-transformers") as server:
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 1}}}
        assert server.answer("plain", PROMPT, response_format=wanted).strip() == "1"
        assert_all_as_peft(server, tiny / "model", {"dora": "dora", "plain": "plain"})


def test_alone_it_takes_its_model_along_and_a_later_neighbour_does_not_push_it_out(tmp_path, tiny):
    project = project_of(tmp_path, tiny, [])
    assert "So tiny runs on transformers" in okazu(project, "add", tiny / "dora").stderr
    okazu(project, "add", tiny / "plain")
    assert engines_in(project) == {"tiny": ("transformers", "dora", "plain")}


def test_a_dora_as_the_next_version_leaves_the_promoted_one_served(tmp_path, tiny):
    project = project_of(tmp_path, tiny, ["plain"])
    okazu(project, "promote", "plain")
    declare(project, adapters_plain=f"base: tiny\nsource: {tiny / 'dora'}")
    assert "its newest version is not served" in okazu(project, "prepare").stderr
    assert engines_in(project) == {"tiny": ("llamacpp", "plain")}


def test_a_merged_neighbour_or_a_declared_schema_holds_the_model_too(tmp_path, tiny):
    project = project_of(tmp_path, tiny, ["plain"])
    declare(project, models_merged="base: tiny\nmerge: plain")
    assert "process of its own" in refusal(project, "add", tiny / "dora", "--base", "tiny")
    for file in ("models/merged.yaml", "adapters/plain.yaml"):
        (project / file).unlink()
    (project / "form.json").write_text('{"type": "object"}')
    append(project / "models/tiny.yaml", "\njson_schema: form.json")
    assert "process of its own" in refusal(project, "add", tiny / "dora")


def test_a_folder_with_both_an_adapter_and_whole_weights_is_never_a_variant_in_silence(
    tmp_path, tiny
):
    project, both = project_of(tmp_path, tiny, []), tiny / "torchtune/epoch_1"
    added = okazu(project, "add", both, "--base", "tiny", "--name", "tuned")
    assert "Taking the adapter" in added.stderr and (project / "adapters/tuned.yaml").exists()
    declare(project, models_merged=f"base: tiny\nsource: {both}")
    assert "holds an adapter beside" in okazu(project, "prepare", "merged").stderr


@pytest.mark.parametrize("engine", ["llamacpp", "transformers", VLLM])
def test_an_adapter_stops_at_its_own_end_token_and_no_other_does(tmp_path, tiny, engine):
    shutil.copytree(tiny / "plain", folder := tmp_path / "ends")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<file_sep>"}')
    token = json.loads((tiny / "model/tokenizer.json").read_text())["model"]["vocab"]["<file_sep>"]
    project = project_of(tmp_path / "project", tiny, ["plain"])
    declare(project, adapters_ends=f"base: tiny\nsource: {folder}")
    with really_hosting(project, OKAZU_ENGINE=engine) as server:
        ends, plain = (
            server.ask(name, PROMPT, max_tokens=5, logit_bias={token: 100})
            for name in ("ends", "plain")
        )
    assert (ends.choices[0].finish_reason, ends.choices[0].message.content) == ("stop", "")
    assert (plain.choices[0].finish_reason, plain.usage.completion_tokens) == ("length", 5)


def test_a_named_engine_that_cannot_follow_an_adapter_is_refused(tmp_path, tiny):
    error = refusal(project_of(tmp_path, tiny, ["dora"], options="engine: llamacpp"), "prepare")
    assert error.startswith("adapters/dora.yaml: it sets use_dora, which llamacpp cannot follow.")
    assert "Use the engine transformers" in error and "okazu merge" in error


def test_a_variant_that_cannot_take_an_adapter_says_so_and_never_answers_for_it(
    tmp_path, tiny, capsys
):
    project = declare(project_of(tmp_path, tiny, ["dora"]), models_q="base: tiny\nquantize: q8_0")
    with really_hosting(project, "q") as server, pytest.raises(openai.NotFoundError):
        assert "use_dora, so it is not served on q" in capsys.readouterr().err
        server.ask("dora", PROMPT)


@pytest.mark.parametrize(
    ("name", "base", "cause"),
    [
        ("replicated", "model", "it sets layer_replication"),
        ("biases", "tied", "it changes the base's own model.layers.0"),
    ],
)
def test_an_adapter_that_changes_its_base_is_refused_and_its_merge_answers_as_under_peft(
    tmp_path, tiny, name, base, cause
):
    project = project_of(tmp_path, tiny, [name], base)
    error = refusal(project, "prepare")
    assert cause in error and f"okazu merge {tiny / name} --base tiny" in error
    okazu(project, "merge", tiny / name, "--base", "tiny", "--name", "merged")
    assert "It is merged into merged" in okazu(project, "prepare").stderr
    with really_hosting(project, "merged") as server:
        [expected] = peft_answers(tiny / base, [(tiny / name, PROMPT)])
        assert_as_peft(server, "merged", expected)


@pytest.mark.parametrize(
    ("name", "base"),
    [*((n, "model") for n in ("dora", "added-tokens", "pissa")), *((n, "tied") for n in ON_TIED)],
)
def test_a_merge_runs_on_llamacpp_as_the_adapter_does_under_peft(tmp_path, tiny, name, base):
    project = project_of(tmp_path, tiny, [name], base)
    okazu(project, "merge", name, "--name", "merged")
    with really_hosting(project, "merged", OKAZU_ENGINE="llamacpp") as server:
        [expected] = peft_answers(tiny / base, [(tiny / name, PROMPT)])
        assert_as_peft(server, "merged", expected)


def test_an_adapter_for_another_base_is_refused_and_names_that_base(tmp_path, tiny):
    adapter = f"base: tiny\nsource: {ROOT / 'adapters/cron'}"
    project = declare(tmp_path, models_tiny=f"source: {tiny / 'model'}", adapters_cron=adapter)
    assert refusal(project, "prepare") == (
        "adapters/cron.yaml: it was trained on a model of hidden size 576, but tiny has 64. "
        f"Set base to the model it was trained on ({BASE}).\n"
    )


def test_what_cannot_be_followed_is_refused_with_its_cause(tmp_path, tiny, context):
    from okazu.catalog.project import Catalog
    from okazu.errors import OkazuError
    from okazu.prepare.resolve import adapter_of

    causes = {
        "unknown-option": "it sets use_magic",
        "corda": "path_initial_model_for_weight_conversion",
        "classifier": "its file has no head",
        "wrong-rank": "the rank in adapter_config.json does not match its weights",
        "untargeted": "v_proj, which its config does not target",
        "incomplete": "it has no weights for model.layers.0.self_attn.o_proj",
        "foreign-keys": "blocks.0.self_attn.q_proj, which tiny does not have",
    }
    catalog = Catalog.load(project_of(tmp_path, tiny, causes))
    for name, cause in causes.items():
        with pytest.raises(OkazuError, match=f"^adapters/{name}.yaml: .*{cause}"):
            adapter_of(catalog, catalog.adapters[name], context)


@pytest.mark.suite("engines")
def test_every_option_of_pefts_lora_config_has_one_known_meaning():
    options, meanings = json.loads(with_torch("torch_options.py", ROOT / "src/okazu/prepare"))
    assert len(meanings) == len(set(meanings))
    assert len(options) > 30 and set(options) <= set(meanings)
