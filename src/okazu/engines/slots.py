"""Which of llama-server's slots a request runs in.

Unless its batches may be ragged, it decodes in one pass only slots with consecutive ids, but itself
takes the one least lately used. With gaps, a batch is then no faster than its requests one by one.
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
        self.tenants: dict[int, str] = {}
        """Whose prompt each has cached."""

    @contextmanager
    def taken(self, adapter: object, prompt: bytes) -> Iterator[int]:
        free, start, last = self._free, prompt[:_SHORT_PREFIX], self._count - 1

        def merit(slot: int) -> tuple[int, int, int]:
            cached_adapter, cached = free[slot]
            is_alike = cached.startswith(start) and cached_adapter == adapter
            shared = _shared(cached, prompt) if is_alike else 0
            beside = (slot > 0 and slot - 1 not in free) + (slot < last and slot + 1 not in free)
            return shared // _LONG_PREFIX, beside, shared // _SHORT_PREFIX

        slot = max(self._free, key=merit)
        del self._free[slot]
        try:
            yield slot
        finally:
            self._free[slot] = adapter, prompt


def _shared(one: bytes, other: bytes) -> int:
    """The length of their common start."""
    return bisect(range(len(one)), False, key=lambda last: not other.startswith(one[: last + 1]))
