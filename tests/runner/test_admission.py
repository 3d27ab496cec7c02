import asyncio

import pytest

from okazu.engines.contract import Capacity
from okazu.generation import RequestError
from okazu.runner.admission import Admission


def test_the_queue_is_bounded_and_takes_all_of_a_request_or_none():
    async def scenario():
        admission = Admission(Capacity(slots=2, adapters=1), patience=1, max_queue=2)
        turns = admission.enter(None, 3)
        assert not any(turn.done() for turn in turns.values())
        admission.open(Capacity(slots=2, adapters=1), ())
        assert [turn.done() for turn in turns.values()] == [True, True, False]
        with pytest.raises(RequestError, match="The queue is full") as caught:
            admission.enter(None, 2)
        assert caught.value.status == 429
        admission.leave(next(iter(turns)))
        assert all(turn.done() for turn in turns.values())
        assert len(admission.enter(None, 2)) == 2

    asyncio.run(scenario())


def test_a_shut_queue_refuses_what_waits_and_what_comes_until_it_opens():
    async def scenario():
        admission = Admission(Capacity(slots=1, adapters=1), patience=1, max_queue=2)
        [turn] = admission.enter(None, 1).values()
        admission.close(RequestError("down", status=503))
        assert not turn.done()
        admission.reject(RequestError("down", status=503))
        assert str(turn.exception()) == "down"
        with pytest.raises(RequestError, match="down"):
            admission.enter(None, 1)
        admission.open(Capacity(slots=1, adapters=1), ())
        assert all(turn.done() for turn in admission.enter(None, 1).values())

    asyncio.run(scenario())
