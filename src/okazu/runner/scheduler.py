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

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from okazu.engines.contract import Capacity, ServedAdapter


@dataclass(frozen=True, eq=False, slots=True)
class Ticket:
    adapter: ServedAdapter | None
    """None for the base model."""
    arrived: float


def release(
    waiting: Iterable[Ticket],
    running: Sequence[Ticket],
    capacity: Capacity,
    patience: float,
    now: float,
    resident: Container[ServedAdapter] | None = None,
) -> list[Ticket]:
    """`waiting` is in order of arrival."""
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
