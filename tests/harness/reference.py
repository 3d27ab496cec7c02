import json

import pytest

from tests.harness.warm import with_torch


def peft_answers(base, cases):
    """For each (adapter folder or None, prompt), what transformers with PEFT answers."""
    asked = [{"base": base, "adapter": a, "prompt": prompt, "tokens": 16} for a, prompt in cases]
    printed = with_torch("torch_reference.py", stdin=json.dumps(asked, default=str))
    return json.loads(printed.splitlines()[-1])


def peft_scores(base, cases):
    """See torch_scores.py."""
    asked = json.dumps([{"base": base, **case} for case in cases], default=str)
    return json.loads(with_torch("torch_scores.py", stdin=asked).splitlines()[-1])


def assert_as_peft(server, model, expected, within=0.01):
    count = len(expected["logprobs"])
    assert count >= 4, "this prompt is near a tie too early to show anything"
    reply = server.ask(model, expected["prompt"], max_tokens=count, logprobs=True)
    assert reply.choices[0].message.content == expected["text"]
    assert reply.usage.prompt_tokens == expected["prompt_tokens"]
    # Equal text can hide a slightly wrong scale, or a little of another adapter's cache.
    logprobs = [token.logprob for token in reply.choices[0].logprobs.content]
    assert logprobs == pytest.approx(expected["logprobs"], abs=within)
