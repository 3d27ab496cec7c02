"""okazu.lock: each prepared model with its exact tags and settings. Serving reads nothing else."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

from pydantic import Field

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import EngineOptions
from okazu.errors import OkazuError, did_you_mean
from okazu.settings import EngineName
from okazu.store.documents import Document, Record, write_atomically
from okazu.store.entries import Store
from okazu.store.locking import exclusive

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

    def served_tags(self) -> list[str]:
        return [self.served, *(adapter.served for adapter in self.adapters.values())]

    def shipped_tags(self) -> list[str]:
        links = [self.evidence, *(adapter.evidence for adapter in self.adapters.values())]
        return [*self.served_tags(), *(link.tag for link in links if link)]

    def tags(self) -> list[str]:
        imported = [adapter.tag for adapter in self.adapters.values()]
        return [self.root, self.tag, *imported, *self.served_tags()]


class Lock(Document):
    models: dict[str, LockedModel] = Field(default_factory=dict)
    commits: dict[str, str] = Field(default_factory=dict)
    """The commit that each Hub `repository@revision` stood for when it was first asked."""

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
        if after != before:
            write_atomically(project / LOCK_FILE, after.text())


def _kept(items: Mapping[str, _Item], declared: Collection[str]) -> dict[str, _Item]:
    return {key: items[key] for key in sorted(items) if key in declared}
