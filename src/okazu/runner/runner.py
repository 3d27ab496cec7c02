"""Every served model, behind one way in."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Self

from okazu.engines.contract import ServedModel
from okazu.engines.session import Session
from okazu.engines.table import ENGINES, check_fields
from okazu.errors import about
from okazu.generation import (
    Chat,
    GenerationRequest,
    Prompt,
    RequestError,
    queue_timeout,
    with_system,
)
from okazu.host.hardware import Hardware
from okazu.runner.callers import CALLER
from okazu.runner.capture import Capture, capturing
from okazu.runner.checks import as_text, check_request, check_task
from okazu.runner.following import Follower
from okazu.runner.labels import for_label
from okazu.runner.ledger import Ledger
from okazu.runner.meter import Meter
from okazu.runner.metrics import metrics_text, reporting_text, storage_text, traffic_text
from okazu.runner.plan import plan_models, plan_routes
from okazu.runner.reporting import Reporter
from okazu.runner.routing import Route
from okazu.runner.sequences import Sequences
from okazu.runner.shaping import shaped
from okazu.runner.supervisor import Supervisor
from okazu.runner.table import AdapterTable
from okazu.runner.tracing import SPAN
from okazu.settings import Settings
from okazu.store.claims import Claims
from okazu.store.entries import Store
from okazu.store.lock import Lock
from okazu.store.reports import Subject
from okazu.store.shared import Storage
from okazu.threads import in_background

_COUNTED_CONTEXTS = 4


class Runner:
    def __init__(
        self,
        lock: Lock,
        store: Store,
        settings: Settings,
        hardware: Hardware,
        storage: Storage | None,
        *,
        checking: bool,
    ) -> None:
        """Get one from `open_runner`."""
        self.locked, self.settings = lock.models, settings
        plans = plan_models(lock.models, store, settings, hardware)
        self.routes, self.supervisors = plan_routes(lock.models, plans, store, settings), {}
        for name, plan in plans.items():
            with about(name):
                program = ENGINES[plan.engine].install(settings, hardware)
            self.supervisors[name] = Supervisor(plan, program, settings, checking=checking)
        self.capture: Capture | None = None
        self.table = AdapterTable(lock, self.routes, self.supervisors, store, settings)
        self.follower = Follower(self.table, storage, lasting=bool(settings.storage))
        self.ledger = Ledger()
        self.reporter = Reporter(storage, self.ledger) if storage and settings.storage else None
        self._is_current = False

    @property
    def ready(self) -> bool:
        """A new replica is not, until it has looked for newer versions than its own."""
        return self._is_current and all(each.is_ready for each in self.supervisors.values())

    @property
    def reads_images(self) -> bool:
        return any(each.model.encoder for each in self.supervisors.values())

    def model(self, route: Route) -> ServedModel:
        return self.supervisors[route.model].model

    def context(self, route: Route) -> int:
        return self.supervisors[route.model].context

    def metrics(self) -> str:
        tallies = {name: supervisor.tally for name, supervisor in self.supervisors.items()}
        for name, tally in tallies.items():
            tally.keep_only(route for route in self.routes.every_version() if route.model == name)
        text, follower = metrics_text(tallies) + traffic_text(self.routes), self.follower
        if follower.storage:
            text += storage_text(
                is_up=not follower.is_away, last_read=follower.last_read, behind=follower.behind
            )
        if self.reporter:
            text += reporting_text(is_failing=self.reporter.is_failing)
        return text

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """The engines are up inside it. One that fails its first start raises."""
        async with AsyncExitStack() as stack:
            stack.enter_context(self.table.lease.held(self.table.tags()))
            stack.callback(self.follower.fetched.close)
            self.capture = stack.enter_context(capturing(self.settings))
            if self.reporter:  # It ends after the engines, so its last report has every request.
                await stack.enter_async_context(self.reporter.running())
            # In turn, because vLLM sizes its cache by the free memory.
            for supervisor in self.supervisors.values():
                await stack.enter_async_context(supervisor.running())
            await self.follower.catch_up()
            await stack.enter_async_context(in_background(self.follower.run()))
            if self.follower.storage:
                self.table.claims = Claims(self.follower.storage)
            self._is_current = True
            yield self

    def submit(self, route: Route, requests: Sequence[GenerationRequest]) -> Sequences:
        supervisor = self.supervisors[route.model]
        versions = self.routes.versions(route.model, route.adapter_name or None)
        canaries, is_test = [each.id for each in versions if each.share], CALLER.get().is_test
        subject = Subject(
            key=CALLER.get().key,
            model=route.model,
            adapter=route.adapter_name,
            version_id="" if is_test else route.id,
            canary=" ".join([versions[0].id, *canaries]) if canaries else "",
        )
        meter = Meter(route, supervisor.tally, subject, self.ledger, SPAN.get())
        meter.asked(requests, is_cold=not supervisor.admission.is_loaded(route.adapter))
        plain = cache(partial(as_text, supervisor.model, route))
        try:
            supervisor.check(route.adapter)
            asked = (for_label(each, route, plain) for each in requests)
            sent = [shaped(each, route.behaviour, i, plain) for i, each in enumerate(asked)]
            for request in sent:
                check_task(request, supervisor.model)
                check_fields(supervisor.engine_name, request)
                check_request(request, supervisor.model, route.adapter, supervisor.context)
            sequences = Sequences(supervisor, route, sent, meter=meter)
        except RequestError as error:
            meter.failed(error)
            raise
        if self.capture and route.task == "generate" and not is_test:
            self.capture.watch(sequences, requests, subject)
        return sequences

    async def feedback(
        self, id: str, index: int, good: bool | None, correction: str | None
    ) -> None:
        """An answer counts once, by the rating that it has in the end."""
        if not self.capture:
            message = (
                "This server keeps no requests, and so no feedback. Start it with OKAZU_CAPTURE."
            )
            raise RequestError(message, status=409, code="capture_is_off")
        subject, version, before, after = await self.capture.feedback(id, index, good, correction)
        if after and after != before:
            self.ledger.add(subject, {after: 1} | ({before: -1} if before else {}))
            if supervisor := self.supervisors.get(subject.model):
                tally = supervisor.tally.adapters[subject.adapter]
                tally.versions[version if subject.adapter else ""].feedback[after] += 1

    async def render(self, route: Route, chat: Chat, *, for_answer: bool) -> str:
        return (await self._read(route, chat, for_answer)).text

    async def tokenize(
        self, route: Route, given: str | Chat, *, opened: bool = False, for_answer: bool = True
    ) -> tuple[int, ...]:
        """With `opened`, a text gets the special tokens that start a prompt."""
        if isinstance(given, str):
            async with self._session(route, given) as session:
                return await session.encode(route.adapter, given, opened=opened)
        return (await self._read(route, given, for_answer)).tokens

    async def _read(self, route: Route, chat: Chat, for_answer: bool) -> Prompt:
        chat = replace(chat, messages=with_system(chat.messages, route.behaviour.system))
        async with self._session(route, chat) as session:
            plain = partial(as_text, session.model, route)
            given = route.is_head and for_label(GenerationRequest(chat), route, plain).input
            if not isinstance(given, str):
                return await session.prompt(
                    route.adapter,
                    session.model.templated(route.adapter, chat),
                    for_answer=for_answer,
                )
            return await session.prompt(route.adapter, given)

    async def detokenize(self, route: Route, tokens: Sequence[int]) -> str:
        async with self._session(route, tuple(tokens)) as session:
            return await session.decode(route.adapter, tokens)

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
