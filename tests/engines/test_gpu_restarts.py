"""New adapters on running replicas, whose vLLM takes minutes to start."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from fsspec.implementations.local import LocalFileSystem

from okazu.generation import GenerationRequest
from okazu.runner import following, restarts, supervisor
from okazu.store.claims import Claims
from tests.engines.sizes import ATTENTION, GEMMA3_1B, QWEN3_8B
from tests.harness.nvml import H100, T4

pytestmark = pytest.mark.anyio


@pytest.fixture
def machine(machine, monkeypatch, tmp_path):
    (tmp_path / "shared").mkdir()
    monkeypatch.setenv("OKAZU_STORAGE", str(tmp_path / "shared"))
    monkeypatch.setattr(following, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(restarts, "POLL_SECONDS", 0.05)
    for module in (restarts, supervisor):
        monkeypatch.setattr(module, "NOTICE_SECONDS", 0.001)
    machine.has(H100)
    return machine


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


async def promote(machine, name, *flags, **adapter):
    machine.adapter(name, **adapter)
    done = await asyncio.to_thread(machine.okazu, "promote", name, *flags)
    assert done.exit_code == 0, done.output


async def answer(runner, name):
    return await runner.submit(runner.routes.find(name), [GenerationRequest((1,))]).whole()


@pytest.mark.parametrize(("first", "rank"), [(None, 64), (8, 32)])
async def test_a_first_adapter_or_a_somewhat_larger_one_takes_no_restart(machine, first, rank):
    machine.declare(**QWEN3_8B)
    if first:
        machine.adapter("old", rank=first, modules=ATTENTION)
    async with machine.runner().running() as runner:
        await promote(machine, "new", rank=rank)
        await until(lambda: runner.routes.get("new"))
        await answer(runner, "new")
    assert len(machine.starts()) == 1


async def test_a_canary_of_a_higher_rank_has_its_room_from_the_start(machine):
    machine.declare(**QWEN3_8B)
    await promote(machine, "a", rank=8)
    await promote(machine, "a", "--share", "10%", rank=128)
    async with machine.runner().running() as runner:
        await answer(runner, "a@2")
    assert len(machine.starts()) == 1 and machine.started().flags["--max-lora-rank"] == "128"


async def test_replicas_that_must_restart_do_so_in_turn_and_say_that_they_are_not_ready(machine):
    machine.declare(**QWEN3_8B)
    machine.adapter("old")
    async with AsyncExitStack() as stack:
        replicas = [await stack.enter_async_context(machine.runner().running()) for _ in range(3)]
        (machine.vllm / "compiling").touch()
        await promote(machine, "new", rank=128)
        await until(lambda: len(machine.starts()) > 3)
        await asyncio.sleep(1.5)  # Longer than a dead replica's claim would last.
        assert len(machine.starts()) == 4
        assert sorted(replica.ready for replica in replicas) == [False, True, True]
        await asyncio.gather(*(answer(replica, "old") for replica in replicas if replica.ready))

        (machine.vllm / "compiling").unlink()
        counts = set()

        def all_serve_it():
            counts.add(sum(replica.ready for replica in replicas))
            return all(replica.routes.get("new") and replica.ready for replica in replicas)

        await until(all_serve_it)
        assert min(counts) == 2 and len(machine.starts()) == 6
        assert Claims(replicas[0].follower.storage).first() is None


async def test_the_claim_of_a_dead_replica_holds_nobody_up_for_long(machine):
    machine.declare(**QWEN3_8B)
    async with machine.runner().running() as runner:
        Claims(runner.follower.storage).join()
        await promote(machine, "new", rank=128)
        await until(lambda: runner.routes.get("new"))


async def test_an_adapter_that_vllm_could_not_start_with_stops_nothing(machine, caplog):
    machine.declare(**GEMMA3_1B)
    machine.has(T4)
    async with machine.runner().running() as runner:
        machine.has(H100)  # It is promoted from another machine.
        await promote(machine, "new")
        await until(lambda: "no other type on the Tesla T4" in caplog.text)
        assert runner.ready and not runner.routes.get("new")
    assert len(machine.starts()) == 1


@pytest.fixture
def slow_rival(monkeypatch):
    """A claim that is written beforehand is that of a replica which goes on compiling."""
    monkeypatch.setattr(restarts, "_SILENT_POLLS", 10**6)


@pytest.mark.usefixtures("slow_rival")
async def test_a_replica_follows_on_while_it_waits_for_its_turn(machine, caplog):
    caplog.set_level("INFO", "bentoml.okazu")
    machine.declare(**QWEN3_8B)
    await promote(machine, "a")
    async with machine.runner().running() as runner:
        rival = (claims := Claims(runner.follower.storage)).join()
        await promote(machine, "large", rank=128)
        await until(lambda: "waits for another replica" in caplog.text)
        await promote(machine, "small")
        await until(lambda: runner.routes.get("small"))
        assert len(machine.starts()) == 1 and len(runner.table.versions_in_use()) == 3
        claims.drop(rival)
        await runner.follower.look()
        assert runner.routes.get("large") and len(machine.starts()) == 2


@pytest.mark.usefixtures("slow_rival")
async def test_a_version_that_is_rolled_back_before_its_turn_takes_no_restart(machine, caplog):
    caplog.set_level("INFO", "bentoml.okazu")
    machine.declare(**QWEN3_8B)
    await promote(machine, "a")
    async with machine.runner().running() as runner:
        rival = (claims := Claims(runner.follower.storage)).join()
        await promote(machine, "a", rank=128)
        await until(lambda: "waits for another replica" in caplog.text)
        caplog.clear()
        assert (await asyncio.to_thread(machine.okazu, "rollback", "a")).exit_code == 0
        await until(lambda: "a serves a@1" in caplog.text)
        claims.drop(rival)
        assert claims.first() is None
    assert len(machine.starts()) == 1


async def test_replicas_that_may_only_read_the_storage_serve_and_follow(machine, monkeypatch):
    def refuse(files, path, *_, **__):
        if path.split("/")[-2] in ("engines", "reports", "restarts"):
            raise PermissionError(13, "Permission denied")
        return write(files, path, *_, **__)

    write = LocalFileSystem.pipe_file
    monkeypatch.setattr(LocalFileSystem, "pipe_file", refuse)
    machine.declare(**QWEN3_8B)
    async with machine.runner().running() as runner:
        await answer(runner, "m")
        await until(lambda: runner.reporter.is_failing)
        await promote(machine, "new", rank=128)
        await until(lambda: runner.routes.get("new") and runner.ready)
        await answer(runner, "new")
        assert "okazu_storage_up 1" in runner.metrics() and len(machine.starts()) == 2


async def test_a_change_that_an_earlier_restart_made_room_for_gives_no_notice(machine, monkeypatch):
    machine.declare(**QWEN3_8B)
    monkeypatch.setattr(following, "POLL_SECONDS", 60)
    async with machine.runner().running() as runner:
        engine, notices = runner.supervisors["m"], []
        give = engine.giving_notice
        monkeypatch.setattr(engine, "giving_notice", lambda: notices.append(1) or give())
        for name in "ab":
            await promote(machine, name, rank=128)
        monkeypatch.setattr(following, "POLL_SECONDS", 0.001)
        await runner.follower.look()
        assert runner.routes.get("a") and runner.routes.get("b")
    assert len(machine.starts()) == 2 and len(notices) == 2  # Before the restart, and during it
