"""What every step of one `prepare` shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from okazu.catalog.sources import HubSource, Source
from okazu.engines.hardware import Hardware
from okazu.engines.installs.llamacpp import llama_source
from okazu.prepare.hub import HubListing
from okazu.prepare.listing import Listing
from okazu.prepare.local import LocalListing
from okazu.prepare.workshop import Workshop
from okazu.settings import Settings
from okazu.store.entries import Entry, Store
from okazu.store.lock import Lock


@dataclass
class Workspace:
    settings: Settings
    hardware: Hardware
    store: Store
    workshop: Workshop
    commits: dict[str, str]
    _listings: dict[Source, Listing] = field(default_factory=dict)
    _configs: set[Path] = field(default_factory=set)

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
        folder = self.store.workspace / "configs" / model.version
        if folder not in self._configs:
            self.workshop.run(
                f"Reading the architecture of {model.tag}",
                "converters.write_config",
                fix="Use the model's Hub id as its source, or an adapter in GGUF form.",
                llama=llama_source(self.settings),
                gguf=model.weights,
                target=folder,
            )
            self._configs.add(folder)
        return folder


@contextmanager
def open_workspace(project: Path, settings: Settings) -> Iterator[Workspace]:
    with Workshop(settings) as workshop:
        commits = dict(Lock.of(project).commits)
        yield Workspace(settings, Hardware.detect(), Store.open(), workshop, commits)
