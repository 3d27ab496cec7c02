"""Our patch to llama.cpp gives each sequence of a mixed batch the output that it has alone."""

import json
import platform
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from okazu.engines.installs import llamacpp_build
from okazu.settings import load_settings
from tests.harness.families import CASES
from tests.harness.inprocess import really_hosting
from tests.harness.processes import run
from tests.harness.projects import declare
from tests.harness.reference import assert_as_peft, peft_answers
from tests.harness.sanitized import KINDS, sanitized_server
from tests.harness.tools import program
from tests.harness.warm import with_torch

# Ranks of 4, 12 and 96, on one projection or on all, in one layer or in both.
ADAPTERS = ["plain", "regex", "all-linear", "one-layer", "rslora", "patterns", "rank-96"]
PROMPTS = ["Hello there", "Hello there, how are you?", "Hello there, how is it going with you?"]
# One CPU of each kind for which ggml defines other vector macros.
CPUS = {
    "x86_64": ["x86-64", "core2", "sandybridge", "haswell", "skylake-avx512", "sapphirerapids"],
    "aarch64": ["armv8-a", "armv8.2-a+fp16+dotprod", "armv8.6-a+sve"],
}


def project_of(folder, tiny, dtype):
    files = {f"adapters_{name}": f"base: tiny\nsource: {tiny / name}" for name in ADAPTERS}
    model = f"source: {tiny / 'model'}\ndtype: {dtype}\nslots: 5\nengine: llamacpp"
    return declare(folder, models_tiny=model, **files)


def assert_mixed_as_peft(project, tiny, count, **env):
    asked = [(name, prompt) for name in ("tiny", *ADAPTERS) for prompt in PROMPTS]
    folders = [(tiny / name if name in ADAPTERS else None, prompt) for name, prompt in asked]
    answers = zip(asked, peft_answers(tiny / "model", folders), strict=True)
    cases = [(name, answer) for (name, _), answer in answers if len(answer["logprobs"]) >= 4]
    assert {name for name, _ in cases} == {"tiny", *ADAPTERS}
    with really_hosting(project, **env) as server, ThreadPoolExecutor(8) as pool:
        # So that each case shares its batches with a longer answer on another adapter.
        beside = {"max_tokens": 200, "stream": True, "extra_body": {"ignore_eos": True}}

        def ask(case):
            with server.ask("rank-96", "Count.", **beside) as stream:
                next(stream)
                assert_as_peft(server, *case, within=0.002)

        list(pool.map(ask, random.Random(0).choices(cases, k=count)))
        assert server.metric("okazu_restarts_total") == 0


@pytest.mark.parametrize("resident", [8, 3], ids=["all loaded", "loaded and unloaded"])
def test_each_sequence_answers_as_under_peft(tmp_path, tiny, resident):
    project = project_of(tmp_path, tiny, "float32")
    assert_mixed_as_peft(project, tiny, 120, OKAZU_MAX_RESIDENT=resident)


def assert_ragged_as_plain(folder, entries, names, **env):
    """Prompts of any length and answers share passes. Without flash attention, they do not."""
    project, draw = ragged_and_plain(folder, entries, names), random.Random(0)
    prompts = [draw.choices(range(100, 1000), k=length) for length in (400, 3, 90, 33, 1, 280)]
    served = [f"{name}{side}" for name in names for side in ("", "-plain")]
    with really_hosting(project, *served, **env) as server, ThreadPoolExecutor(4) as pool:

        def logprobs(model, prompt):
            # Both sides are made to give one token over and over, which is then drafted.
            fields = {"max_tokens": 20, "temperature": 0, "logit_bias": {prompt[0]: 100}}
            reply = server.client.completions.create(
                model=model, prompt=prompt, logprobs=0, **fields
            )
            return reply.choices[0].logprobs.token_logprobs

        for name in names:
            plain = [logprobs(f"{name}-plain", prompt) for prompt in prompts]
            ragged = pool.map(logprobs, [name] * len(prompts), prompts)
            for found, expected in zip(ragged, plain, strict=True):
                assert found == pytest.approx(expected, abs=0.02), name
            assert server.metric("okazu_accepted_tokens_total", model=name) > 0
        assert server.metric("okazu_restarts_total") == 0


def ragged_and_plain(folder, entries, names):
    cases = {name: asdict(CASES[name]) for name in names}
    for name in cases.keys() & {"gemma3", "gptoss"}:
        cases[name]["config"]["sliding_window"] = 24
    sources = entries["smollm2"], llamacpp_build.llama_source(load_settings())
    with_torch("torch_families.py", *sources, folder, stdin=json.dumps(cases))
    files, options = {}, "dtype: float16\nslots: 4\ncontext_length: 512\nengine: llamacpp\n"
    for name in names:
        files[f"models_{name}"] = f"source: {folder / name}\n{options}"
        plain = f"base: {name}\n{options}drafts: off\nengine_args: --flash-attn off"
        files[f"models_{name}-plain"] = plain
    return declare(folder / "project", **files)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.suite("engines" if name == "gemma3" else "families"))
        for name in CASES
        if name != "qwen35"
    ],
)
def test_a_ragged_batch_gives_each_family_the_output_of_plain_attention(tmp_path, entries, name):
    assert_ragged_as_plain(tmp_path, entries, [name])


@pytest.mark.suite("asan")
def test_the_kernel_compiles_for_other_cpus_than_this_one(tmp_path):
    llamacpp_build.patch(load_settings(), tmp_path)
    kernel = ["-std=c++17", "-O2", "-Iinclude", "-Isrc", "-c", "src/ggml-cpu/lora.cpp"]
    kernel += ["-Isrc/ggml-cpu", "src/ggml-cpu/panels.cpp", "src/ggml-cpu/attention.cpp"]
    for cpu in CPUS[platform.machine()]:
        run(tmp_path / "ggml", program("c++"), f"-march={cpu}", *kernel)


@pytest.mark.suite("asan")
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_holds_under_addresssanitizer(tmp_path, entries, tiny, kind, monkeypatch):
    """It ends the engine at the first bad read or write."""
    built = sanitized_server(kind)
    assert b"__asan_init" in built.read_bytes()
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    env = {"OKAZU_LLAMA_SERVER": built, "OKAZU_MAX_RESIDENT": 3}
    assert_mixed_as_peft(project_of(tmp_path, tiny, "float32"), tiny, 30, **env)
    assert_ragged_as_plain(tmp_path, entries, ["gemma3", "gptoss"], **env)
    # In 16 bits, rounding can change a token, so only the first one's logprob is compared.
    expected = peft_answers(tiny / "model", [(tiny / name, PROMPTS[0]) for name in ADAPTERS])
    with (
        really_hosting(project_of(tmp_path, tiny, "float16"), **env) as server,
        ThreadPoolExecutor() as pool,
    ):

        def first_logprob(name, answer):
            reply = server.ask(name, answer["prompt"], max_tokens=8, logprobs=True)
            return reply.choices[0].logprobs.content[0].logprob

        found = list(pool.map(first_logprob, ADAPTERS, expected))
        assert found == pytest.approx([each["logprobs"][0] for each in expected], abs=0.2)
