"""An adapter that the engine does not apply is refused by name, and the others serve on."""

import asyncio
import shutil
from contextlib import aclosing
from dataclasses import replace

import gguf
import pytest

from okazu.catalog.project import Catalog
from okazu.engines.table import ENGINES
from okazu.generation import GenerationRequest, RequestError, Sampling
from okazu.host.hardware import Hardware
from okazu.prepare.pipeline import prepare
from okazu.runner.plan import plan_models
from okazu.runner.supervisor import Supervisor
from okazu.settings import load_settings
from okazu.store.entries import Store
from tests.harness.inprocess import fake_runner
from tests.harness.projects import append
from tests.harness.stubs import add_adapter
from tests.runner.driving import error_of, submit, weights_for

pytestmark = pytest.mark.anyio


def assert_refused(error, name):
    assert (error.status, error.code) == (422, "adapter_has_no_effect")
    assert f"The adapter {name} is refused" in str(error)


async def test_the_log_names_it_at_start_and_the_others_serve(stub, caplog):
    async with fake_runner(stub, FAKE_IDLE_ADAPTER="/cron").running() as runner:
        assert "The adapter cron is refused" in caplog.text
        with pytest.raises(RequestError) as caught:
            submit(runner, "cron")
        assert_refused(caught.value, "cron")
        assert await weights_for(runner, "support") == "support"
        assert await weights_for(runner, "stub") == "base"


@pytest.mark.parametrize("resident", [2, 20], ids=["cold", "loaded"])
async def test_one_of_many_is_probed_before_its_first_answers(stub, caplog, resident):
    for name in (*(f"more{index}" for index in range(7)), "zzz"):
        add_adapter(stub, name)
    runner = fake_runner(stub, FAKE_IDLE_ADAPTER="/zzz", OKAZU_MAX_RESIDENT=resident)
    async with runner.running():
        assert "zzz" not in caplog.text
        for error in await asyncio.gather(*(error_of(submit(runner, "zzz")) for _ in range(3))):
            assert_refused(error, "zzz")
        assert caplog.text.count("The adapter zzz is refused") == 1
        assert await weights_for(runner, "more6") == "more6"


async def test_a_live_change_to_such_weights_leaves_the_old_ones_serving(stub):
    add_adapter(stub, "zzz")
    runner = fake_runner(stub, FAKE_IDLE_ADAPTER="/zzz", OKAZU_ADMIN_KEY="admin")
    idle = runner.locked["stub"].adapters["zzz"]
    async with runner.running():
        with pytest.raises(RequestError) as caught:
            await runner.follower.put("cron", idle, ["stub"], is_published=False)
        assert_refused(caught.value, "cron")
        assert await weights_for(runner, "cron") == "cron"


async def test_an_activated_lora_need_not_act_on_the_probes_prompt(stub):
    add_adapter(stub, "activated")
    async with fake_runner(stub, FAKE_IDLE_ADAPTER="/activated").running() as runner:
        assert await weights_for(runner, "activated") == "base"


def untrained(path, folder):
    copy = folder / path.name
    shutil.copyfile(path, copy)
    for tensor in gguf.GGUFReader(copy, "r+").tensors:
        if tensor.name.endswith("lora_b"):
            tensor.data[...] = 0
    return copy


def with_other_keys(path, folder):
    """vLLM checks only the last part of each name, so it loads this adapter and never uses it."""
    copy = shutil.copytree(path, folder / "adapter", copy_function=shutil.copyfile)
    weights = copy / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b".layers.", b".blocks."))
    return copy


@pytest.mark.parametrize(
    ("engine", "spoiled"),
    [
        ("llamacpp", untrained),
        pytest.param("vllm", with_other_keys, marks=pytest.mark.suite("vllm")),
    ],
)
async def test_a_real_engine_shows_it(project, tmp_path, engine, spoiled):
    append(project / "models/smollm2.yaml", "context_length: 256\nslots: 4")
    settings, catalog, hardware = (
        load_settings(engine=engine),
        Catalog.load(project),
        Hardware.detect(),
    )
    locked = prepare(catalog, catalog.select(["smollm2"]), settings).models
    plan = plan_models(locked, Store.open(), settings, hardware)["smollm2"]
    good = plan.model.adapters[0]
    bad = replace(good, name="bad", version="bad", path=spoiled(good.path, tmp_path))
    plan = replace(plan, model=replace(plan.model, adapters=(good, bad)))
    supervisor = Supervisor(plan, ENGINES[engine].install(settings, hardware), settings)

    async def events(adapter):
        request = GenerationRequest("Hello", Sampling(max_tokens=1))
        async with aclosing(supervisor.stream(adapter, request)) as stream:
            return [event async for event in stream]

    async with supervisor.running():
        with pytest.raises(RequestError) as caught:
            await events(bad)
        assert_refused(caught.value, "bad")
        assert (await events(good))[-1].completion_tokens == 1
