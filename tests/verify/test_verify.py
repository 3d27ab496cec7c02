import json
import math
import re
import shutil
from xml.etree import ElementTree

import gguf
import pytest

from okazu.engines.installs.llamacpp import llama_server
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from okazu.store.digests import file_digest
from okazu.store.entries import Store
from okazu.store.lock import Lock
from okazu.verify.subjects import DEFAULT_TEXT
from tests.harness.commands import okazu, refusal
from tests.harness.processes import run
from tests.harness.projects import ROOT, append, declare, example_project


def verified(project, *names, status=0):
    done = okazu(project, "verify", *names, "--json", "--engine", "llamacpp", status=status)
    return {proof["name"]: proof for proof in json.loads(done.stdout)}


def checks(proof):
    return {check["name"]: check["passed"] for check in proof["checks"]}


def failed(proof):
    return {name for name, passed in checks(proof).items() if passed is False}


def rescale(project, store, adapter, factor):
    """As a converter would that ignored the adapter's own scale."""
    entry = store.get(Lock.of(project).models.popitem()[1].adapters[adapter].stable.served.tag)
    reader = gguf.GGUFReader(entry.weights, "r+")
    field = reader.get_field("adapter.lora.alpha")
    field.parts[field.data[0]][0] *= factor
    reader.data.flush()
    # As if the converter had written it so. A file that was altered later is refused.
    for listing in store.folder.glob(f"{adapter}.gguf/*/okazu.json"):
        manifest = json.loads(listing.read_text())
        manifest["files"]["adapter.gguf"]["sha256"] = file_digest(listing.with_name("adapter.gguf"))
        listing.write_text(json.dumps(manifest))


class TestTheExamplesOnQ4:
    @pytest.fixture(scope="class")
    @staticmethod
    def proven(tmp_path_factory, entries):
        project = example_project(tmp_path_factory.mktemp("proven"))
        (project / "adapters/support.yaml").unlink()
        # Characters that span tokens are scored like any other.
        text = DEFAULT_TEXT.read_text()[:3600].replace("gluten", "gluten 🍞 麩")
        (project / "text.txt").write_text(text)
        append(project / "models/smollm2.yaml", "verify:\n  text: ../text.txt")
        return project, verified(project, "smollm2-q4")

    def test_the_variant_and_its_adapter_pass_every_check(self, proven):
        alone, adapted = proven[1]["smollm2-q4"], proven[1]["smollm2-q4:cron"]
        assert set(checks(alone).values()) == set(checks(adapted).values()) == {True}
        assert 0.05 < alone["figures"]["kl"] < 0.6
        assert alone["figures"]["perplexity"] > alone["figures"]["base_perplexity"]
        answers = [sample["answers"] for sample in adapted["samples"]]
        assert any(a["served"] == a["PEFT"] == a["expected"] != a["base"] for a in answers)

    def test_the_perplexity_is_llama_perplexitys(self, proven, entries):
        project, proofs = proven
        program = llama_server(load_settings(), Hardware.detect()).with_name("llama-perplexity")
        done = run(project, program, "-m", entries["smollm2-q4"], "-f", "text.txt", "-c", 256)
        theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])
        assert proofs["smollm2-q4"]["figures"]["perplexity"] == pytest.approx(theirs, rel=0.02)

    def test_list_show_and_the_chart_give_the_stored_evidence(self, proven):
        project, proofs = proven
        kl = f"KL {proofs['smollm2-q4']['figures']['kl']:.4f}"
        listed = okazu(project, "list", "--chart", "chart.svg").stdout
        assert f"passed ({kl})" in listed and "smollm2-q4 passed (" in listed
        assert kl in okazu(project, "show", "smollm2-q4").stdout
        assert "smollm2-q4, " in "".join(
            ElementTree.parse(project / "chart.svg").getroot().itertext()
        )

    def test_evidence_lapses_with_its_examples_and_says_when_it_is_not_as_served(
        self, proven, tmp_path
    ):
        project = shutil.copytree(proven[0], tmp_path / "copy")
        append(project / "adapters/cron-held-out.jsonl", '{"prompt": "a", "completion": "b"}')
        append(project / "models/smollm2-q4.yaml", "engine_args: --flash-attn off")
        okazu(project, "prepare", "smollm2-q4")
        rows = {row.split()[0]: row for row in okazu(project, "list").stdout.splitlines()}
        assert "before its checks changed" in rows["cron"]
        assert "passed on llamacpp, not as now served" in rows["smollm2-q4"]


def test_each_fault_of_an_adapter_fails_its_own_check_and_no_other(tmp_path, tiny, home):
    names = ("plain", "zeros", "faint", "rslora", "other-base", "unrecorded", "own-template")
    files = {f"adapters_{name}": f"base: tiny\nsource: {tiny / name}" for name in names}
    exactly = "\nverify: {examples: ../examples.csv, match: exact}"
    files["adapters_examples"] = files["adapters_plain"] + exactly
    project = declare(tmp_path, models_tiny=f"source: {tiny / 'model'}", **files)
    (project / "examples.csv").write_text("prompt,completion\nHello,What another base says\n")
    okazu(project, "prepare", "--engine", "llamacpp")
    for adapter, factor in (("faint", 2), ("rslora", 0.5)):
        rescale(project, Store.open(), adapter, factor)

    proofs = verified(project, status=1)
    assert {name: failed(proof) for name, proof in proofs.items() if not proof["passed"]} == {
        "tiny:zeros": {"effect"},
        "tiny:faint": {"scale", "divergence"},
        "tiny:rslora": {"scale", "divergence"},
        "tiny:other-base": {"base"},
        "tiny:examples": {"examples"},
    }
    assert [proofs[f"tiny:{name}"]["figures"]["scale"] for name in ("faint", "rslora")] == [2, 0.5]
    assert checks(proofs["tiny:plain"])["base"] is True
    assert "unknown  nothing records its base" in okazu(project, "show", "unrecorded").stdout


@pytest.mark.suite("verify")
@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_wrong_scale_shows_through_four_bit_noise(project, tmp_path, entries, home, factor):
    shared = entries["smollm2"].parents[1]
    shutil.copytree(shared, Store.open().folder, ignore=others_than_smollm2, dirs_exist_ok=True)
    okazu(project, "prepare", "smollm2-q4")
    rescale(project, Store.open(), "cron", factor)
    proof = verified(project, "smollm2-q4:cron", status=1)["smollm2-q4:cron"]
    assert proof["figures"]["scale"] == factor


def others_than_smollm2(folder, names):
    return [n for n in names if folder.endswith("models") and not n.startswith("smollm2")]


@pytest.mark.suite("verify")
def test_an_adapter_of_the_instruct_model_fails_on_another_base_of_the_same_shape(project, entries):
    other = shutil.copytree(entries["smollm2"], project / "SmolLM2-135M")
    data = bytearray((other / "model.safetensors").read_bytes())
    # The second half of the file, moved along by one layer's row: the same shapes, other weights.
    middle = len(data) - 2 * 40_000_000
    data[middle:-100_000] = data[middle + 1152 : -100_000] + data[middle : middle + 1152]
    (other / "model.safetensors").write_bytes(data)
    (project / "models/smollm2.yaml").write_text(f"source: {other}")
    assert "examples" in failed(verified(project, "smollm2:cron", status=1)["smollm2:cron"])


@pytest.mark.suite("verify")
def test_a_wrecked_quantization_fails(project, entries):
    for name in ("cron", "support"):
        (project / f"adapters/{name}.yaml").unlink()
    for name in ("shuffled", "not-a-number"):
        reader = gguf.GGUFReader(shutil.copy(entries["smollm2-q4"], project / f"{name}.gguf"), "r+")
        for tensor in reader.tensors:
            if "blk.11.ffn" in tensor.name:
                tensor.data[:] = tensor.data[::-1].copy()
            elif (tensor.name, name) == ("output_norm.weight", "not-a-number"):
                tensor.data[:] = math.nan
        reader.data.flush()
        okazu(project, "add", f"{name}.gguf", "--base", "smollm2")
    proofs = verified(project, "shuffled", "not-a-number", status=1)
    assert {name: failed(proof) for name, proof in proofs.items()} == {
        "shuffled": {"divergence", "agreement"},
        "not-a-number": {"divergence", "agreement", "numbers"},
    }
    assert okazu(project, "list").stdout.count("FAILED") == 2


def test_what_cannot_be_verified_is_refused_before_any_long_work(stub):
    assert "not a model with one of its adapters" in refusal(stub, "verify", "cron:stub")
    shutil.copy(ROOT / "adapters/cron-held-out.jsonl", stub / "adapters")
    append(stub / "adapters/cron.yaml", "verify: {examples: cron-held-out.jsonl}")
    append(stub / "adapters/cron-held-out.jsonl", "{}")
    done = okazu(stub, "verify", status=1)
    assert re.match(r"Error: adapters/cron.yaml: \S+cron-held-out.jsonl:51: ", done.stderr)
