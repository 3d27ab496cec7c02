"""Live changes of adapters, kept for the replicas that start later."""

from dataclasses import dataclass
from typing import Any

from okazu.cluster.calls import Call


@dataclass(frozen=True)
class Change:
    number: int
    name: str
    call: Call
    uploads: tuple[Any, ...] = ()
    """The Ray objects that hold the archives of its versions."""


@dataclass(frozen=True)
class Journal:
    """It goes with every call, so it holds the changes by reference."""

    release: str
    """An update has two releases side by side, and each keeps to its own changes."""
    gateway: str
    last: int = 0
    changes: Any = None
