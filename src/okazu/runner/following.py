"""Make a running server serve what was last decided, by an admin call or in shared storage.

While the storage is away, the last word stands.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from okazu.catalog.declarations import checked_name
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.runner.fetching import Fetched
from okazu.runner.table import AdapterTable
from okazu.store.entries import Entry
from okazu.store.history import after
from okazu.store.manifest import Ref
from okazu.store.release import Release
from okazu.store.shared import Decision, Storage, shown
from okazu.threads import in_own_thread

_log = logging.getLogger("bentoml.okazu")
POLL_SECONDS = 1.0
_REMOTE_POLLS = 6
"""An object store charges for each request, so it is asked only once in so many polls."""
_LISTING_POLLS, _MOST_RETRY_POLLS = 120, 600
_LISTING_SECONDS, _FETCH_SECONDS = 10, 600
_Result = TypeVar("_Result")


def poll_seconds(storage: Storage) -> float:
    return POLL_SECONDS * (_REMOTE_POLLS if "://" in storage.url else 1)


async def ask_storage(work: Callable[[], _Result], seconds: float | None = None) -> _Result:
    """A storage that hangs is an error like any other."""
    try:
        return await in_own_thread(work, seconds := seconds or _LISTING_SECONDS)
    except TimeoutError:
        message = f"Shared storage gave no answer in {seconds:g} s. Check OKAZU_STORAGE."
        raise OkazuError(message) from None


class Failure(NamedTuple):
    """Why a name could not follow these decisions, how often, and when to try again."""

    paths: list[str]
    cause: str
    retries: int
    due: float


_NO_FAILURE = Failure([], "", 0, 0)


class Follower:
    def __init__(self, table: AdapterTable, storage: Storage | None, *, lasting: bool) -> None:
        self.table, self.storage = table, storage
        self.fetched = Fetched(table.store, storage, lasting=lasting)
        self.is_away, self.last_read, self._warning_due = False, 0.0, 0.0
        self.behind: dict[str, Failure] = {}
        self._followed: dict[str, list[str]] = {}
        self._listed: dict[str, list[str]] = {}
        self._under_way: dict[str, tuple[list[str], asyncio.Task[None]]] = {}
        self._mark: str | None = None
        self._listing_due, self._has_announced, self._looking = 0.0, False, asyncio.Lock()

    async def catch_up(self) -> None:
        """At a start. What the storage cannot give now comes from what an earlier run followed."""
        if self.storage:
            where, project = shown(self.storage.url), self.storage.project
            _log.info("Following the decisions of project %s in %s.", project, where)
            await self.look()
            mirror = self.storage.mirror(self.fetched.folder)
            for name, paths in mirror.listed().items():
                if name not in self._followed:
                    try:
                        await self._follow(name, list(map(mirror.decision, paths)))
                    except (OkazuError, OSError) as error:
                        _log.error("%s is not as this server last served it: %s", name, error)

    async def run(self) -> None:
        try:
            while self.storage:
                await asyncio.sleep(poll_seconds(self.storage))
                await self._look()
        finally:
            for _, task in self._under_way.values():
                task.cancel()
            await self._settled()

    async def look(self) -> None:
        """It also waits for the changes that wait for their turn to restart."""
        await self._look()
        await self._settled()

    async def _settled(self) -> None:
        while tasks := [task for _, task in self._under_way.values() if not task.done()]:
            await asyncio.wait(tasks)

    async def _look(self) -> None:
        assert self.storage
        async with self._looking:
            try:
                await ask_storage(partial(self._list, self.storage))
            except OkazuError as error:
                if not self.is_away or time.monotonic() >= self._warning_due:
                    self._warning_due = time.monotonic() + _MOST_RETRY_POLLS * POLL_SECONDS
                    _log.warning("Shared storage is away, so nothing changes here. %s", error)
                self.is_away, self._listing_due = True, 0
                return
            if self.is_away:
                _log.info("Shared storage is back.")
            self.is_away, self.last_read = False, time.time()
            self.behind = {name: self.behind[name] for name in self.behind.keys() & self._listed}
            for name, paths in self._listed.items():
                await self._begin(self.storage, name, paths)

    async def put(
        self, name: str, release: Release, models: Sequence[str], *, is_published: bool
    ) -> list[str]:
        """An admin call's change. Unless it `is_published`, the other servers are then told."""
        if not is_published:
            release = release.model_copy(update={"decided": self._now(name, models)})
        entries = await self._entries(release)
        models = await self.table.put(name, release, entries, models)
        if not is_published:
            releases: dict[str, dict[str, Release]] = {}
            for model in models:
                releases.setdefault(self.table.lock.models[model].engine, {})[model] = release
            decision = Decision(time=release.decided, root="", releases=releases, only=models)
            await self._publish(name, decision, models, list(entries.values()))
        return models

    async def remove(self, name: str, models: Sequence[str]) -> list[str]:
        if not (removed := self.table.remove(name, models, now := self._now(name, models))):
            message = f"No adapter {name} is served here. GET /admin/adapters lists them."
            raise RequestError(message, status=404, code="model_not_found")
        await self._publish(name, Decision(time=now, root="", gone=removed), removed, [])
        return removed

    async def entry(self, ref: Ref) -> Entry | None:
        return await ask_storage(partial(self.fetched.get, ref), _FETCH_SECONDS)

    async def _entries(self, release: Release) -> dict[Ref, Entry]:
        entries = {}
        for ref in (version.served for version in release.traffic):
            if not (entry := await self.entry(ref)):
                raise OkazuError(f"{ref.tag} was not pushed. Promote it again.")
            entries[ref] = entry
        self.fetched.tidy({*self.table.versions_in_use(), *(e.version for e in entries.values())})
        return entries

    def _now(self, name: str, models: Sequence[str]) -> float:
        return after(max(self.table.decided(model, name) for model in models))

    async def _publish(
        self, name: str, decision: Decision, models: Sequence[str], entries: Sequence[Entry]
    ) -> None:
        def write(storage: Storage) -> None:
            for entry in entries:
                storage.push(entry)
            for root in {self.table.weights[model].manifest.root for model in models}:
                storage.publish(name, decision.model_copy(update={"root": root}))

        try:
            if self.storage:
                await ask_storage(partial(write, self.storage), _FETCH_SECONDS)
        except OkazuError as error:
            message = f"Only this server has the change, because shared storage is away. {error}"
            raise RequestError(message, status=502, code="storage_error") from None

    def _list(self, storage: Storage) -> None:
        """Most looks take one request. A listing now and then finds what a killed writer left."""
        mark, now = storage.mark(), time.monotonic()
        if mark == self._mark and now < self._listing_due and "://" in storage.url:
            return
        if mark is None:
            storage.check_presence()
        if not self._has_announced:
            self._has_announced = True
            with suppress(OkazuError):  # A server may have leave only to read.
                for engine in {model.engine for model in self.table.lock.models.values()}:
                    storage.announce(engine)
        self._listed = storage.listed(unscoped=not self._listing_due)
        self._mark, self._listing_due = mark, now + _LISTING_POLLS * POLL_SECONDS

    async def _begin(self, storage: Storage, name: str, paths: list[str]) -> None:
        """A turn to restart can take many minutes to come, so no other decision waits for that."""
        if name in self._under_way:
            earlier, task = self._under_way[name]
            if earlier != paths and task in self.table.awaiting_turn:
                task.cancel()
                await asyncio.wait([task])
            if not task.done():
                return
            del self._under_way[name]
            if not task.cancelled():
                task.result()
        failed, _, _, due = self.behind.get(name, _NO_FAILURE)
        if self._followed.get(name) == paths or (failed == paths and time.monotonic() < due):
            return
        task = asyncio.create_task(self._look_at(storage, name, paths))
        self._under_way[name] = paths, task
        try:
            while not task.done() and task not in self.table.awaiting_turn:
                await asyncio.wait([task], timeout=POLL_SECONDS)
        except asyncio.CancelledError:
            task.cancel()
            raise
        if task.done():
            await self._under_way.pop(name)[1]

    async def _look_at(self, storage: Storage, name: str, paths: list[str]) -> None:
        failed, _, count, _ = self.behind.get(name, _NO_FAILURE)
        try:
            decisions = await ask_storage(lambda: [*map(storage.decision, paths)])
            await self._follow(name, decisions)
        except (OkazuError, OSError) as error:
            count = count + 1 if failed == paths else 0
            pause = min(2**count, _MOST_RETRY_POLLS) * POLL_SECONDS
            self.behind[name] = Failure(paths, str(error), min(count, 30), time.monotonic() + pause)
            said = "%s stays as it is, unlike in shared storage, and is tried again in %g s: %s"
            _log.error(said, name, pause, error)
            return
        self._followed[name] = paths
        self.behind.pop(name, None)
        with suppress(OkazuError):
            for decision in sorted(decisions, key=lambda each: each.time):
                storage.mirror(self.fetched.folder).publish(name, decision, keeps_time=True)

    async def _follow(self, name: str, decisions: Sequence[Decision]) -> None:
        name = checked_name(name)
        for model, locked in self.table.lock.models.items():
            root = self.table.weights[model].manifest.root
            own = (each for each in decisions if each.root == root and each.concerns(model))
            decision = max(own, key=lambda each: each.time, default=None)
            if not decision or decision.time <= self.table.decided(model, name):
                continue
            if model in decision.gone:
                if self.table.remove(name, [model], decision.time):
                    _log.info("%s:%s is no longer served, as shared storage says.", model, name)
                continue
            if not (releases := decision.releases.get(locked.engine)):
                raise OkazuError(f"it is not there for {locked.engine}. Promote it again now.")
            release = releases.get(model) or _unproven(next(iter(releases.values())))
            release = release.model_copy(update={"decided": decision.time})
            await self.table.put(name, release, await self._entries(release), [model])
            version = self.table.routes.versions(model, name)[0].version
            _log.info("%s:%s serves %s, as shared storage says.", model, name, version)
        self._check_base(name, decisions)

    def _check_base(self, name: str, decisions: Sequence[Decision]) -> None:
        """A decision for another base is meant for other servers, unless it names a model here."""
        roots = {weights.manifest.root for weights in self.table.weights.values()}
        last = max(decisions, key=lambda each: each.time)
        named = {model for models in last.releases.values() for model in models}
        for model in self.table.lock.models if last.root not in roots else ():
            is_served = bool(self.table.routes.versions(model, name))
            is_meant = model in named or (is_served and last.concerns(model))
            if is_meant and last.time > self.table.decided(model, name):
                raise OkazuError(
                    f"it was decided for other weights of {model} than this server has. Deploy "
                    f"those, or promote {name} again from a project that has this server's."
                )


def _unproven(release: Release) -> Release:
    """Its evidence is from another model."""
    stable, canary = (
        v and v.model_copy(update={"evidence": None}) for v in (release.stable, release.canary)
    )
    return release.model_copy(update={"stable": stable, "canary": canary})
