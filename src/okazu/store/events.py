"""What can happen to a name. Each is one file in history/NAME/, which never changes."""

from typing import Annotated, Literal

from pydantic import Field

from okazu.store.documents import Document, Record
from okazu.store.manifest import Recipe, Ref

OWN_BEHAVIOUR = {"system_prompt", "prompt_template", "labels", "json_schema", "answer_schema"}
"""What each version keeps for itself, of its adapter's behaviour."""


class Version(Record):
    id: str
    """The identity of its entry. Other events name it so, because a merge may change its number."""
    number: int
    weights: Ref
    root: str | None = None
    """The fingerprint of its base."""
    content: str | None = None
    """A digest of its files, whatever their names."""
    made: str
    source: str | None = None
    """Its source or its data, as the declaration spelt it."""
    recipe: Recipe
    system_prompt: str | None = None
    prompt_template: str | None = None
    labels: tuple[str, ...] | None = None
    json_schema: str | None = None
    answer_schema: str | None = None
    chat_template: str | None = None
    """Like the five above, as declared while this version was the newest."""


class Traffic(Record):
    stable: str
    canary: str | None = None
    share: float | None = None
    accepted: tuple[str, ...] = ()
    """Those that were given traffic with --allow-failed."""

    @property
    def shares(self) -> dict[str, float]:
        canary = {self.canary: self.share or 0} if self.canary else {}
        return {self.stable: 1 - sum(canary.values())} | canary


class Made(Record):
    """The declaration gives this version now. After a return to earlier data, it is an old one."""

    kind: Literal["made"] = "made"
    version: Version
    behaviour: str | None = None
    """A digest of the declared defaults and filters, which hold for every version."""


class Verified(Record):
    kind: Literal["verified"] = "verified"
    id: str
    model: str
    checks: dict[str, bool]
    pass_rate: float | None = None


class Scored(Record):
    kind: Literal["scored"] = "scored"
    id: str
    scores: dict[str, float]
    worse_than: dict[str, bool] = Field(default_factory=dict)
    """For each version that `compare` set it against."""


class Promoted(Record):
    kind: Literal["promoted", "rolled back"] = "promoted"
    traffic: Traffic


class Removed(Record):
    kind: Literal["removed"] = "removed"
    id: str | None = None
    """One version's weights, or with none, the whole name."""


Change = Made | Verified | Scored | Promoted | Removed


class Event(Document):
    time: float
    what: Annotated[Change, Field(discriminator="kind")]
