"""The runner follows what llama-server reports that it can do."""

import pytest

from tests.harness.inprocess import engines_of, fake_runner
from tests.harness.stubs import add_adapter
from tests.runner.driving import error_of, metric, submit, under_way, weights_for

pytestmark = pytest.mark.anyio
PATCHED = {"FAKE_PATCHED": 1, "FAKE_TOKEN_SECONDS": 0.02}


async def test_other_adapters_and_the_base_answer_beside_a_long_answer(stub):
    async with fake_runner(stub, **PATCHED).running() as runner:
        long = await under_way(runner, "support")
        assert await weights_for(runner, "cron") == "cron"
        assert await weights_for(runner, "stub") == "base"
        assert not long.finished and not long.error


async def test_a_cold_adapter_is_loaded_beside_a_long_answer_with_no_restart(stub):
    names = ["support", "third", "fourth", "support"]
    for name in names[1:3]:
        add_adapter(stub, name)
    async with fake_runner(stub, OKAZU_MAX_RESIDENT=2, **PATCHED).running() as runner:
        engines, long = engines_of(runner), await under_way(runner, "cron")
        assert [await weights_for(runner, name) for name in names] == names
        assert not long.finished and not long.error
        assert engines_of(runner) == engines and metric(runner, "resident_adapters") == 2


async def test_an_adapter_that_does_not_load_fails_alone(stub):
    add_adapter(stub, "x-bad")
    runner = fake_runner(stub, OKAZU_MAX_RESIDENT=2, FAKE_BAD_ADAPTER="x-bad", **PATCHED)
    async with runner.running():
        long = await under_way(runner, "cron")
        assert "could not load the adapter x-bad" in str(await error_of(submit(runner, "x-bad")))
        assert not long.error and metric(runner, "restarts_total") == 0


async def test_requests_go_in_groups_while_an_adapter_that_cannot_be_mixed_is_loaded(stub):
    add_adapter(stub, "x-experts")
    async with fake_runner(stub, OKAZU_MAX_RESIDENT=1, **PATCHED).running() as runner:
        for name, mixes in (("cron", True), ("x-experts", False), ("support", True)):
            assert await weights_for(runner, name) == name
            capacity = runner.supervisors["stub"].session.capacity
            assert (capacity.adapters > 1, capacity.base_is_free) == (mixes, mixes)


async def test_a_server_without_the_patch_takes_one_adapter_at_a_time(stub):
    async with fake_runner(stub).running() as runner:
        capacity = runner.supervisors["stub"].session.capacity
        assert (capacity.adapters, capacity.base_is_free, capacity.loads) == (1, False, 0)
