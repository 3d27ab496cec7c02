"""okazu.lock: each prepared model with its exact tags and settings. Serving reads nothing else."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from pydantic import Field

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import EngineOptions, split_version
from okazu.errors import OkazuError, about, did_you_mean
from okazu.settings import EngineName
from okazu.store.documents import Document, Record, write_atomically
from okazu.store.entries import Store
from okazu.store.locking import exclusive
from okazu.store.users import register_project

LOCK_FILE = "okazu.lock"
_Item = TypeVar("_Item")


class EvidenceLink(Record):
    """Only the lock of a Bento or of a running service has these."""

    tag: str
    as_served: bool


class CacheLayout(Record):
    """Of a model in which not every layer caches every token."""

    full_layers: int
    sliding_layers: int = 0
    window: int = 0
    state_bytes: int = 0
    """What the recurrent layers together keep for one sequence, whatever its length."""


class LockedAdapter(Record):
    tag: str
    served: str
    """The tag that the engine loads: this same one, or that of the form made for it."""
    chat_template: str | None = None
    """Its own, where that is not its model's."""
    behaviour: Behaviour | None = None
    evidence: EvidenceLink | None = None
    number: int = Field(1, exclude_if=lambda number: number == 1)
    """Its version. The adapter's bare name serves this one, except for the canary's share."""
    others: tuple["LockedAdapter", ...] | None = None
    """The other versions that a request may name."""
    share: float | None = Field(None, gt=0, lt=1)
    """Of the one among `others` that is a canary."""

    @property
    def versions(self) -> list["LockedAdapter"]:
        return [self, *(self.others or ())]

    @property
    def canary(self) -> "LockedAdapter | None":
        return next((each for each in self.others or () if each.share), None)

    def serving(self, number: int) -> "LockedAdapter":
        """With all the traffic on this version."""
        plain = [each.model_copy(update={"others": None, "share": None}) for each in self.versions]
        if not (chosen := next((each for each in plain if each.number == number), None)):
            known = ", ".join(map(str, sorted(each.number for each in plain)))
            raise OkazuError(
                f"version {number} is not in the store. Choose from {known}, or run `okazu pull`."
            )
        others = tuple(each for each in plain if each is not chosen)
        return chosen.model_copy(update={"others": others or None})

    def with_traffic(self) -> Self:
        """Without the versions that only a request for their number reaches."""
        return self.model_copy(update={"others": self.canary and (self.canary,)})


class LockedModel(Record):
    tag: str
    served: str
    root: str
    """The tag of the imported model at the top of the lineage."""
    engine: EngineName
    default: bool
    options: EngineOptions
    behaviour: Behaviour = Behaviour()
    adapters: dict[str, LockedAdapter]
    evidence: EvidenceLink | None = None
    cache_layout: CacheLayout | None = None
    rescaled: bool = Field(False, exclude_if=lambda rescaled: not rescaled)
    """Whether its quantizer rescaled its layers, so that each adapter needs a form of its own."""

    def versions(self) -> list[LockedAdapter]:
        return [each for adapter in self.adapters.values() for each in adapter.versions]

    def with_only(self, names: Collection[str]) -> Self:
        """With these of its adapters, such as `router` or `router@2`, each as one of its own."""
        every = {f"{key}@{v.number}": v for key, a in self.adapters.items() for v in a.versions}
        every |= self.adapters
        alone = {"others": None, "share": None}
        chosen = {name: every[name].model_copy(update=alone) for name in names if name in every}
        return self.model_copy(update={"adapters": chosen})

    def pinned(self, names: Sequence[str]) -> Self:
        """With each version that is named, such as `router@2`, as what its bare name serves."""
        adapters = dict(self.adapters)
        for name in names:
            bare, number = split_version(name.rpartition(":")[2])
            if number is not None and bare in adapters:
                with about(bare):
                    adapters[bare] = adapters[bare].serving(number)
        return self.model_copy(update={"adapters": adapters})

    def served_tags(self) -> list[str]:
        return [self.served, *(each.served for each in self.versions())]

    def shipped_tags(self) -> list[str]:
        links = [self.evidence, *(each.evidence for each in self.versions())]
        return [*self.served_tags(), *(link.tag for link in links if link)]

    def tags(self) -> list[str]:
        imported = [each.tag for each in self.versions()]
        return [self.root, self.tag, *imported, *self.served_tags()]


class Lock(Document):
    models: dict[str, LockedModel] = Field(default_factory=dict)
    commits: dict[str, str] = Field(default_factory=dict)
    """The commit that each Hub `repository@revision` stood for when it was first asked."""
    pushed: dict[str, str] | None = None
    """For each tag in shared storage, its manifest's digest. A tag alone names only the inputs."""

    @classmethod
    def of(cls, project: Path) -> Self:
        path = project / LOCK_FILE
        return cls.read(path, fix="Delete it and run `okazu prepare`.") if path.exists() else cls()

    def select(self, names: Sequence[str]) -> dict[str, LockedModel]:
        """The named models, in order; with no names, the default ones, or else all."""
        if not self.models:
            raise OkazuError(f"There is no model in {LOCK_FILE}. Run `okazu prepare`.")
        for name in names:
            if name.lower() not in self.models:
                raise OkazuError(f"{name} is not in {LOCK_FILE}. {did_you_mean(name, self.models)}")
        defaults = [name for name, model in self.models.items() if model.default]
        return {
            name.lower(): self.models[name.lower()] for name in names or defaults or self.models
        }

    def tags(self) -> set[str]:
        return {tag for model in self.models.values() for tag in model.tags()}


def update_lock(project: Path, store: Store, prepared: Lock, declared: Collection[str]) -> None:
    """Record `prepared`, and forget the names and revisions that are no longer `declared`."""
    with exclusive(store.scratch / "projects.lock", f"writing {LOCK_FILE}"):
        before = Lock.of(project)
        models = {
            name: model.model_copy(update={"adapters": _kept(model.adapters, declared)})
            for name, model in _kept(before.models | prepared.models, declared).items()
        }
        after = Lock(models=models, commits=_kept(before.commits | prepared.commits, declared))
        pushed, tags = prepared.pushed or before.pushed or {}, after.tags()
        pushed = {tag: each for tag, each in pushed.items() if tag in tags or ".proof:" in tag}
        after = after.model_copy(update={"pushed": pushed or None})
        register_project(store, project, before.tags() | after.tags())
        if after != before:
            write_atomically(project / LOCK_FILE, after.text())


def _kept(items: Mapping[str, _Item], declared: Collection[str]) -> dict[str, _Item]:
    return {key: items[key] for key in sorted(items) if key in declared}
