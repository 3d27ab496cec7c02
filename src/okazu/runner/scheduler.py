"""Which waiting requests to hand to the engine now: a pure function of the queue and the clock.

An engine batches only so many adapters (stock llama-server: one), so requests go in groups by
adapter. A request may therefore be passed by later ones that fit the running group. The bound:

    Once a request has waited `patience` seconds, a later one starts before it only by joining a
    request that arrived before it, on the same adapter and in the same release.

So it waits for `patience`, for what is then running, and for at most one turn for each request
that was ahead of it.

A request whose adapter is not loaded fits nowhere. Once it is overdue it holds back the later ones
in the same way, so the engine runs dry and can be restarted with that adapter.
"""

import heapq
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from okazu.engines.contract import Capacity, ServedAdapter


@dataclass(frozen=True, eq=False, slots=True)
class Ticket:
    adapter: ServedAdapter | None
    """None for the base model."""
    arrived: float
    key: str = ""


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
    free = capacity.slots - len(running)
    exempt: set[ServedAdapter | None] = {None} if capacity.base_is_free else set()
    active = {ticket.adapter for ticket in running} - exempt
    released: list[Ticket] = []
    joinable: set[ServedAdapter | None] | None = None  # once an overdue request has been passed
    for ticket in waiting:
        if len(released) >= free or joinable == set():
            break
        if joinable is not None:
            fits = ticket.adapter in joinable
        elif ticket.adapter and resident is not None and ticket.adapter not in resident:
            fits = False
        else:
            fits = ticket.adapter in active | exempt or len(active) < capacity.adapters
        if fits:
            released.append(ticket)
            active |= {ticket.adapter} - exempt
        elif joinable is None and now - ticket.arrived >= patience:
            joinable = {each.adapter for each in released}
    return released
