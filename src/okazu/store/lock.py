"""okazu.lock: each prepared model with its exact weights and settings. Serving reads no more."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self

from pydantic import Field

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import EngineOptions, split_version
from okazu.errors import OkazuError, about, did_you_mean
from okazu.settings import EngineName
from okazu.store.documents import Document, Record
from okazu.store.evidence import Proof
from okazu.store.history import after
from okazu.store.manifest import Ref
from okazu.store.release import LockedVersion, Release

LOCK_FILE = "okazu.lock"


class CacheLayout(Record):
    """Of a model in which not every layer caches every token."""

    full_layers: int
    sliding_layers: int = 0
    window: int = 0
    state_bytes: int = 0
    """What the recurrent layers together keep for one sequence, whatever its length."""


class LockedModel(Record):
    weights: Ref
    served: Ref
    root: Ref
    """The imported model at the top of the lineage."""
    tokenizer: Ref | None = None
    """A lock of version 1 has none, and its engine's tokenizer serves."""
    encoder: Ref | None = None
    """Where it reads images: how they are cut, and for llama.cpp, the encoder's weights."""
    engine: EngineName
    default: bool
    options: EngineOptions
    behaviour: Behaviour = Behaviour()
    adapters: dict[str, Release]
    evidence: Proof | None = None
    """Only the lock of a Bento or of a running service has evidence."""
    cache_layout: CacheLayout | None = None
    rescaled: bool = Field(False, exclude_if=lambda rescaled: not rescaled)
    """Whether its quantizer rescaled its layers, so that each adapter needs a form of its own."""

    @property
    def parts(self) -> list[Ref]:
        """What serving the model itself reads."""
        return [ref for ref in (self.served, self.tokenizer, self.encoder) if ref]

    def versions(self) -> list[LockedVersion]:
        return [version for release in self.adapters.values() for version in release.versions]

    def with_adapters(self, adapters: dict[str, Release]) -> Self:
        return self.model_copy(update={"adapters": adapters})

    def with_only(self, names: Collection[str]) -> Self:
        """With these versions, such as `router@2`, each as an adapter of its own."""
        every = {f"{key}@{v.number}": v for key, a in self.adapters.items() for v in a.versions}
        return self.with_adapters(
            {key: Release(stable=every[key]) for key in names if key in every}
        )

    def without_canaries(self) -> Self:
        return self.with_adapters({key: r.all_on(r.stable) for key, r in self.adapters.items()})

    def pinned(self, names: Sequence[str]) -> Self:
        """With each version that is named, such as `router@2`, as what its bare name serves."""
        adapters = dict(self.adapters)
        for name in names:
            bare, number = split_version(name.rpartition(":")[2])
            if number is not None and (release := adapters.get(bare)):
                with about(bare):
                    chosen = release.all_on(release.get(number))
                adapters[bare] = chosen.model_copy(update={"decided": after(release.decided)})
        return self.with_adapters(adapters)

    def shipped_tags(self) -> list[str]:
        """No evidence, which quotes the user's examples. Its checks are in the lock."""
        return [ref.tag for ref in (*self.parts, *(each.served for each in self.versions()))]

    def refs(self) -> list[Ref]:
        adapters = (ref for each in self.versions() for ref in (each.weights, each.served))
        return [self.root, self.weights, *self.parts, *adapters]


class Lock(Document):
    project: str = ""
    """The id under which its servers look in shared storage."""
    models: dict[str, LockedModel] = Field(default_factory=dict)
    commits: dict[str, str] = Field(default_factory=dict)
    """The commit that each Hub `repository@revision` stood for when it was first asked."""
    sources: dict[str, str] = Field(default_factory=dict)
    """Each model's source as it was spelt, by which one that is gone is told from a typo."""
    removed: dict[str, float] = Field(default_factory=dict)
    """When each adapter left the project, so that no earlier decision brings it back."""
    evidence: tuple[Ref, ...] = ()
    """What `push` last sent along."""

    @classmethod
    def of(cls, project: Path) -> Self:
        fix = "After a merge, take either side's. Or else delete it. Then run `okazu prepare`."
        return cls.read(path, fix=fix) if (path := project / LOCK_FILE).exists() else cls()

    def with_models(self, models: dict[str, LockedModel]) -> Self:
        return self.model_copy(update={"models": models, "evidence": ()})

    def select(self, names: Sequence[str]) -> Self:
        """The named models, in order; with no names, the default ones, or else all."""
        if not self.models:
            raise OkazuError(f"There is no model in {LOCK_FILE}. Run `okazu prepare`.")
        for name in names:
            if name.lower() not in self.models:
                raise OkazuError(f"{name} is not in {LOCK_FILE}. {did_you_mean(name, self.models)}")
        defaults = [name for name, model in self.models.items() if model.default]
        chosen = [name.lower() for name in names or defaults or self.models]
        return self.with_models({name: self.models[name] for name in chosen})

    def refs(self) -> list[Ref]:
        return list(dict.fromkeys(ref for model in self.models.values() for ref in model.refs()))

    def tags(self) -> set[str]:
        return {ref.tag for ref in self.refs()}
