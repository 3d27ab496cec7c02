"""What every step of one `prepare` shares."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from okazu.catalog.declarations import split_version
from okazu.catalog.sources import HubSource, Source
from okazu.engines.installs.llamacpp import llama_converters
from okazu.host.hardware import Hardware
from okazu.prepare.job_runner import JobRunner
from okazu.prepare.sources.hub import HubListing
from okazu.prepare.sources.listing import Listing
from okazu.prepare.sources.local import LocalListing
from okazu.progress import step, warn
from okazu.records.files import existing_file
from okazu.settings import Settings
from okazu.store.digests import remembered_digest
from okazu.store.entries import Entry, Store
from okazu.store.histories import Histories
from okazu.store.lock import Lock
from okazu.store.manifest import Ref
from okazu.store.shared import Storage

# Sixteen-bit weights double in float32, and the work on them needs room too.
_WIDENED = 3


@dataclass
class Context:
    settings: Settings
    hardware: Hardware
    target: Hardware
    """What will serve: this machine, except in a build."""
    store: Store
    jobs: JobRunner
    commits: dict[str, str]
    lock: Lock
    """As it was when this run began."""
    histories: Histories
    elsewhere: bool = False
    """Whether another machine will serve, so that this one's driver and disk do not matter."""
    shipping: bool = False
    """Whether this run builds what the lock holds."""
    weights: dict[str, Entry] = field(default_factory=dict)
    """Of each model that this run has resolved."""
    noted: set[str] = field(default_factory=set)
    """The adapters whose declared version this run has put in their histories."""
    wanted: set[tuple[str, int | None]] = field(default_factory=set)
    """The versions that the command names, which are fetched if the store lacks them."""
    adding: str | None = None
    """The adapter that this run is to declare, or to give new weights."""
    _listings: dict[Source, Listing] = field(default_factory=dict)
    _configs: set[Path] = field(default_factory=set)
    _warned: set[str] = field(default_factory=set)

    def warn(self, message: str, topic: str | None = None) -> None:
        """Once for each message or topic, however many variants it holds for."""
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            warn(message.strip())

    def want(self, names: Iterable[str]) -> None:
        self.wanted.update(split_version(name.rpartition(":")[2]) for name in names)

    @property
    def storage(self) -> Storage | None:
        return Storage(url, self.histories.project) if (url := self.settings.storage) else None

    def pull(self, ref: Ref) -> Entry | None:
        """From shared storage, if that has it. Other weights under its tag stay as they are."""
        if not (storage := self.storage) or not storage.has(ref):
            return None
        here = self.store.find(ref)
        tag = here.tag if here else ref.alias if self.store.has(ref.tag) else ref.tag
        with step(f"Pulling {ref.tag}"):
            return storage.pull(ref, self.store, tag)

    def digest(self, file: Path) -> str:
        return remembered_digest(existing_file(file), self.store.cache / "digests")

    def listing(self, source: Source) -> Listing:
        if source not in self._listings:
            if isinstance(source, HubSource):
                hub = HubListing(source, self.store, self.commits.get(source.ref))
                self._listings[source], self.commits[source.ref] = hub, hub.commit
            else:
                self._listings[source] = LocalListing(source, self.store)
        return self._listings[source]

    def config_folder(self, model: Entry) -> Path:
        """A folder with the model's config.json, which a GGUF file does not come with."""
        if model.model.format == "transformers":
            return model.path
        folder = self.store.cache / "configs" / model.version
        if folder not in self._configs:
            self.jobs.run(
                f"Reading the architecture of {model.tag}",
                "converters.write_config",
                fix="Use the model's Hub id as its source, or an adapter in GGUF form.",
                llama=llama_converters(self.settings),
                gguf=model.weights,
                target=folder,
            )
            self._configs.add(folder)
        return folder


def exact_size(model: Entry) -> int:
    """The bytes that work on the model takes in float32."""
    return _WIDENED * model.size


def exact_dtype(model: Entry, memory: int) -> str:
    """float32 where the model fits in this memory so, and else its own type."""
    return "float32" if exact_size(model) < memory else "auto"


@contextmanager
def open_context(project: Path, settings: Settings, *, serving: bool = False) -> Iterator[Context]:
    """Unless it is for `serving` now, what else runs on the GPUs does not decide the engine."""
    hardware = Hardware.detect()
    target = hardware if serving else hardware.idle()
    with JobRunner(settings, hardware) as jobs:
        lock, store = Lock.of(project), Store.open()
        stored = dict(lock.commits), lock, Histories(project, store)
        yield Context(settings, hardware, target, store, jobs, *stored)
