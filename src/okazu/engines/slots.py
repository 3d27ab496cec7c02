"""Which of llama-server's slots a request runs in.

It decodes in one pass only slots with consecutive ids, but itself takes the one least lately used.
With gaps, a batch is no faster than its requests one by one.
"""

from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager

# In bytes of prompt. A long cached prefix is worth a gap in the batch; a short one breaks a tie.
_LONG_PREFIX, _SHORT_PREFIX = 512, 64


class Slots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._free: dict[int, tuple[object, bytes]] = dict.fromkeys(range(count), (None, b""))
        """The adapter and prompt that each has cached, the least lately used first."""

    @contextmanager
    def taken(self, adapter: object, prompt: bytes) -> Iterator[int]:
        def merit(slot: int) -> tuple[int, int, int]:
            cached_adapter, cached = self._free[slot]
            shared = _shared(cached, prompt) if cached_adapter == adapter else 0
            neighbours = self._is_busy(slot - 1) + self._is_busy(slot + 1)
            return shared // _LONG_PREFIX, neighbours, shared // _SHORT_PREFIX

        slot = max(self._free, key=merit)
        del self._free[slot]
        try:
            yield slot
        finally:
            self._free[slot] = adapter, prompt

    def _is_busy(self, slot: int) -> bool:
        return 0 <= slot < self._count and slot not in self._free


def _shared(one: bytes, other: bytes) -> int:
    """The length of their common start."""
    return bisect(range(len(one)), False, key=lambda last: not other.startswith(one[: last + 1]))
