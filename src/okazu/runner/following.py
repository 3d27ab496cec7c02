"""Follow what shared storage says is to be served. While it is away, the last word stands."""

import asyncio
import logging
import math
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from okazu.catalog.declarations import checked_name
from okazu.errors import OkazuError, file_errors_explained
from okazu.generation import RequestError
from okazu.runner.live import put_adapter, remove_adapter
from okazu.store.digests import digest_of, file_digest
from okazu.store.documents import write_atomically
from okazu.store.entries import MANIFEST, Entry, Store
from okazu.store.lock import LockedAdapter
from okazu.store.shared import FOLLOWED, Offer, Serving, Storage
from okazu.threads import in_own_thread

if TYPE_CHECKING:
    from okazu.runner.runner import Runner

_log = logging.getLogger("bentoml.okazu")
POLL_SECONDS = 1.0
_LISTING_SECONDS, _FETCH_SECONDS, _MOST_RETRY_POLLS = 10, 600, 60


class Follower:
    def __init__(self, runner: "Runner", storage: Storage) -> None:
        self._runner, self._storage = runner, storage
        self.has_tried = asyncio.Event()
        """Set after the first look, so that a new replica is not ready on old versions."""
        self._followed: dict[str, str] = {}
        self._retries: dict[str, tuple[str, int, float]] = {}
        """For a name that failed: its state then, how often, and when to try again."""
        self._is_away, self._is_empty = False, True
        self._folder = runner.store.scratch / FOLLOWED
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    async def run(self) -> None:
        try:
            self._notes.mkdir(parents=True, exist_ok=True)
            (self._folder / "models").mkdir(exist_ok=True)
        except OSError:  # The store is read-only, as in a container.
            self._temporary = tempfile.TemporaryDirectory(prefix="okazu-")
            self._folder = Path(self._temporary.name)
            for each in (self._notes, self._folder / "models"):
                each.mkdir(parents=True)
        try:
            while True:
                await self._look()
                if not self.has_tried.is_set():
                    await self._recall()
                    self.has_tried.set()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            if self._temporary:
                self._temporary.cleanup()

    async def share(
        self, name: str, locked: LockedAdapter | None, entries: dict[str, Entry], models: list[str]
    ) -> None:
        """Pass a change that this server has made on to the others. None is a removal."""
        engines = {model: self._runner.locked[model].engine for model in models}
        offers = [Offer(model=m, engine=e, adapter=locked) for m, e in engines.items() if locked]

        def write() -> None:
            manifests = {tag: self._storage.push(entry) for tag, entry in entries.items()}
            gone, root = [] if locked else models, self._root_of(models[0])
            serving = Serving(root=root, offers=offers, manifests=manifests, gone=gone)
            if name in (self._storage.states() or ()):
                serving = serving.over(self._storage.serving(name))
            self._storage.publish(name, serving)

        await in_own_thread(write, _FETCH_SECONDS)

    @property
    def _notes(self) -> Path:
        return self._folder / "serving" / digest_of(self._storage.url)[:20]

    async def _look(self) -> None:
        try:
            states = await in_own_thread(self._states, _LISTING_SECONDS)
        except (OkazuError, TimeoutError) as error:
            if not self._is_away:
                _log.warning("Shared storage is away, so nothing changes here. %s", error)
            self._is_away = True
            return
        self._is_away, self._is_empty = False, states is None
        for name, state in (states or {}).items():
            failed, count, due = self._retries.get(name, ("", 0, 0))
            if self._followed.get(name) == state or (failed == state and time.monotonic() < due):
                continue
            try:
                serving = await in_own_thread(
                    partial(self._storage.serving, name), _LISTING_SECONDS
                )
                await self._apply(name, serving)
                self._followed[name] = state
                with suppress(OSError):
                    write_atomically(self._notes / f"{name}.json", serving.text())
            except (OkazuError, OSError) as error:
                count = count + 1 if failed == state else 0
                pause = min(2**count, _MOST_RETRY_POLLS) * POLL_SECONDS
                if isinstance(error, RequestError) and error.status != 503:
                    pause = math.inf  # The engine has refused it, and would again.
                self._retries[name] = state, count, time.monotonic() + pause
                if not count:
                    _log.error("%s stays as it is, unlike in shared storage: %s", name, error)

    def _states(self) -> dict[str, str] | None:
        if not self.has_tried.is_set():
            with suppress(OkazuError):  # A server may have leave only to read.
                for each in self._runner.locked.values():
                    self._storage.announce(each.engine)
        return self._storage.states()

    async def _recall(self) -> None:
        """What an earlier run followed, for the names that the storage could not give now."""
        for file in self._notes.glob("*.json"):
            if file.stem not in self._followed and (self._is_empty or file.stem in self._retries):
                with suppress(OkazuError, OSError):
                    await self._apply(file.stem, Serving.read(file, fix=""))

    async def _apply(self, name: str, serving: Serving) -> None:
        runner = self._runner
        name = checked_name(name)
        for model, own in runner.locked.items():
            if self._root_of(model) != serving.root:
                continue
            if model in serving.gone:
                if name in runner.supervisors[model].adapters:
                    remove_adapter(runner, name, [model])
                    _log.info("%s:%s is no longer served, as shared storage says.", model, name)
                continue
            offers = [each for each in serving.offers if each.engine == own.engine]
            if not offers and serving.offers:
                raise OkazuError(f"it is not there for {own.engine}. Promote it again now.")
            for offer in sorted(offers, key=lambda each: each.model != model)[:1]:
                fetch = partial(self._entries, offer.adapter, serving)
                entries = await in_own_thread(fetch, _FETCH_SECONDS)
                [route] = await put_adapter(runner, name, entries, offer.adapter, [model])
                _log.info("%s serves %s, as shared storage says.", route.full_name, route.version)

    def _entries(self, locked: LockedAdapter, serving: Serving) -> dict[str, Entry]:
        """Each is kept under its manifest's digest, since one tag may have had other weights."""
        own, fetched, entries = self._runner.store, Store(self._folder / "models"), {}
        with file_errors_explained():
            for tag in (each.served for each in locked.versions):
                if not (digest := serving.manifests.get(tag)):
                    raise OkazuError(f"{tag} was not pushed. Promote it again.")
                if own.is_sound(tag) and file_digest(own.get(tag).path / MANIFEST) == digest:
                    entries[tag] = own.get(tag)
                    continue
                kept = f"{tag.partition(':')[0]}:{digest[:20]}"
                again = fetched.has(kept) and not fetched.is_sound(kept)
                entries[tag] = self._storage.pull(kept, digest, fetched, again=again)
        return entries

    def _root_of(self, model: str) -> str:
        return self._runner.store.get(self._runner.locked[model].served).manifest.root
