"""What the quick tests rely on."""

import pytest

from tests.harness.commands import refusal
from tests.harness.inprocess import hosting
from tests.harness.projects import BASE, declare


def test_the_fake_engines_logprobs_tell_adapters_apart(stub):
    with hosting(stub) as server:
        fields = {"prompt": [1, 2, 3], "max_tokens": 1, "logprobs": 3}
        base, again, cron, support = (
            server.client.completions.create(model=name, **fields).choices[0].logprobs
            for name in ("stub", "stub", "cron", "support")
        )
    assert base == again and len(base.top_logprobs[0]) == 3
    assert len({each.token_logprobs[0] for each in (base, cron, support)}) == 3


@pytest.mark.parametrize(("source", "message"), [(BASE, "Hub"), ("./m.gguf", "Installing")])
def test_a_quick_test_can_neither_download_nor_install(stub, source, message):
    (stub / "models/stub.gguf").rename(stub / "models/m.gguf")
    declare(stub, models_stub=f"source: {source}")
    assert message in refusal(stub, "prepare", "stub")
