import signal
from pathlib import Path

import pytest

from okazu.errors import OkazuError
from okazu.generation import RequestError
from tests.harness.inprocess import engines_of, fake_runner
from tests.harness.processes import is_gone
from tests.harness.projects import append
from tests.harness.stubs import add_adapter, fake_program
from tests.runner.driving import error_of, metric, submit, text_of, under_way, until, weights_for

pytestmark = pytest.mark.anyio
SLOW = {"FAKE_TOKEN_SECONDS": 0.02}


def loaded(runner):
    return {adapter.name for adapter in runner.supervisors["stub"].resident}


def restarts(runner):
    causes = ("died", "hung", "adapters")
    counts = {cause: metric(runner, "restarts_total", cause=cause) for cause in causes}
    return {cause: count for cause, count in counts.items() if count}


async def test_a_stop_fails_every_request_and_leaves_no_process_or_socket(stub):
    append(stub / "models/stub.yaml", "slots: 1")
    runner = fake_runner(stub, **SLOW)
    assert not runner.ready and not engines_of(runner)
    async with runner.running():
        assert runner.ready
        command = engines_of(runner)[0].cmdline()
        running, waiting = await under_way(runner, "stub"), submit(runner, "stub")
    assert {(await error_of(each)).code for each in (running, waiting)} == {"engine_stopped"}
    with pytest.raises(RequestError, match="stopping"):
        submit(runner, "stub")
    assert not runner.ready and not engines_of(runner)
    assert not Path(command[command.index("--host") + 1]).parent.exists()


async def test_a_first_start_that_fails_gives_the_engines_own_words(stub):
    runner = fake_runner(stub, FAKE_BAD_ADAPTER=".gguf")
    with pytest.raises(OkazuError, match="the adapter kernel failed"):
        async with runner.running():
            pytest.fail("it counted as started")
    assert not runner.ready and not engines_of(runner)


async def test_a_death_fails_what_runs_and_keeps_what_waits(stub, caplog):
    append(stub / "models/stub.yaml", "slots: 1")
    async with fake_runner(stub).running() as runner:
        fatal, waiting = submit(runner, "stub", "die"), submit(runner, "stub", "next")
        assert (await error_of(fatal)).code == "engine_stopped"
        assert await text_of(waiting) == "base next"
        assert runner.ready and restarts(runner) == {"died": 1}
    assert "the adapter kernel failed" in caplog.text


async def test_an_idle_engine_that_dies_comes_back_unasked_with_its_adapters(stub):
    async with fake_runner(stub).running() as runner:
        engines_of(runner)[0].kill()
        await until(lambda: restarts(runner) and runner.ready)
        assert await weights_for(runner, "cron") == "cron"
        assert restarts(runner) == {"died": 1} and len(engines_of(runner)) == 1


@pytest.mark.parametrize("frozen", [False, True], ids=["healthy but silent", "frozen"])
@pytest.mark.suite("slow")
async def test_a_hung_engine_is_replaced(stub, frozen):
    async with fake_runner(stub, OKAZU_HANG_TIMEOUT=1).running() as runner:
        [engine] = engines_of(runner)
        if frozen:
            engine.send_signal(signal.SIGSTOP)
        hung = submit(runner, "stub", "Hi" if frozen else "hang")
        assert (await error_of(hung)).code == "engine_stopped"
        assert await weights_for(runner, "stub") == "base"
        assert restarts(runner) == {"hung": 1} and is_gone(engine)


async def test_an_answer_that_outlasts_the_hang_timeout_is_no_hang(stub):
    async with fake_runner(stub, OKAZU_HANG_TIMEOUT=1, **SLOW).running() as runner:
        assert (await text_of(submit(runner, "stub", tokens=90))).count(".") == 88
        assert not restarts(runner)


async def test_after_a_failed_restart_new_requests_are_refused_and_waiting_ones_kept(stub, caplog):
    append(stub / "models/stub.yaml", "slots: 1")
    async with fake_runner(stub).running() as runner:
        fake_program(stub, FAKE_BAD_ADAPTER=".gguf")
        fatal, waiting = submit(runner, "stub", "die"), submit(runner, "stub")
        await error_of(fatal)
        await until(lambda: "did not start" in caplog.text)
        with pytest.raises(RequestError) as caught:
            submit(runner, "stub")
        assert caught.value.status == 503
        assert not runner.ready and metric(runner, "engine_up") == 0
        fake_program(stub)
        assert await text_of(waiting) == "base Hi"
        assert runner.ready and await weights_for(runner, "cron") == "cron"


async def test_a_cold_adapter_takes_the_place_of_the_one_that_was_used_longest_ago(stub):
    add_adapter(stub, "third")
    async with fake_runner(stub, OKAZU_MAX_RESIDENT=2).running() as runner:
        assert loaded(runner) == {"cron", "support"}
        for name in ("cron", "support", "third"):
            assert await weights_for(runner, name) == name
        assert loaded(runner) == {"support", "third"}
        assert restarts(runner) == {"adapters": 1}
        assert metric(runner, "cold_requests_total") == 1


async def test_a_cold_adapter_waits_for_what_runs_and_the_server_stays_ready(stub):
    async with fake_runner(stub, OKAZU_MAX_RESIDENT=1, **SLOW).running() as runner:
        running = submit(runner, "cron", tokens=20)
        await anext(running)
        cold, readiness = submit(runner, "support"), set()
        await until(lambda: readiness.add(runner.ready) or cold.finished or cold.error)
        assert running.finished[0].completion_tokens == 20
        assert (await text_of(cold)).startswith("support:") and readiness == {True}


async def test_of_two_cold_adapters_only_the_one_that_kills_the_engine_fails(stub):
    for name in ("x-bad", "y-good"):
        add_adapter(stub, name)
    async with fake_runner(
        stub, OKAZU_MAX_RESIDENT=2, FAKE_BAD_ADAPTER="x-bad"
    ).running() as runner:
        bad, good = submit(runner, "x-bad"), submit(runner, "y-good")
        assert "could not load the adapter x-bad" in str(await error_of(bad))
        assert (await text_of(good)).startswith("y-good:")
