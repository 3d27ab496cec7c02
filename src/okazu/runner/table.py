"""The adapters of a running server. Nothing else changes its routes."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace

from okazu.catalog.behaviour import Behaviour
from okazu.engines.table import ENGINES
from okazu.engines.templates import check_template
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.runner.plan import release_routes
from okazu.runner.probe import PROBE
from okazu.runner.restarts import in_turn
from okazu.runner.routing import Route, Routes
from okazu.runner.sequences import Sequences
from okazu.runner.supervisor import Supervisor
from okazu.settings import Settings
from okazu.store.claims import Claims
from okazu.store.contents import check_digests
from okazu.store.entries import Entry, Store
from okazu.store.lock import Lock
from okazu.store.manifest import RESCALED_FOR, WHOLLY_RESCALED, Ref
from okazu.store.release import Release
from okazu.store.users import Lease

_EARLIER_VERSIONS = 8
_PREPARE = "Prepare it for this server with `okazu live add`."


class AdapterTable:
    def __init__(
        self,
        lock: Lock,
        routes: Routes,
        supervisors: Mapping[str, Supervisor],
        store: Store,
        settings: Settings,
    ) -> None:
        self.lock, self.routes, self.store, self.lease = lock, routes, store, Lease(store)
        self._supervisors, self._settings = supervisors, settings
        self.claims: Claims | None = None
        """Where the replicas take turns to restart, once this one has traffic."""
        self.awaiting_turn: set[object] = set()
        """The tasks whose change has stopped nothing yet, and waits for its turn to restart."""
        self._arriving: list[Route] = []
        self.weights = {name: store.get(model.served.tag) for name, model in lock.models.items()}
        releases = {(k, n): r for k, m in lock.models.items() for n, r in m.adapters.items()}
        self._decided = {key: release.decided for key, release in releases.items()}
        self._withheld = {key: release.withheld for key, release in releases.items()}

    def decided(self, model: str, name: str) -> float:
        """When what the name serves on that model was decided."""
        return self._decided.get((model, name), self.lock.removed.get(name, 0))

    def tags(self) -> set[str]:
        routes = self.routes.every_version()
        return {route.tag for route in routes} | {r.evidence.tag for r in routes if r.evidence}

    def versions_in_use(self) -> set[str]:
        """Of the entries that a route, an engine, a waiting request or a change under way has."""
        held = (a for s in self._supervisors.values() for a in (*s.resident, *s.admission.needed()))
        routed = (route.adapter for route in (*self.routes.every_version(), *self._arriving))
        return {adapter.version for adapter in (*held, *routed) if adapter}

    def is_loaded(self, route: Route) -> bool:
        return self._supervisors[route.model].admission.is_loaded(route.adapter)

    async def put(
        self, name: str, release: Release, entries: Mapping[Ref, Entry], models: Sequence[str]
    ) -> list[str]:
        """Serve the release on those of `models` that it was made for, after a test request.

        `entries` has each version's served weights.
        """
        if name in self._supervisors:
            raise RequestError(f"{name} is a model. Give the adapter another name.", status=409)
        if any(release.overlooks(self._withheld.get((model, name), {})) for model in models):
            raise RequestError(
                f"This version of {name} has failed `okazu verify`, which the history that chose "
                "it does not show. Bring that up to date, and promote another version.",
                status=409,
            )
        misfits = {
            model: next(filter(None, (self._misfit(model, e) for e in entries.values())), None)
            for model in models
        }
        if all(misfits.values()):
            cause = f"{release.stable.served.tag} {misfits[models[0]]}"
            raise RequestError(f"{cause}. {_PREPARE}", status=409)
        routes = {}
        try:
            await asyncio.to_thread(check_digests, list(entries.values()), _PREPARE)
            for version in release.versions:
                self._check_code(version.behaviour or Behaviour())
                check_template(version.chat_template or "")
            for model in (model for model in models if not misfits[model]):
                served = model, self.lock.models[model], name, release
                routes[model] = release_routes(*served, entries.get, self._settings)
        except OkazuError as error:
            raise RequestError(str(error), status=409) from None
        self._arriving += (arriving := [route for each in routes.values() for route in each])
        try:
            for route in arriving:
                await self._try(route)
        finally:
            for route in arriving:
                self._arriving.remove(route)
        if any(self.decided(model, name) > release.decided for model in routes):
            raise RequestError(
                f"A newer change to {name} finished first, so this one was not applied.", status=409
            )
        for model, versions in routes.items():
            self._switch(model, name, release, versions)
        self.lease.claim(self.tags())
        return list(routes)

    def remove(self, name: str, models: Sequence[str], decided: float) -> list[str]:
        """Return those that served it. What is in flight or waits still ends on its weights."""
        self._decided |= {(model, name): decided for model in models}
        removed = [model for model in models if self._supervisors[model].adapters.pop(name, None)]
        for model in removed:
            self.routes.remove(model, name)
            self._supervisors[model].tally.adapters.pop(name, None)
        self.lease.claim(self.tags())
        return removed

    def _switch(self, model: str, name: str, release: Release, versions: list[Route]) -> None:
        """The versions that it served before stay within reach by their numbers."""
        assert versions[0].adapter
        self._supervisors[model].adapters[name] = versions[0].adapter
        self._decided[model, name] = release.decided
        failed = self._withheld.get((model, name), {}) | release.withheld
        self._withheld[model, name] = {k: v for k, v in failed.items() if k not in release.shares}
        numbers = {None, *(route.number for route in versions)}
        ids = {*release.withheld, *(route.id for route in versions)}
        earlier = (r for r in self.routes.versions(model, name) if r.number not in numbers)
        kept = [replace(route, share=None) for route in earlier if route.id not in ids]
        self.routes.put(*versions, *kept[:_EARLIER_VERSIONS])

    async def _try(self, route: Route) -> None:
        supervisor = self._supervisors[route.model]
        assert route.adapter
        async with AsyncExitStack() as turn:
            self.awaiting_turn.add(task := asyncio.current_task())
            try:
                await turn.enter_async_context(in_turn(self.claims, supervisor, route.adapter))
            finally:
                self.awaiting_turn.remove(task)
            supervisor.changes += 1
            try:
                plain = replace(route, behaviour=Behaviour())
                await Sequences(supervisor, plain, [PROBE], owed=True).whole()
            finally:
                supervisor.changes -= 1

    def _misfit(self, model: str, entry: Entry) -> str | None:
        manifest, locked, weights = entry.manifest, self.lock.models[model], self.weights[model]
        if not manifest.adapter:
            return "is not an adapter"
        if manifest.root != weights.manifest.root:
            return f"was prepared for another base than that of {model}"
        variant = locked.weights.tag.partition(":")[2] if locked.rescaled else None
        if manifest.recipe.get(RESCALED_FOR) != variant:
            return (
                f"was prepared for a variant whose layers have other scales than those of {model}"
            )
        if locked.rescaled and WHOLLY_RESCALED not in manifest.recipe:
            return f"may be rescaled only in part for {model}"
        form = "plain" if "plain" in manifest.recipe else "peft"
        form = "gguf" if manifest.adapter.format == "gguf" else form
        if form != ENGINES[locked.engine].loads or manifest.adapter.merge_only:
            return f"is not in the form that {locked.engine} loads"
        return None

    def _check_code(self, behaviour: Behaviour) -> None:
        """A key to change adapters is no key to run code: only what it started with runs."""
        models = self.lock.models.values()
        own = [version.behaviour for model in models for version in model.versions()]
        behaviours = filter(None, [*own, *(model.behaviour for model in models)])
        known = {pair for each in behaviours for pair in each.code.items()}
        for name in {*behaviour.code, *(f.function for f in behaviour.output if f.function)}:
            if (name, behaviour.code.get(name)) not in known:
                raise OkazuError(
                    f"The filter {name[:100]} is new code, which a running server does not take. "
                    "Restart the server, or build it into the Bento."
                )
