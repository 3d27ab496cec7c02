"""Each format serves adapters with PEFT's log-probabilities, to within its own rounding.

The model is tiny. benchmarks/formats.py has a real model's pass rates in each format.
"""

import json
import random
from statistics import fmean

import pytest

from okazu.engines.table import ENGINES, choose_engine
from okazu.host.hardware import Hardware
from okazu.store.lock import Lock
from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import really_hosting
from tests.harness.projects import ROOT, append, declare
from tests.harness.reference import peft_answers
from tests.harness.stubs import unread_checkpoint
from tests.harness.warm import with_torch

ADAPTERS = {"small": None, "all": "wide-all", "attention": "wide-attention"}
WORDS = (ROOT / "LICENSE").read_text().split()
# The mean error of a log-probability. An adapter that is left out or swapped gives over 3.
EIGHT_BITS, FOUR_BITS = 0.08, 0.8
ON_A_GPU = pytest.mark.suite("gpu")


@pytest.fixture(scope="module")
def steps(tiny):
    """For each name, prompts with the token that PEFT writes next, and its log-probability."""
    prompts = [" ".join(random.Random(seed).sample(WORDS, 5)) for seed in range(5)]
    return {
        name: [
            (answer["prompt_ids"] + answer["ids"][:at], token, answer["logprobs"][at])
            for answer in peft_answers(tiny / "wide", [(own and tiny / own, p) for p in prompts])
            for at, token in enumerate(answer["ids"][:4])
        ]
        for name, own in ADAPTERS.items()
    }


@pytest.fixture
def wide(tmp_path, tiny):
    files = {f"adapters_{n}": f"base: m\nsource: {tiny / f}" for n, f in ADAPTERS.items() if f}
    (tmp_path / "text.txt").write_text(" ".join(WORDS))
    return declare(tmp_path, models_m=f"source: {tiny / 'wide'}", **files)


def error_of(server, name, steps):
    def logprob(prompt, token):
        fields = {"max_tokens": 1, "temperature": 0, "logprobs": 0, "logit_bias": {token: 100}}
        [choice] = server.client.completions.create(model=name, prompt=prompt, **fields).choices
        return choice.logprobs.token_logprobs[0]

    return fmean(abs(logprob(prompt, token) - expected) for prompt, token, expected in steps)


def assert_as_peft_within(limit, project, steps, engine, **env):
    with really_hosting(project, "small", **env) as server:
        assert server.runner.supervisors["small"].engine_name == engine
        errors = {name: error_of(server, name, steps[name]) for name in ADAPTERS}
        left_out = error_of(server, "small", steps["attention"][:8])
    print(errors, left_out)
    assert max(errors.values()) < limit and left_out > 3


def shown(project, name):
    return json.loads(okazu(project, "show", name, "--json").stdout)["entries"][0]


def engine_for(need):
    return choose_engine([need], None, Hardware.detect())


def quantize(project, weights):
    is_calibrated = weights.startswith(("gptq", "w8a8"))
    options = ["--calibration", "text.txt"] if is_calibrated else []
    okazu(project, "add", "m", "--quantize", weights, "--name", "small", *options)


def quantize_elsewhere(project, tiny, kind):
    arguments = tiny / "wide", ROOT / "LICENSE", project / kind, kind
    with_torch("torch_gptqmodel.py", *arguments, quantizers=True)
    assert "cannot fit" not in okazu(project, "add", kind, "--base", "m", "--name", "small").stderr


def assert_verified(project, **env):
    (project / "adapters/all.yaml").unlink()
    (project / "short.txt").write_text(" ".join(WORDS[:300]))
    append(project / "models/m.yaml", "\nverify: {text: ../short.txt}")
    # A random model's likeliest tokens are near a tie, so KL is what tells here.
    append(project / "models/small.yaml", "verify: {min_agreement: 25%}")
    alone, adapted = json.loads(okazu(project, "verify", "small", "--json", **env).stdout)
    print(alone["figures"], adapted["figures"])
    assert alone["passed"] and 0 < alone["figures"]["kl"] < 0.03
    assert 0 < adapted["figures"]["kl"] < adapted["figures"]["effect"] / 4
    passed = {check["name"] for check in adapted["checks"] if check["passed"]}
    assert {"effect", "scale", "divergence"} <= passed


@pytest.mark.parametrize(
    ("weights", "need", "limit"),
    [
        ("q8_0", "GGUF", EIGHT_BITS),
        ("q4_0", "GGUF", FOUR_BITS),
        ("q4_k_m", "GGUF", FOUR_BITS),
        ("gptq-4bit", "4-bit GPTQ", FOUR_BITS),
        ("gptq-8bit", "8-bit GPTQ", EIGHT_BITS),
        ("w8a8", "W8A8", EIGHT_BITS),
        ("bnb-nf4", "bitsandbytes", FOUR_BITS),
        ("bnb-int8", "bitsandbytes", EIGHT_BITS),
    ],
)
def test_each_quantizers_output_serves_adapters_as_under_peft(wide, steps, weights, need, limit):
    quantize(wide, weights)
    assert shown(wide, "small")["model"]["weight_type"] == weights
    assert_as_peft_within(limit, wide, steps, engine_for(need))


@pytest.mark.parametrize(
    "weights",
    [
        pytest.param("gptq-4bit", marks=pytest.mark.suite("vllm")),
        *(pytest.param(each, marks=ON_A_GPU) for each in ("gptq-4bit", "bnb-nf4")),
    ],
)
def test_four_bits_run_on_vllm_where_the_table_says_that_they_can(wide, steps, weights):
    quantize(wide, weights)
    hardware = Hardware.detect()
    assert engine_for("4-bit GPTQ") == ("vllm" if hardware.gpus else "transformers")
    if hardware.gpus or ENGINES["vllm"].support("4-bit GPTQ", hardware) != "no":
        named = {} if hardware.gpus else {"OKAZU_ENGINE": "vllm"}
        assert_as_peft_within(FOUR_BITS, wide, steps, "vllm", **named)
        assert_verified(wide, **named)
    else:
        assert "Use the engine transformers" in refusal(wide, "prepare", "--engine", "vllm")


@pytest.mark.parametrize(
    ("kind", "weights", "need"),
    [
        pytest.param("auto-gptq", "gptq-4bit", "4-bit GPTQ", marks=pytest.mark.suite("families")),
        ("awq", "awq-4bit", "AWQ"),
    ],
)
def test_a_checkpoint_quantized_elsewhere_serves_adapters_as_under_peft(
    wide, steps, tiny, kind, weights, need
):
    quantize_elsewhere(wide, tiny, kind)
    assert shown(wide, "small")["model"]["weight_type"] == weights
    assert Lock.of(wide).models["small"].rescaled == (kind == "awq")
    assert_as_peft_within(FOUR_BITS, wide, steps, engine_for(need))


@pytest.mark.parametrize(
    "weights",
    [
        "bnb-nf4",
        *(
            pytest.param(each, marks=pytest.mark.suite("verify"))
            for each in ("gptq-4bit", "gptq-8bit", "w8a8", "bnb-int8", "awq")
        ),
    ],
)
def test_verify_measures_what_a_format_loses_with_and_without_an_adapter(wide, tiny, weights):
    if weights == "awq":
        quantize_elsewhere(wide, tiny, weights)
    else:
        quantize(wide, weights)
    assert_verified(wide)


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
    done = okazu(project, "prepare", "nf4", status=1)
    assert done.stderr.startswith("Error: models/nf4.yaml: llamacpp does not run bitsandbytes")
    assert f"Use the engine {engine_for('bitsandbytes')}" in done.stderr


def test_quantized_weights_are_not_quantized_again(stub, fake):
    declare(stub, models_m="source: ./stub-q8.gguf\nquantize: q4_0")
    assert "already quantized (q8_0)" in refusal(stub, "prepare", "m", **fake)


@pytest.mark.suite("families")
@pytest.mark.parametrize(("weights", "read_as"), [("bnb-nf4", "bnb-nf4"), ("gptq-8bit", "w8a16")])
def test_an_exported_variant_is_a_model_of_its_own_elsewhere(tmp_path, tiny, weights, read_as):
    (tmp_path / "text.txt").write_text(" ".join(WORDS[:300]))
    project = declare(tmp_path, models_m=f"source: {tiny / 'model'}")
    quantize(project, weights)
    okazu(project, "export", "small", "out")
    model = "source: ../../out\nverify: {text: ../../text.txt}"
    adapter = f"base: out\nsource: {tiny / 'unrecorded'}"
    other = declare(tmp_path / "other", models_out=model, adapters_a=adapter)
    alone, adapted = json.loads(okazu(other, "verify", "--json").stdout)
    assert shown(other, "out")["model"]["weight_type"] == read_as
    assert "kl" not in alone["figures"] and adapted["figures"]["effect"] > 0.1
