"""A replica: the API and the runner of one machine, on the cores that Ray gave it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from starlette.responses import Response

from okazu.api.access import generation_fields
from okazu.api.app import add_admin_routes, create_app
from okazu.api.errors import error_response
from okazu.bundle.exports import Export, download
from okazu.cluster.calls import Call, Part, Taken
from okazu.cluster.changes import Change, Journal
from okazu.errors import OkazuError, file_errors_explained
from okazu.generation import RequestError
from okazu.host.hardware import Hardware
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.service.deployment_hook import served_by_bento
from okazu.service.logs import log_to_stderr
from okazu.settings import Settings, load_settings
from okazu.store.entries import Store

# Each part costs Ray milliseconds of CPU, whatever its size. So a replica's streams share this many
# a second, and a part of a busy replica holds several tokens.
_PARTS_PER_SECOND, _LONGEST_PAUSE = 200, 0.5


class Replica:
    async def __init__(self, export: Export, given: Mapping[str, Any], release: str) -> None:  # type: ignore[misc]
        self._stack, self._changing = AsyncExitStack(), asyncio.Lock()
        self._release, self._gateway, self._applied = release, "", 0
        self._fault: str | None = None
        self._answering = 0
        settings, app = load_settings(**given), create_app(None)
        log_to_stderr(settings)
        granted = ray.get_runtime_context().get_assigned_resources()
        with file_errors_explained():
            runner = await asyncio.to_thread(_runner, export, settings, granted)
            await self._stack.enter_async_context(runner.running())
        add_admin_routes(app)  # The gateway decides who reaches them.
        self._app, self._runner, app.state.runner = app, runner, runner

        async def hold(name: str) -> None:
            """The runner does the loading. This tells Ray's router, which evicts as it does."""

        most = settings.max_resident * len(runner.supervisors)
        self._hold = serve.multiplexed(hold, max_num_models_per_replica=most)
        for model, supervisor in runner.supervisors.items():
            for adapter in supervisor.resident:
                await self._hold(f"{model}:{adapter.name}")

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def check_health(self) -> None:
        """A dead engine is no cause: the runner restarts that sooner than Ray could."""
        if self._fault:
            raise OkazuError(self._fault)

    async def ready(self) -> bool:
        return self._runner.ready and not self._fault

    async def release(self) -> str:
        return self._release

    async def metrics(self) -> tuple[str, str]:
        return serve.get_replica_context().replica_id.unique_id, self._runner.metrics()

    async def answer(
        self, call: Call, model: str | None, journal: Journal
    ) -> AsyncIterator[Taken | Part]:
        if await self.follow(journal):
            yield Taken(None, refused=True)
            return
        route: Route | None = self._runner.routes.get(model) if model else None
        if route and route.adapter:
            await self._hold(route.full_name)
        yield Taken(route.full_name if route and route.adapter else None)
        notes: dict[str, Any] = {}
        self._answering += 1
        try:
            async with aclosing(call.answered(self._app, notes, self._pause)) as batches:
                async for messages in batches:
                    goes_on = messages[-1].get("more_body", "body" not in messages[-1])
                    yield Part(messages, {} if goes_on else generation_fields(notes))
        finally:
            self._answering -= 1

    def _pause(self) -> float:
        return min(self._answering / _PARTS_PER_SECOND, _LONGEST_PAUSE)

    async def attempt(self, change: Change, journal: Journal) -> Response:
        """On one replica first, so that a change which is refused reaches no other."""
        if refusal := await self.follow(journal):
            return refusal
        async with self._changing:
            response = await self._apply(change)
            if response.status_code == 200 and not self._runner.follower:
                self._gateway, self._applied = journal.gateway, change.number
            return response

    async def follow(self, journal: Journal) -> Response | None:
        """Make the changes that it lacks. If it cannot, it refuses calls until Ray replaces it."""
        if journal.release == self._release:
            if self._applied and journal.gateway != self._gateway:
                self._fault = "The gateway has restarted, which ends the live changes."
            elif journal.last > self._applied:
                await asyncio.shield(self._catch_up(journal))
        if not self._fault:
            return None
        return error_response(RequestError(self._fault, status=503, code="engine_stopped"))

    async def _catch_up(self, journal: Journal) -> None:
        async with self._changing:
            for change in await journal.changes:
                if change.number > self._applied and not self._fault:
                    status = (await self._apply(change)).status_code
                    if status == 503:  # Its engine has died meanwhile.
                        status = (await self._apply(change)).status_code
                    # A removal takes the addition that it undid out of the journal.
                    if status != 200 and (status, change.call.method) != (404, "DELETE"):
                        self._fault = f"A replica could not load {change.name}. See its log."
                    self._gateway, self._applied = journal.gateway, change.number

    async def _apply(self, change: Change) -> Response:
        for upload in change.uploads:
            response = await Call("POST", "/admin/entries", body=await upload).response(self._app)
            if response.status_code != 201:
                return response
        return await change.call.response(self._app)


def _runner(export: Export, settings: Settings, granted: Mapping[str, float]) -> Runner:
    """Ray counts cores and memory, but holds nobody to them. It does hide the other GPUs."""
    store, node = Store.open(), Hardware.detect()
    served = served_by_bento(download(export, store), settings)
    cores = node.cores[: max(1, int(granted.get("CPU", 1)))]
    memory = int(min(node.memory, granted.get("memory", node.memory)))
    return Runner(served, store, settings, replace(node, cores=cores, memory=memory))
