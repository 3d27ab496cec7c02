"""Every served model, behind one way in."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Self

from okazu.engines.contract import ServedAdapter, Session
from okazu.engines.table import ENGINES, check_fields
from okazu.errors import about
from okazu.generation import Chat, GenerationRequest, RequestError, queue_timeout, with_system
from okazu.host.hardware import Hardware
from okazu.runner.callers import CALLER
from okazu.runner.capture import Capture, capturing
from okazu.runner.checks import check_request, check_task
from okazu.runner.following import Follower
from okazu.runner.metrics import metrics_text
from okazu.runner.plan import adapter_route, plan_models, plan_routes
from okazu.runner.routing import Route
from okazu.runner.sequences import Sequences, error_code
from okazu.runner.shaping import shaped
from okazu.runner.supervisor import Supervisor
from okazu.settings import Settings
from okazu.store.entries import Store
from okazu.store.lock import LockedAdapter, LockedModel
from okazu.store.shared import Storage
from okazu.store.users import Lease

_COUNTED_CONTEXTS = 4


class Runner:
    def __init__(
        self,
        locked: Mapping[str, LockedModel],
        store: Store,
        settings: Settings,
        hardware: Hardware | None = None,
    ) -> None:
        """It starts nothing, and refuses what could not start."""
        self.locked, self.store, self.settings = locked, store, settings
        hardware = hardware or Hardware.detect()
        plans = plan_models(locked, store, settings, hardware)
        self.routes, self.supervisors = plan_routes(locked, plans, store, settings), {}
        for name, plan in plans.items():
            with about(name):
                program = ENGINES[plan.engine].install(settings, hardware)
            self.supervisors[name] = Supervisor(plan, program, settings)
        self.capture: Capture | None = None
        self._lease = Lease(store)
        self.follower = Follower(self, Storage(settings.storage)) if settings.storage else None

    @property
    def ready(self) -> bool:
        is_current = not self.follower or self.follower.has_tried.is_set()
        return is_current and all(each.tally.up for each in self.supervisors.values())

    def metrics(self) -> str:
        return metrics_text({name: each.tally for name, each in self.supervisors.items()})

    async def run(self, started: asyncio.Event | None = None) -> None:
        """Keep the engines up until cancelled. An engine that fails its first start ends this."""
        with self._lease.held(self._tags()), capturing(self.settings) as self.capture:
            await self._run(started)

    def claim_entries(self) -> None:
        """After a change of the routes, so that `prune` and `remove` leave their entries alone."""
        self._lease.claim(self._tags())

    def _tags(self) -> set[str]:
        routes = self.routes.every_version()
        return {each.tag for each in routes} | {
            each.evidence.tag for each in routes if each.evidence
        }

    async def _run(self, started: asyncio.Event | None) -> None:
        supervisors, watching = self.supervisors.values(), []
        try:
            for each in supervisors:  # In turn, because vLLM sizes its cache by the free memory.
                await each.start()
                watching.append(asyncio.create_task(each.keep_running()))
            if self.follower:
                watching.append(asyncio.create_task(self.follower.run()))
                await self.follower.has_tried.wait()
            if started:
                started.set()
            await asyncio.gather(*watching)
        finally:
            for task in watching:
                task.cancel()
            await asyncio.gather(*watching, return_exceptions=True)
            stopped = RequestError("The server is stopping.", status=503, code="engine_stopped")
            for each in supervisors:
                each.tally.up = False
                each.admission.close(stopped)
                each.admission.reject(stopped)
            await asyncio.gather(*(each.stop() for each in supervisors))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """For a caller with nothing to do until the engines are ready."""
        started = asyncio.Event()
        task, waiting = asyncio.create_task(self.run(started)), asyncio.create_task(started.wait())
        try:
            await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
            yield self
        finally:
            task.cancel()
            waiting.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def submit(self, route: Route, requests: Sequence[GenerationRequest]) -> Sequences:
        supervisor = self.supervisors[route.model]
        name = route.adapter.name if route.adapter else ""
        tally, usage = (
            supervisor.tally.adapters[name],
            supervisor.tally.usage[CALLER.get().key, name],
        )
        tally.requests += 1
        usage.requests += 1
        tally.cold_requests += not supervisor.admission.is_loaded(route.adapter)
        try:
            supervisor.check(route.adapter)
            sent = [shaped(each, route.behaviour, index) for index, each in enumerate(requests)]
            for request in sent:
                check_task(request, supervisor.model)
                check_fields(supervisor.engine_name, request)
                check_request(request, supervisor.model, route.adapter, supervisor.context)
            sequences = Sequences(supervisor, route, sent)
        except RequestError as error:
            tally.errors[error_code(error)] += 1
            usage.errors += 1
            raise
        if self.capture and route.task == "generate":
            self.capture.watch(sequences, requests)
        return sequences

    async def render(self, route: Route, chat: Chat, *, for_answer: bool) -> str:
        chat = replace(chat, messages=with_system(chat.messages, route.behaviour.system))
        async with self._session(route, chat) as session:
            chat = session.model.templated(route.adapter, chat)
            return await session.render(chat, for_answer=for_answer)

    async def tokenize(
        self, route: Route, given: str | Chat, *, opened: bool = False, for_answer: bool = True
    ) -> tuple[int, ...]:
        """With `opened`, a text gets the special tokens that start a prompt."""
        if isinstance(given, str):
            async with self._session(route, given) as session:
                return await session.tokenize(given, opened=opened)
        chat = replace(given, messages=with_system(given.messages, route.behaviour.system))
        async with self._session(route, chat) as session:
            chat = session.model.templated(route.adapter, chat)
            return await session.chat_tokens(chat, for_answer=for_answer)

    async def detokenize(self, route: Route, tokens: Sequence[int]) -> str:
        async with self._session(route, tuple(tokens)) as session:
            return await session.detokenize(tokens)

    @asynccontextmanager
    async def _session(
        self, route: Route, given: str | tuple[int, ...] | Chat
    ) -> AsyncIterator[Session]:
        """For a quick call that generates nothing. It takes a turn, so the engine is up for it."""
        supervisor = self.supervisors[route.model]
        # A client counts tokens to learn by how much its prompt is too long.
        request, room = GenerationRequest(given), _COUNTED_CONTEXTS * supervisor.context
        check_fields(supervisor.engine_name, request)
        check_request(request, supervisor.model, route.adapter, room)
        supervisor.check(route.adapter)
        [(ticket, turn)] = supervisor.admission.enter(
            route.adapter, 1, key=CALLER.get().key
        ).items()
        try:
            async with asyncio.timeout(self.settings.queue_timeout):
                await turn
            yield supervisor.session
        except TimeoutError:
            raise queue_timeout(self.settings.queue_timeout) from None
        finally:
            supervisor.admission.leave(ticket)

    def adapter_route(self, model: str, adapter: ServedAdapter, locked: LockedAdapter) -> Route:
        base = self.routes.find(model)
        return adapter_route(base, self.locked[model], adapter, locked, self.settings)
