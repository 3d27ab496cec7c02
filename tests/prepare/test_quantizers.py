import json

import pytest

from okazu.engines.table import ENGINES, choose_engine
from okazu.host.hardware import Hardware
from okazu.store.lock import Lock
from tests.harness import commands
from tests.harness.processes import okazu, refusal, serving, with_torch
from tests.harness.projects import CRON_PROMPT, ROOT, TICKET_PROMPT, append, declare
from tests.harness.stubs import unread_checkpoint

full = pytest.mark.full


def shown(project, name):
    return json.loads(commands.okazu(project, "show", name, "--json").stdout)["entries"][0]


def assert_serves_both_adapters(project, name, *options, engine):
    with serving(project, name, *options) as server:
        assert f"ready on {engine}" in server.log
        # At 4 bits, so small a model gets some details wrong, and others on each CPU.
        assert server.answer("cron", CRON_PROMPT).startswith("30 6 * ")
        assert server.answer("support", TICKET_PROMPT).startswith('{"category": "')
        assert "* " not in server.answer(name, CRON_PROMPT, max_tokens=12)
    # All 100 examples take minutes on some engines: benchmarks/formats.py has their pass rates.
    for adapter in ("cron", "support"):
        records = project / f"adapters/{adapter}-held-out.jsonl"
        records.write_text("".join(records.read_text().splitlines(keepends=True)[:3]))
        append(project / f"adapters/{adapter}.yaml", "  min_pass_rate: 0")
    okazu(project, "verify", name, *options)


def engine_for(need):
    return choose_engine([need], None, Hardware.detect())


@full
def test_gptq_warns_of_thin_calibration_and_records_its_lineage(tmp_path, tiny):
    project = declare(tmp_path, models_tiny=f"source: {tiny / 'model'}")
    (project / "few.txt").write_text("Only a few words.")
    done = okazu(project, "add", "tiny", "--quantize", "GPTQ_4bit", "--calibration", "few.txt")
    assert "few.txt has 5 tokens, which is thin" in done.stderr
    entry = shown(project, "tiny-gptq_4bit")
    assert entry["parent"] == shown(project, "tiny")["tag"]
    assert (entry["model"]["weight_type"], entry["model"]["group_size"]) == ("gptq-4bit", 64)
    assert entry["model"]["calibration"] == "5 tokens of few.txt"


def test_an_engine_that_cannot_run_a_variant_is_refused_before_it_is_made(tmp_path):
    project = declare(tmp_path, models_m=f"source: {unread_checkpoint(tmp_path / 'source')}")
    declare(project, models_nf4="base: m\nquantize: bnb-nf4\nengine: llamacpp")
    done = commands.okazu(project, "prepare", "nf4", status=1)
    assert done.stderr.startswith("Error: models/nf4.yaml: llamacpp does not run bitsandbytes")
    assert f"Use the engine {engine_for('bitsandbytes')}" in done.stderr


def test_quantized_weights_are_not_quantized_again(stub, fake):
    declare(stub, models_m="source: ./stub-q8.gguf\nquantize: q4_0")
    assert "already quantized (q8_0)" in commands.refusal(stub, "prepare", "m", **fake)


@full
@pytest.mark.parametrize(
    ("weights", "need"),
    [
        ("q8_0", "GGUF"),
        ("q4_0", "GGUF"),
        ("q4_k_m", "GGUF"),
        ("gptq-4bit", "4-bit GPTQ"),
        ("gptq-8bit", "8-bit GPTQ"),
        ("w8a8", "W8A8"),
        ("bnb-nf4", "bitsandbytes"),
        ("bnb-int8", "bitsandbytes"),
    ],
)
def test_each_quantizers_output_serves_both_adapters_and_verifies(project, weights, need):
    okazu(project, "add", "smollm2", "--quantize", weights, "--name", "small")
    assert_serves_both_adapters(project, "small", engine=engine_for(need))


@full
def test_gptq_runs_on_vllm_where_the_table_says_that_it_can(project):
    declare(project, models_small="base: smollm2\nquantize: gptq-4bit")
    if ENGINES["vllm"].support("4-bit GPTQ", Hardware.detect()) == "no":
        assert "Use the engine transformers" in refusal(project, "prepare", "--engine", "vllm")
        assert engine_for("4-bit GPTQ") == "transformers"  # The test above serves it there.
    else:
        assert_serves_both_adapters(project, "small", "--engine", "vllm", engine="vllm")


@full
@pytest.mark.parametrize(
    ("kind", "weights", "need"),
    [("auto-gptq", "gptq-4bit", "4-bit GPTQ"), ("awq", "awq-4bit", "AWQ")],
)
def test_a_checkpoint_quantized_elsewhere_serves_both_adapters_and_verifies(
    project, entries, tmp_path, kind, weights, need
):
    records = (ROOT / "adapters/support.jsonl").read_text().splitlines()[:12]
    turns = ["\n".join(m["content"] for m in json.loads(line)["messages"]) for line in records]
    (tmp_path / "text").write_text("\n\n".join(turns) + (ROOT / "LICENSE").read_text()[:4000])
    arguments = entries["smollm2"], tmp_path / "text", tmp_path / kind, kind
    with_torch("torch_gptqmodel.py", *arguments, quantizers=True, folder=tmp_path)
    assert "cannot fit" not in okazu(project, "add", tmp_path / kind, "--base", "smollm2").stderr
    assert shown(project, kind)["model"]["weight_type"] == weights
    assert Lock.of(project).models[kind].rescaled == (kind == "awq")
    assert_serves_both_adapters(project, kind, engine=engine_for(need))


@full
@pytest.mark.parametrize(("weights", "read_as"), [("bnb-nf4", "bnb-nf4"), ("gptq-8bit", "w8a16")])
def test_an_exported_variant_is_a_model_of_its_own_elsewhere(tmp_path, tiny, weights, read_as):
    project = declare(tmp_path / "a", models_m=f"source: {tiny / 'model'}\nquantize: {weights}")
    okazu(project, "export", "m", tmp_path / "out")
    adapter = f"base: out\nsource: {tiny / 'unrecorded'}"
    other = declare(tmp_path / "b", models_out="source: ../../out", adapters_a=adapter)
    alone, adapted = json.loads(okazu(other, "verify", "--json").stdout)
    assert shown(other, "out")["model"]["weight_type"] == read_as
    assert "kl" not in alone["figures"] and adapted["figures"]["effect"] > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["gptq-4bit", "bnb-nf4"])
def test_a_gpu_runs_gptq_and_bitsandbytes_with_adapters_on_vllm(project, weights):
    okazu(project, "add", "smollm2", "--quantize", weights, "--name", "small")
    assert_serves_both_adapters(project, "small", engine="vllm")
