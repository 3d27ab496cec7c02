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
from okazu.bundle.exports import Export, download
from okazu.cluster.calls import Call, Part, Taken
from okazu.errors import file_errors_explained
from okazu.host.hardware import Hardware
from okazu.runner.opening import open_runner
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.service.deployment_hook import served_by_bento
from okazu.service.logs import log_to_stderr
from okazu.settings import Settings, load_settings
from okazu.store.entries import Store
from okazu.store.shared import Storage

# Each part costs Ray milliseconds of CPU, whatever its size. So a replica's streams share this many
# a second, and a part of a busy replica holds several tokens.
_PARTS_PER_SECOND, _LONGEST_PAUSE = 200, 0.5


class Replica:
    async def __init__(self, export: Export, given: Mapping[str, Any], deploy: str) -> None:  # type: ignore[misc]
        self._stack, self._deploy, self._answering = AsyncExitStack(), deploy, 0
        settings, app = load_settings(**given), create_app(None)
        log_to_stderr(settings)
        granted = ray.get_runtime_context().get_assigned_resources()
        with file_errors_explained():
            runner = await asyncio.to_thread(_runner, export, settings, granted, deploy)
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

    async def ready(self) -> bool:
        return self._runner.ready

    async def deploy(self) -> str:
        return self._deploy

    async def metrics(self) -> tuple[str, str]:
        return serve.get_replica_context().replica_id.unique_id, self._runner.metrics()

    async def answer(
        self, call: Call, model: str | None, may_decline: bool
    ) -> AsyncIterator[Taken | Part]:
        route: Route | None = self._runner.routes.get(model) if model else None
        if route and may_decline:
            supervisor = self._runner.supervisors[route.model]
            if supervisor.admission.is_full or not supervisor.is_ready:
                yield Taken(None, declined=True)
                return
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

    async def attempt(self, call: Call) -> Response:
        return await call.response(self._app)

    async def follow(self, name: str) -> bool:
        """Whether it now serves the name as the storage says."""
        await (follower := self._runner.follower).look()
        return not follower.is_away and name not in follower.behind


def _runner(
    export: Export, settings: Settings, granted: Mapping[str, float], deploy: str
) -> Runner:
    """Ray counts cores and memory, but holds nobody to them. It does hide the other GPUs."""
    node, served = Hardware.detect(), served_by_bento(download(export, Store.open()), settings)
    cores = node.cores[: max(1, int(granted.get("CPU", 1)))]
    memory = int(min(node.memory, granted.get("memory", node.memory)))
    own = replace(node, cores=cores, memory=memory)
    # With no OKAZU_STORAGE, live changes lie beside the export, and hold for this deploy.
    return open_runner(served, settings, "server", own, Storage(export.url, deploy))
