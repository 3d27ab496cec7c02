"""One adapter's or one filter's fault stays its own."""

import asyncio
import threading

import pytest

from okazu.engines.llamacpp import command
from okazu.generation import RequestError
from okazu.runner import shaping
from tests.harness.inprocess import engines_of, fake_runner
from tests.harness.stubs import add_adapter
from tests.runner.driving import error_of, metric, submit, text_of, until, weights_for

pytestmark = pytest.mark.anyio
RELEASE = threading.Event()


async def test_an_adapter_that_does_not_load_fails_at_once_after_the_first_time(stub):
    add_adapter(stub, "x-bad")
    runner = fake_runner(stub, OKAZU_MAX_RESIDENT=2, FAKE_BAD_ADAPTER="x-bad")
    async with runner.running():
        await error_of(submit(runner, "x-bad"))
        for _ in range(5):
            with pytest.raises(RequestError, match="could not load the adapter x-bad"):
                submit(runner, "x-bad")
        assert await weights_for(runner, "cron") == "cron"
        assert metric(runner, "restarts_total") == 1


async def test_an_adapter_that_stops_the_engines_start_is_left_out(stub, caplog):
    async with fake_runner(stub, FAKE_UNREADABLE="/cron").running() as runner:
        assert await weights_for(runner, "support") == "support"
        with pytest.raises(RequestError, match="could not load the adapter cron"):
            submit(runner, "cron")
    assert "The adapter cron did not load" in caplog.text


async def test_filters_that_hang_fail_only_their_own_requests(stub, monkeypatch):
    monkeypatch.setattr(shaping, "_MOST_SECONDS", 1)
    (stub / "filters.py").write_text(
        f"import sys\ndef wait(text):\n    if 'stuck' in text:\n"
        f"        sys.modules[{__name__!r}].RELEASE.wait()\n    return text"
    )
    add_adapter(stub, "slow", "output: {function: filters:wait}")
    async with fake_runner(stub).running() as runner:
        errors = await asyncio.gather(
            *(error_of(submit(runner, "slow", "stuck")) for _ in range(20))
        )
        assert {(each.code, "TimeoutError" in str(each)) for each in errors} == {
            ("filter_error", True)
        }
        assert (await text_of(submit(runner, "slow", "fine"))).endswith("fine")
    RELEASE.set()


async def test_an_engine_whose_memory_grows_without_end_is_restarted(stub, monkeypatch):
    monkeypatch.setattr(command, "_MOST_GROWTH", 0)
    (stub / "models/stub.yaml").write_text("source: ./stub.gguf\nslots: 1\ncontext_length: 64")
    async with fake_runner(stub).running() as runner:
        [engine] = engines_of(runner)
        assert (await error_of(submit(runner, "stub", "grow"))).code == "engine_stopped"
        await until(lambda: runner.ready and engines_of(runner) != [engine])
        assert metric(runner, "restarts_total", cause="hung") >= 1
