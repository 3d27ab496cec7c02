"""Our patch to llama.cpp gives each sequence of a mixed batch the output that it has alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.processes import serving
from tests.harness.projects import declare
from tests.harness.reference import assert_as_peft, peft_answers

# Ranks of 4, 12 and 96, on one projection or on all, in one layer or in both.
ADAPTERS = ["plain", "regex", "all-linear", "one-layer", "rslora", "patterns", "rank-96"]
PROMPTS = ["Hello there", "Hello there, how are you?", "Hello there, how is it going with you?"]


@pytest.mark.parametrize("resident", [8, 3], ids=["all loaded", "loaded and unloaded"])
def test_each_sequence_answers_as_under_peft(tmp_path, tiny, resident):
    files = {f"adapters_{name}": f"base: tiny\nsource: {tiny / name}" for name in ADAPTERS}
    model = f"source: {tiny / 'model'}\ndtype: float32\nslots: 5\nengine: llamacpp"
    asked = [(name, prompt) for name in ("tiny", *ADAPTERS) for prompt in PROMPTS]
    folders = [(tiny / name if name in ADAPTERS else None, prompt) for name, prompt in asked]
    answers = zip(asked, peft_answers(tiny / "model", folders), strict=True)
    cases = [(name, answer) for (name, _), answer in answers if len(answer["logprobs"]) >= 4]
    assert {name for name, _ in cases} == {"tiny", *ADAPTERS}
    project = declare(tmp_path, models_tiny=model, **files)
    with serving(project, OKAZU_MAX_RESIDENT=resident) as server, ThreadPoolExecutor(8) as pool:
        # So that each case shares its batches with a longer answer on another adapter.
        beside = {"max_tokens": 200, "stream": True, "extra_body": {"ignore_eos": True}}

        def ask(case):
            with server.ask("rank-96", "Count.", **beside) as stream:
                next(stream)
                assert_as_peft(server, *case, within=0.002)

        list(pool.map(ask, random.Random(0).choices(cases, k=120)))
        assert server.metric("okazu_restarts_total") == 0
