import asyncio
import random
from collections import Counter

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


def opened(slots, max_queue):
    admission = Admission(Capacity(slots, adapters=1), patience=1, max_queue=max_queue)
    admission.open(Capacity(slots, adapters=1), ())
    return admission


@pytest.mark.anyio
async def test_one_key_may_take_every_place_until_another_needs_its_share():
    admission = opened(slots=2, max_queue=8)
    flood = admission.enter(None, 10, key="flood")
    with pytest.raises(RequestError, match="The queue is full"):
        admission.enter(None, 6, key="other")  # A request counts for all its sequences.
    other = admission.enter(None, 5, key="other")
    assert [turn.exception().status for turn in list(flood.values())[5:]] == [429] * 5
    for key in ("flood", "other"):
        with pytest.raises(RequestError, match="The queue is full"):
            admission.enter(None, 1, key=key)
    admission.leave(next(iter(flood)), 1000)
    assert next(iter(other.values())).done()


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(10))
async def test_busy_keys_get_the_same_tokens_however_long_their_answers(seed):
    draw, admission = random.Random(seed), opened(slots=4, max_queue=1000)
    lengths = {key: draw.randint(20, 400) for key in "abc"}
    turns, served = admission.enter(None, 50, key="a"), Counter()
    for ticket in list(turns):  # What it had while alone is not held against it.
        admission.leave(ticket, 5000)
    turns = {t: turn for key in lengths for t, turn in admission.enter(None, 5, key=key).items()}
    for _ in range(900):
        ticket = draw.choice([each for each, turn in turns.items() if turn.done()])
        del turns[ticket]
        turns |= admission.enter(None, 1, key=ticket.key)
        admission.leave(ticket, lengths[ticket.key])
        served[ticket.key] += lengths[ticket.key]
    assert min(served[key] for key in lengths) > 0.85 * max(served.values())
