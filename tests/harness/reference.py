import atexit
import json
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from okazu.engines.installs.environments import tools_python
from okazu.engines.transformers import ENV
from okazu.settings import load_settings


@cache
def _reference():
    """One process for the whole run, because its imports take longer than most answers do."""
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115
    command = [tools_python(load_settings()), "-P", Path(__file__).with_name("torch_reference.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    process = subprocess.Popen(command, env=os.environ | ENV, text=True, **pipes)
    atexit.register(process.communicate)
    return process, log


def peft_answers(base, cases):
    """For each (adapter folder or None, prompt), what transformers with PEFT answers."""
    asked = [{"base": base, "adapter": a, "prompt": prompt, "tokens": 16} for a, prompt in cases]
    process, log = _reference()
    print(json.dumps(asked, default=str), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        _reference.cache_clear()
        log.seek(0)
        pytest.fail(log.read())
    return json.loads(line)


def assert_as_peft(server, model, expected, within=0.01):
    count = len(expected["logprobs"])
    assert count >= 4, "this prompt is near a tie too early to show anything"
    reply = server.ask(model, expected["prompt"], max_tokens=count, logprobs=True)
    assert reply.choices[0].message.content == expected["text"]
    assert reply.usage.prompt_tokens == expected["prompt_tokens"]
    # Equal text can hide a slightly wrong scale, or a little of another adapter's cache.
    logprobs = [token.logprob for token in reply.choices[0].logprobs.content]
    assert logprobs == pytest.approx(expected["logprobs"], abs=within)
