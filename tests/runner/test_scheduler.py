from hypothesis import given, settings
from hypothesis import strategies as st

from okazu.engines.contract import Capacity, SharedCache
from okazu.runner.scheduler import Ticket, in_the_way, release

PATIENCE = 5
ONE_ADAPTER = Capacity(slots=4, adapters=1)


def adapters_released(waiting, running=(), capacity=ONE_ADAPTER, now=0):
    queue = [Ticket(adapter, 0) for adapter in waiting]
    started = release(queue, [Ticket(adapter, 0) for adapter in running], capacity, PATIENCE, now)
    return [ticket.adapter for ticket in started]


def test_the_oldest_request_takes_its_whole_group_along():
    assert adapters_released([1, 2, 1, None, 1, 1, 1]) == [1, 1, 1, 1]


def test_a_running_group_is_joined_until_another_request_is_overdue():
    assert adapters_released([2, 1], running=[1], now=PATIENCE - 1) == [1]
    assert adapters_released([2, 1], running=[1], now=PATIENCE) == []


def test_an_engine_that_mixes_adapters_gets_as_many_as_it_holds_and_the_base_besides():
    mixing = Capacity(slots=8, adapters=2, base_is_free=True)
    assert adapters_released([1, 2, 3, None, 1], capacity=mixing) == [1, 2, None, 1]


def test_an_adapter_that_is_not_loaded_waits_and_once_overdue_lets_the_engine_run_dry():
    queue = [Ticket(1, 0), Ticket(2, 1)]
    assert release(queue, [], ONE_ADAPTER, PATIENCE, 1, resident={2}) == queue[1:]
    assert release(queue, [], ONE_ADAPTER, PATIENCE, PATIENCE, resident={2}) == []


def test_among_several_keys_the_last_slot_is_for_one_that_has_none():
    flood = [Ticket(None, 0, "flood", has_rivals=True) for _ in range(6)]
    other = Ticket(None, 9, "other", has_rivals=True)
    assert release(flood, [], ONE_ADAPTER, PATIENCE, 0) == flood[:3]
    assert release([*flood[3:], other], flood[:3], ONE_ADAPTER, PATIENCE, 9) == [other]
    assert release(flood, [], Capacity(slots=1, adapters=1), PATIENCE, 0) == flood[:1]


def test_no_more_is_stopped_than_it_takes_to_make_room():
    running, two = [Ticket(adapter, 0) for adapter in (1, 2, 2, 1)], Capacity(slots=4, adapters=2)
    assert in_the_way(Ticket(1, 0), running, running, two, True) == running[:1]
    assert in_the_way(Ticket(3, 0), running, running, two, True) == running[1:3]
    assert in_the_way(Ticket(3, 0), running, running[:2], two, True) == []
    assert in_the_way(Ticket(3, 0), running, running, two, False) == running


@settings(max_examples=300)
@given(
    st.builds(Capacity, st.integers(1, 5), st.integers(1, 3), st.booleans()),
    st.lists(
        st.tuples(st.integers(0, 30), st.sampled_from([None, 1, 2, 3]), st.integers(1, 8)),
        max_size=40,
    ),
)
def test_any_traffic_keeps_the_limits_and_the_stated_bound(capacity, traffic):
    length = {
        Ticket(adapter, at): steps for at, adapter, steps in sorted(traffic, key=lambda t: t[0])
    }
    place = {ticket: index for index, ticket in enumerate(length)}
    waiting, ends, started = [], {}, set()
    for now in range(31 + sum(length.values())):
        ends = {ticket: end for ticket, end in ends.items() if end > now}
        waiting += [ticket for ticket in length if ticket.arrived == now]
        released = release(waiting, list(ends), capacity, PATIENCE, now)
        waiting = [ticket for ticket in waiting if ticket not in released]
        ends |= {ticket: now + length[ticket] for ticket in released}
        started |= set(released)

        counted = {ticket.adapter for ticket in ends} - ({None} if capacity.base_is_free else set())
        assert len(ends) <= capacity.slots and len(counted) <= capacity.adapters
        assert ends or not waiting, "the engine is idle while requests wait"
        for overdue in (ticket for ticket in waiting if now - ticket.arrived >= PATIENCE):
            ahead = {ticket.adapter for ticket in released if place[ticket] < place[overdue]}
            assert {ticket.adapter for ticket in released} == ahead
    assert started == set(length)


@given(
    st.integers(2, 8),
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 400), st.integers(1, 8)), max_size=40),
)
def test_a_shared_cache_is_never_overfilled_and_no_long_sequence_starves(slots, traffic):
    cache = SharedCache(slots * 100, 12, lambda tokens: tokens)
    capacity = Capacity(slots, 1, cache=cache)
    length = {Ticket(None, at, tokens=tokens): steps for at, tokens, steps in sorted(traffic)}
    waiting, ends = [], {}
    for now in range(31 + sum(length.values())):
        ends = {ticket: end for ticket, end in ends.items() if end > now}
        waiting += [ticket for ticket in length if ticket.arrived == now]
        released = release(waiting, list(ends), capacity, PATIENCE, now)
        if waiting and waiting[0] not in released and now - waiting[0].arrived >= PATIENCE:
            assert not released
        waiting = [ticket for ticket in waiting if ticket not in released]
        ends |= {ticket: now + length[ticket] for ticket in released}
        # One that needs nearly all the cache counts for a slot less, which another key may need.
        held = sum(min(ticket.tokens, cache.size - 100) for ticket in ends)
        assert held <= cache.size and len(ends) <= cache.sequences
        assert ends or not waiting
    assert not waiting


def test_a_long_sequence_that_waits_for_its_own_key_holds_back_no_other_key():
    capacity = Capacity(8, 1, cache=SharedCache(800, 100, lambda tokens: tokens))
    endless, long, short = (Ticket(None, 0, "a", True, tokens) for tokens in (10, 800, 10))
    other = Ticket(None, 1, "b", True, 200)
    waiting = [long, short, other]
    assert release(waiting, [endless], capacity, PATIENCE, 1) == [short, other]
    assert release(waiting, [endless], capacity, PATIENCE, PATIENCE) == [other]
    assert release([long, short, Ticket(None, 2, "c", True, 10)], [other], capacity, 0, 9) == []


def test_a_flood_of_short_sequences_leaves_a_busy_key_room_for_its_longer_ones():
    capacity = Capacity(8, 1, cache=SharedCache(800, 100, lambda tokens: tokens))
    running = [Ticket(None, 0, "a", True, 200), Ticket(None, 0, "flood", True, 400)]
    waiting = [Ticket(None, 0, key, True, 10) for key in ("flood", "idle", "idle")]
    longer = Ticket(None, 0, "a", True, 200)
    assert release([longer, *waiting], running, capacity, PATIENCE, PATIENCE) == waiting[1:2]
