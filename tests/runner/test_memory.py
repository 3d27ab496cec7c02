import pytest

from okazu.generation import RequestError
from okazu.runner.memory import Budget

MB = 2**20


def status_of(hold, size):
    with pytest.raises(RequestError) as caught:
        hold.take(size)
    return caught.value.status


def test_a_key_that_holds_all_that_it_may_leaves_room_for_another_and_for_small_requests():
    budget = Budget(100 * MB)
    with budget.holding("flood") as first, budget.holding("flood") as second:
        assert status_of(first, 76 * MB) == 413
        first.take(75 * MB)
        assert status_of(second, MB) == 429
        second.take(1000)
        with budget.holding("other") as other:
            other.take(18 * MB)
    first.give_back(MB)  # too late to count
    with budget.holding("flood") as again:
        again.take(75 * MB)
        assert budget.held.total() == 75 * MB
