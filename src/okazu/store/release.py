"""What a name serves. The lock, the admin routes and shared storage all carry this one value."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field

from okazu.catalog.behaviour import Behaviour
from okazu.errors import OkazuError
from okazu.store.documents import Record
from okazu.store.evidence import Proof
from okazu.store.manifest import Ref


class LockedVersion(Record):
    id: str
    number: int | None = None
    """None for weights that an admin call brought without one."""
    weights: Ref
    served: Ref
    """What the engine loads: the same entry, or the form that was made for it."""
    chat_template: str | None = None
    """Its own, where that is not its model's."""
    behaviour: Behaviour | None = None
    evidence: Proof | None = None
    judged: float = 0
    """Whoever gave it traffic knew of its verdicts up to this time."""


class Release(Record):
    stable: LockedVersion
    canary: LockedVersion | None = None
    share: float | None = Field(None, gt=0, lt=1)
    others: tuple[LockedVersion, ...] = ()
    """Those that only a request for their number reaches."""
    withheld: dict[str, float] = Field(default_factory=dict)
    """The versions that no request may reach, with when each failed."""
    decided: float = 0
    """Of two releases for one name, the later one wins."""

    @property
    def traffic(self) -> list[LockedVersion]:
        return [self.stable, self.canary] if self.canary else [self.stable]

    @property
    def versions(self) -> list[LockedVersion]:
        return [*self.traffic, *self.others]

    @property
    def shares(self) -> dict[str, float]:
        canary = {self.canary.id: self.share or 0} if self.canary else {}
        return {self.stable.id: 1 - sum(canary.values())} | canary

    def overlooks(self, failed: Mapping[str, float]) -> bool:
        """Whether it gives traffic to a version with a failure that its maker did not know of."""
        return any(failed.get(version.id, 0) > version.judged for version in self.traffic)

    def get(self, number: int) -> LockedVersion:
        if found := next((each for each in self.versions if each.number == number), None):
            return found
        known = ", ".join(map(str, sorted(each.number or 0 for each in self.versions)))
        raise OkazuError(
            f"version {number} is not in the store. Choose from {known}, or run `okazu pull`."
        )

    def all_on(self, version: LockedVersion) -> Self:
        others = tuple(each for each in self.versions if each is not version)
        changes = {"stable": version, "canary": None, "share": None, "others": others}
        return self.model_copy(update=changes)

    def traffic_alone(self) -> Self:
        return self.model_copy(update={"others": ()})
