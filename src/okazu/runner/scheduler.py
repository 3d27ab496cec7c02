"""Which waiting requests to hand to the engine now: a pure function of the queue and the clock.

An engine batches only so many adapters (stock llama-server: one), so requests go in groups by
adapter. A request may therefore be passed by later ones that fit the running group. The bound:

    Once a request has waited `patience` seconds, a later one starts before it only by joining a
    request that arrived before it, on the same adapter and in the same release.

So it waits for `patience`, for what is then running, and for at most one turn for each request
that was ahead of it.

A request whose adapter is not loaded fits nowhere. Once it is overdue it holds back the later ones
in the same way, so the engine runs dry and can be restarted with that adapter.

Among several keys, the last free slot is only for a key that has nothing running. So no key can
shut the others out with answers that never end.

Where all sequences share one cache, a short one takes a part of a slot, and a long one several.
Short ones may pass a long one that does not fit yet, within the same bound. But one whose key has
something running never holds back an idle key. If its own key alone is in its way, it holds back
only that one.
"""

import heapq
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from okazu.engines.contract import Capacity, ServedAdapter

_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False, slots=True)
class Ticket:
    adapter: ServedAdapter | None
    """None for the base model."""
    arrived: float
    key: str = ""
    has_rivals: bool = False
    """Whether the server has other keys than its own."""
    tokens: int = 0
    """How many it is expected to read and write."""


def fair_order(
    queues: Mapping[str, Iterable[Ticket]], served: Mapping[str, float], usual: Mapping[str, float]
) -> Iterator[Ticket]:
    """Each key's own in their order, and next always that of the key with the fewest tokens.

    A sequence's length is not known beforehand, so each counts for its key's `usual` tokens.
    """

    def priced(key: str) -> Iterator[tuple[float, Ticket]]:
        return zip(count(served[key], usual[key]), queues[key], strict=False)

    return (ticket for _, ticket in heapq.merge(*map(priced, queues), key=lambda pair: pair[0]))


def release(
    waiting: Iterable[Ticket],
    running: Sequence[Ticket],
    capacity: Capacity,
    patience: float,
    now: float,
    resident: Container[ServedAdapter] | None = None,
) -> list[Ticket]:
    """`waiting` is in order of arrival, or with several keys, in their fair order."""
    free = capacity.slots - sum(capacity.slots_for(each.tokens) for each in running) + _ROUNDING
    least = capacity.slots_for(0)
    exempt: set[ServedAdapter | None] = {None} if capacity.base_is_free else set()
    active = {ticket.adapter for ticket in running} - exempt
    busy = {ticket.key for ticket in running}
    released: list[Ticket] = []
    held: set[str] = set()  # the keys that an overdue request of a busy key waits for
    holds_all_busy = False
    joinable: set[ServedAdapter | None] | None = None  # once an overdue request has been passed
    for ticket in waiting:
        if free < least or joinable == set():
            break
        needed = capacity.slots_for(ticket.tokens)
        is_kept_out = ticket.has_rivals and ticket.key in busy and free - needed < 1
        if ticket.key in (busy if holds_all_busy else held):
            continue
        if is_kept_out:
            if now - ticket.arrived >= patience:
                own = (each.tokens for each in (*running, *released) if each.key == ticket.key)
                holds_all_busy = capacity.slots - sum(map(capacity.slots_for, own)) - needed >= 1
                held.add(ticket.key)
            continue
        if needed > free:
            fits = False
        elif joinable is not None:
            fits = ticket.adapter in joinable
        elif ticket.adapter and resident is not None and ticket.adapter not in resident:
            fits = False
        else:
            fits = ticket.adapter in active | exempt or len(active) < capacity.adapters
        if fits:
            released.append(ticket)
            free -= needed
            busy.add(ticket.key)
            active |= {ticket.adapter} - exempt
        elif joinable is None and now - ticket.arrived >= patience:
            joinable = {each.adapter for each in released}
    return released


def in_the_way(
    ticket: Ticket,
    running: Sequence[Ticket],
    stoppable: Sequence[Ticket],
    capacity: Capacity,
    is_loaded: bool,
) -> list[Ticket]:
    """Those of `stoppable` that must end for `ticket` to start, by preference the first ones.

    There are none if even all would not do. An adapter that is still not loaded needs a restart.
    """

    def fits(stopped: set[Ticket]) -> bool:
        left = [each for each in running if each not in stopped]
        return bool(release([ticket], left, capacity, 0, 0)) if is_loaded else not left

    if not fits(stopped := set(stoppable)):
        return []
    for each in reversed(stoppable):
        if fits(stopped - {each}):
            stopped.remove(each)
    return [each for each in stoppable if each in stopped]
