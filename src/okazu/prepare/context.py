"""What every step of one `prepare` shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from okazu.catalog.sources import HubSource, Source
from okazu.engines.installs.llamacpp import llama_source
from okazu.host.hardware import Hardware
from okazu.prepare.job_runner import JobRunner
from okazu.prepare.sources.hub import HubListing
from okazu.prepare.sources.listing import Listing
from okazu.prepare.sources.local import LocalListing
from okazu.progress import warn
from okazu.records.files import existing_file
from okazu.settings import Settings
from okazu.store.digests import remembered_digest
from okazu.store.entries import Entry, Store
from okazu.store.history import History
from okazu.store.lock import Lock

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
    elsewhere: bool = False
    """Whether another machine will serve, so that this one's driver and disk do not matter."""
    is_settled: bool = True
    """False after a failure that the next start may not have."""
    histories: dict[str, History] = field(default_factory=dict)
    """With the versions that this run has found, before they are written."""
    _listings: dict[Source, Listing] = field(default_factory=dict)
    _configs: set[Path] = field(default_factory=set)
    _warned: set[str] = field(default_factory=set)

    def warn(self, message: str, topic: str | None = None) -> None:
        """Once for each message or topic, however many variants it holds for."""
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            warn(message.strip())

    def digest(self, file: Path) -> str:
        return remembered_digest(existing_file(file), self.store.scratch / "digests")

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
        folder = self.store.scratch / "configs" / model.version
        if folder not in self._configs:
            self.jobs.run(
                f"Reading the architecture of {model.tag}",
                "converters.write_config",
                fix="Use the model's Hub id as its source, or an adapter in GGUF form.",
                llama=llama_source(self.settings),
                gguf=model.weights,
                target=folder,
            )
            self._configs.add(folder)
        return folder


def exact_dtype(model: Entry, memory: int) -> str:
    """float32 where the model fits in this memory so, and else its own type."""
    return "float32" if _WIDENED * model.size < memory else "auto"


@contextmanager
def open_context(project: Path, settings: Settings, *, serving: bool = False) -> Iterator[Context]:
    """Unless it is for `serving` now, what else runs on the GPUs does not decide the engine."""
    hardware = Hardware.detect()
    target = hardware if serving else hardware.idle()
    with JobRunner(settings, hardware) as jobs:
        lock = Lock.of(project)
        yield Context(settings, hardware, target, Store.open(), jobs, dict(lock.commits), lock)
