import asyncio
from collections import Counter

import pytest

from okazu.cluster.calls import Call, Part, Taken
from okazu.cluster.relay import Relay
from okazu.generation import RequestError
from okazu.runner.callers import Caller
from okazu.settings import load_settings

pytestmark = pytest.mark.anyio


class Replicas:
    """As Ray's handle is: it serves two calls at once, in order of arrival."""

    def __init__(self):
        self.slots, self.ending, self.begun, self.offered = (
            asyncio.Semaphore(2),
            asyncio.Semaphore(0),
            [],
            0,
        )

    def options(self, **_):
        return self

    def remote(self, call, *_):
        self.offered += 1
        return Parts(self._answer(call))

    async def _answer(self, call):
        async with self.slots:
            self.begun.append(call.caller.key)
            yield Taken(None)
            await self.ending.acquire()
            yield Part([], {"prompt_tokens": 1, "completion_tokens": int(call.body)})


class Parts:
    def __init__(self, parts):
        self._parts = parts

    def __aiter__(self):
        return self

    def __anext__(self):
        return anext(self._parts)

    def cancel(self):
        pass


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def send(relay, key, count, tokens=100):
    async def one():
        try:
            call = Call("POST", "/", body=b"%d" % tokens, caller=Caller(key))
            await relay(call, {"okazu": {}}, None)
        except RequestError as error:
            return error.code

    tasks = [asyncio.create_task(one()) for _ in range(count)]
    await settle()
    return tasks


async def finish(replicas, count):
    for _ in range(count):
        replicas.ending.release()
        await settle()


async def test_a_key_that_floods_the_gateway_neither_shuts_out_nor_holds_up_another():
    relay = Relay(replicas := Replicas(), load_settings(api_key="a,b", max_queue=100))
    flood = await send(relay, "heavy", 500)
    light = await send(relay, "light", 3)
    await finish(replicas, 24)
    assert replicas.begun.count("light") == 3
    await finish(replicas, 500)
    assert await asyncio.gather(*light) == [None] * 3
    assert Counter(await asyncio.gather(*flood)).keys() == {None, "queue_full"}
    assert relay.turns.admission.is_idle and not relay.turns.running


async def test_keys_share_the_replicas_by_tokens():
    relay = Relay(replicas := Replicas(), load_settings(api_key="a,b", max_queue=1000))
    tasks = await send(relay, "long", 200, 400) + await send(relay, "short", 400, 100)
    await finish(replicas, 600)
    late = Counter(replicas.begun[200:400])
    assert 3 <= late["short"] / late["long"] <= 5
    assert not any(await asyncio.gather(*tasks))


async def test_those_who_leave_or_wait_too_long_give_their_places_back():
    relay = Relay(replicas := Replicas(), load_settings(api_key="a,b", queue_timeout=0.2))
    tasks = await send(relay, "a", 40)
    for each in tasks[10:30]:
        each.cancel()
    assert set(await asyncio.gather(*tasks[2:10], *tasks[30:])) == {"queue_timeout"}
    await finish(replicas, 2)
    assert relay.turns.admission.is_idle and not any(relay.waiting.values())


async def test_with_one_key_the_autoscaler_sees_the_whole_queue():
    tasks = await send(Relay(replicas := Replicas(), load_settings(api_key="a")), "1", 100)
    assert replicas.offered == 100
    await finish(replicas, 100)
    assert not any(await asyncio.gather(*tasks))


async def test_a_call_that_full_replicas_decline_goes_to_another_and_at_last_waits_at_one():
    class Full(Replicas):
        def options(self, multiplexed_model_id=None, **_):
            self.wanted = multiplexed_model_id
            return self

        def remote(self, call, model, may_decline):
            self.begun.append((self.wanted, may_decline))
            return Parts(self._answer(may_decline))

        async def _answer(self, may_decline):
            yield Taken(None, declined=True) if may_decline else Taken("m:a")

    relay = Relay(replicas := Full(), load_settings())
    for _ in range(2):
        await relay(Call("POST", "/", body=b'{"model": "a"}', caller=Caller()), {"okazu": {}}, None)
    assert replicas.begun[4:] == [("m:a", True), ("", True), ("", True), ("", False)]
