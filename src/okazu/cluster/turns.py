"""The gateway's fair queue. Ray's own is in order of arrival, so only a few calls may enter it."""

from collections.abc import Iterator
from contextlib import contextmanager

from okazu.engines.contract import Capacity
from okazu.runner.admission import Admission
from okazu.settings import Settings

_AHEAD = 16
"""Enough to keep the replicas fed, and to show Ray's autoscaler that they are full."""


class Turns:
    def __init__(self, settings: Settings) -> None:
        # One key has nobody to be fair to, and the autoscaler acts sooner on the whole queue.
        self._ahead = min(_AHEAD, settings.max_queue) if settings.has_several_keys else 10**6
        self.running = 0
        """The calls that a replica has taken."""
        self.admission = Admission(self._capacity(), patience=0, max_queue=settings.max_queue)
        self.admission.open(self._capacity(), ())

    @contextmanager
    def taken(self) -> Iterator[None]:
        """While a replica answers a call, another may have its place in Ray's queue."""
        self.running += 1
        self.admission.open(self._capacity(), ())
        try:
            yield
        finally:
            self.running -= 1
            self.admission.open(self._capacity(), ())

    def _capacity(self) -> Capacity:
        return Capacity(slots=self.running + self._ahead, adapters=1, base_is_free=True)
