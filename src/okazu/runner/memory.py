"""The memory that callers' requests and answers may hold, and how their keys share it."""

import gc
import resource
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import psutil

from okazu.generation import RequestError
from okazu.host.hardware import cgroup_limits

_LEAST, _MOST = 256 * 2**20, 4 * 2**30
_KEY_SHARE = 0.75
"""Of what the other keys leave, so that there is always room for one more."""
_SMALL = 256 * 2**10
"""A request that holds no more is never refused. The queue bounds their number."""
_COLLECTED_AFTER = 32 * 2**20


def budget_bytes() -> int:
    """An eighth of what this process may use."""
    limits = [psutil.virtual_memory().total, cgroup_limits(Path("/"))[1] or 0]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(max(min(limit for limit in limits if limit > 0) // 8, _LEAST), _MOST)


class Budget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.held: Counter[str] = Counter()
        """By key."""
        self._uncollected = 0

    @contextmanager
    def holding(self, key: str) -> Iterator["Hold"]:
        """What runs inside it finds the hold in HOLD."""
        token = HOLD.set(hold := Hold(self, key))
        try:
            yield hold
        finally:
            HOLD.reset(token)
            self._uncollected += hold.size if hold.size > _SMALL else 0
            hold.close()
            # A failed request lies in cycles with its traceback. Python counts objects to decide
            # when to free those, and a large text is only one.
            if self._uncollected > _COLLECTED_AFTER:
                self._uncollected = 0
                gc.collect()


class Hold:
    """One request's bytes, by estimate. With no budget, nothing is refused."""

    def __init__(self, budget: Budget | None = None, key: str = "") -> None:
        self._budget, self._key, self.size = budget, key, 0

    def check(self, size: int) -> None:
        """Refuse what would not fit even on an idle server."""
        if self._budget and self.size + size > (most := _KEY_SHARE * self._budget.size):
            raise RequestError(
                f"The request and its answers would take more than the {most / 2**20:.0f} MB of "
                "memory that this server allows. Split the request, stream it, or lower n, "
                "max_tokens or logprobs.",
                status=413,
                code="request_too_large",
            )

    def take(self, size: int) -> None:
        if not (budget := self._budget):
            return
        if self.size + size > _SMALL:
            self.check(size)
            own = budget.held[self._key]
            if own + size > _KEY_SHARE * (budget.size - budget.held.total() + own):
                raise RequestError(
                    "Other large requests hold the server's memory. Try again shortly.",
                    status=429,
                    code="queue_full",
                )
        self.size += size
        budget.held[self._key] += size

    def give_back(self, size: int) -> None:
        if self._budget:
            self.size -= size
            self._budget.held[self._key] -= size

    def close(self) -> None:
        """A sequence that is cancelled may outlive its request by a moment, and counts no more."""
        self.give_back(self.size)
        self._budget = None


HOLD = ContextVar("okazu_hold", default=Hold())  # noqa: B039
