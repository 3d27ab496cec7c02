"""The one owner of a model's engine: it keeps it running, with the adapters that requests need."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path

from okazu.engines.contract import ServedAdapter, ServedModel
from okazu.engines.session import Passage, Scores, Session
from okazu.engines.table import ENGINES
from okazu.engines.wire import EngineLost, NeverSent
from okazu.errors import OkazuError, about
from okazu.generation import Event, GenerationRequest, RequestError
from okazu.runner.admission import Admission
from okazu.runner.metrics import ModelTally
from okazu.runner.plan import ModelPlan, loaded_with, one_of_each_shape
from okazu.runner.probe import Probes
from okazu.runner.process import Process
from okazu.settings import Settings
from okazu.threads import in_background

_log = logging.getLogger("bentoml.okazu")
_MOST_BACKOFF_SECONDS, _STABLE_SECONDS = 30, 60
_BROKEN_SECONDS = 600
_PROBED_AT_START, _PROBING_SECONDS = 8, 2
NOTICE_SECONDS = 15.0
"""In this time, Kubernetes' probe finds a replica not ready. A quicker restart just takes place."""


class Supervisor:
    def __init__(
        self, plan: ModelPlan, program: Path, settings: Settings, *, checking: bool = False
    ) -> None:
        """While `checking`, it serves an adapter that has no effect too, and restarts nothing."""
        self.model, self.engine_name, self.settings = plan.model, plan.engine, settings
        self._plan, self._program, self._checking = plan, program, checking
        self.adapters = {adapter.name: adapter for adapter in plan.model.adapters}
        """All that are served. Only `max_resident` of them are loaded at once."""
        self.capacity, self.context = plan.launch.capacity, plan.launch.context
        self.admission = Admission(self.capacity, settings.patience, settings.max_queue)
        self.probes = Probes(plan.model.name)
        self.tally = ModelTally()
        self.changes = 0
        """Live changes under way, for which the queue may be held past its deadline."""
        self._process: Process | None = None
        self._backoff = self._start_seconds = 0.0
        self._later = plan.model.later
        self._notices = 0
        self.broken: dict[ServedAdapter, float] = {}
        """Those that did not load, with the time until which they get no other try."""

    @property
    def session(self) -> Session:
        """For the holder of a turn, or for an engine that serves nobody else."""
        assert self._process
        return self._process.session

    @property
    def resident(self) -> list[ServedAdapter]:
        return list(self._process.resident) if self._process else []

    @property
    def is_ready(self) -> bool:
        return self.tally.up and not (self._notices and self.starts_slowly)

    @property
    def starts_slowly(self) -> bool:
        return self._start_seconds >= NOTICE_SECONDS

    def needs_restart(self, adapter: ServedAdapter) -> bool:
        """It refuses an adapter with which the engine could not start, before anything stops."""
        process = self._process
        if not process or adapter in process.resident or process.session.can_load(adapter):
            return False
        self._checked([adapter])
        return True

    @contextmanager
    def giving_notice(self) -> Iterator[None]:
        """It serves on inside, but says that it is not ready, so that a balancer turns away."""
        self._notices += 1
        try:
            yield
        finally:
            self._notices -= 1

    def check(self, adapter: ServedAdapter | None) -> None:
        self.probes.check(adapter)
        if adapter and self.broken.get(adapter, 0) > time.monotonic():
            raise _not_loaded(adapter)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The engine runs inside it, watched, and nowhere else."""
        try:
            await self._start()
            async with in_background(self._keep_running()):
                yield
        finally:
            stopped = RequestError("The server is stopping.", status=503, code="engine_stopped")
            self.tally.up = False
            self.admission.close(stopped)
            self.admission.reject(stopped)
            await self._stop()

    async def score(self, adapter: ServedAdapter | None, passage: Passage) -> Scores:
        process = self._process
        assert process
        process.in_flight += 1
        try:
            return await process.session.score(adapter, passage)
        finally:
            process.in_flight -= 1

    async def _start(self) -> None:
        began = time.monotonic()
        await asyncio.to_thread(self.model.read_vocabulary)
        try:
            await self._launch([], first=True)
        except OkazuError as error:
            if not await self._start_without_the_bad(error):
                raise
        gpus = ",".join(gpu.device for gpu in self._plan.hardware.gpus)
        _log.info(
            "%s is ready on %s after %.1f s: %d adapter(s), %d slots, context up to %d tokens%s",
            *(self.model.name, self.engine_name, time.monotonic() - began),
            *(len(self.adapters), self.capacity.slots, self.context, gpus and f", on GPU {gpus}"),
        )

    async def _start_without_the_bad(self, error: OkazuError) -> bool:
        """If the engine names the adapter that it failed on, and others remain, they are served."""
        while bad := [
            each
            for each in self.adapters.values()
            if each not in self.broken and each.version in str(error)
        ]:
            if self._checking or len(bad) + len(self.broken) == len(self.adapters):
                break
            for each in bad:
                self._give_up(each, error)
            try:
                await self._launch([], first=True)
                return True
            except OkazuError as later:
                error = later
        return False

    async def _keep_running(self) -> None:
        while process := self._process:
            began = time.monotonic()
            tasks = (
                asyncio.create_task(self._trouble(process)),
                asyncio.create_task(self._load(process)),
            )
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            self.admission.close()
            cause = next(task.result() for task in tasks if task in done)
            self.tally.restarts[cause] += 1
            if time.monotonic() - began > _STABLE_SECONDS:
                self._backoff = 0
            if cause == "adapters":
                with self.giving_notice():
                    await self._restart_for_adapters()
            else:
                self.tally.up = False
                what = f"{self.model.name}: the engine {cause}"
                if self._checking:
                    raise await process.explained(
                        what, "Run the command again, or try another engine."
                    )
                _log.error("%s", await process.explained(what, "It is being restarted."))
                await self._recover()

    async def _stop(self) -> None:
        self.admission.close()
        if self._process:
            await self._process.stop()

    async def stream(
        self, adapter: ServedAdapter | None, request: GenerationRequest
    ) -> AsyncGenerator[Event]:
        process, session = self._process, self.session
        assert process
        if adapter:
            process.resident[adapter] = process.resident.pop(adapter)
        if adapter and adapter.end_token is not None and not request.sampling.ignore_eos:
            ends = (*(request.sampling.stop_token_ids or ()), adapter.end_token)
            request = replace(request, sampling=replace(request.sampling, stop_token_ids=ends))
        process.in_flight += 1
        try:
            if adapter:
                await self._probe(adapter, process)
                self.probes.check(adapter)
            process.generating += 1
            try:
                async with aclosing(session.answer(adapter, request, self.context)) as events:
                    async for event in events:
                        yield event
            finally:
                process.generating -= 1
        except RequestError as error:
            # vLLM's server outlives its core by some seconds, and answers 500 meanwhile.
            failed = error.code == "engine_error" and not await session.wire.healthy()
            if not failed and not isinstance(error, EngineLost):
                raise
            # Close at once, or the slot that this frees would feed the queue to a dead engine.
            if process is self._process:
                self.admission.close()
                process.suspect.set()
            raise (NeverSent if isinstance(error, NeverSent) else EngineLost) from error
        finally:
            process.in_flight -= 1

    async def _probe(self, adapter: ServedAdapter, process: Process) -> None:
        if not self._checking:
            base = process.base_logprobs
            await self.probes.run(adapter, process.session, base, lambda: not process.generating)

    async def _probe_first(self) -> None:
        """So that the log names a bad adapter at once. The rest wait for their first request."""
        assert self._process
        deadline = time.monotonic() + _PROBING_SECONDS
        with suppress(RequestError, TimeoutError):  # `_keep_running` mends a broken engine.
            for adapter in self._process.session.model.adapters[:_PROBED_AT_START]:
                if time.monotonic() < deadline:
                    async with asyncio.timeout(self.settings.hang_timeout):
                        await self._probe(adapter, self._process)

    def _cold(self) -> list[ServedAdapter]:
        resident = self._process.resident if self._process else {}
        return [each for each in self.admission.needed() if each not in resident]

    def _checked(self, wanted: list[ServedAdapter]) -> ServedModel:
        """With the wanted adapters, then those used last, then any others, up to the limit."""
        kept = (each for each in self.resident[::-1] if self.adapters.get(each.name) == each)
        cold = set(self._cold())
        needed = (each for each in self.admission.needed() if each not in cold)
        chosen: Iterable[ServedAdapter] = chain(wanted, needed, kept, self.adapters.values())
        chosen = (each for each in chosen if each in wanted or each not in self.broken)
        if self._process:  # One that has left the store since must not keep the rest down.
            chosen = (each for each in chosen if each.path.exists())
        model = replace(loaded_with(self.model, chosen, self.settings), later=self._later)
        if not self._plan.launch.least_context:  # Requests were checked against this context.
            options = model.options.model_copy(update={"context_length": self.context})
            model = replace(model, options=options)
        with about(model.name):
            ENGINES[self.engine_name].launch(model, self._plan.hardware, Path("engine.sock"))
        return model

    async def _launch(self, wanted: list[ServedAdapter], *, first: bool = False) -> None:
        model, began = self._checked(wanted), time.monotonic()
        await self._stop()
        process = Process(ENGINES[self.engine_name], self._program, model, self._plan.hardware)
        try:
            what = f"{self.model.name}: {self.engine_name} did not start"
            await process.ready(what, wanted[:1] or model.adapters[:1], self.settings.hang_timeout)
        except BaseException:
            await process.stop()
            raise
        self._process, self.context = process, process.context
        self._start_seconds = time.monotonic() - began
        if first:
            await self._probe_first()
        self.tally.up = True
        self._open(process)

    def _open(self, process: Process) -> None:
        self.tally.resident, self.capacity = len(process.resident), process.session.capacity
        self._later = one_of_each_shape([*self._later, *process.resident])
        for each in process.resident.keys() & self.broken.keys():
            del self.broken[each]
        self.admission.open(self.capacity, process.resident)
        self.admission.attention.set()

    async def _trouble(self, process: Process) -> str:
        while (cause := await process.trouble(self.settings.hang_timeout)) == "none":
            self._open(process)
        return cause

    async def _load(self, process: Process) -> str:
        """Load what requests wait for. It returns when that takes a restart, and nothing runs."""
        while True:
            await self.admission.attention.wait()
            self.admission.attention.clear()
            for adapter in self._cold():
                try:
                    if not adapter.path.exists():
                        self._give_up(adapter, f"{adapter.path} is gone. Prepare it again.")
                    elif await self._swapped_in(adapter, process):
                        self._open(process)
                except EngineLost:
                    process.suspect.set()
                    await asyncio.sleep(1)
                except RequestError as error:
                    self._give_up(adapter, error)
            if self._cold() and self.admission.is_idle and not self.admission.attention.is_set():
                self.admission.close()  # At once, or a request could start before the restart.
                return "adapters"

    async def _swapped_in(self, adapter: ServedAdapter, process: Process) -> bool:
        limit = self.settings.max_resident
        if len(process.resident) >= limit and process.resident.keys() <= self._ahead_of(adapter):
            return False
        if not process.session.can_load(adapter):
            return False
        await process.session.load(adapter)
        process.resident[adapter] = None
        kept, needed = self._ahead_of(adapter) | {adapter}, set(self.admission.needed())
        idle = [each for each in process.resident if each not in kept]
        idle.sort(key=lambda each: (each in needed, self.adapters.get(each.name) == each))
        evicted = idle[: max(0, len(process.resident) - limit)]
        for each in evicted:
            del process.resident[each]
        for each in evicted:
            await process.session.unload(each)
        return True

    def _ahead_of(self, adapter: ServedAdapter) -> set[ServedAdapter]:
        """Those of the requests that run, and of those that wait in front of this one's."""
        return set(takewhile(lambda each: each != adapter, self.admission.needed()))

    async def _restart_for_adapters(self) -> None:
        """If the engine will not start with them all, try the first alone, and then blame it."""
        cold = self._cold()
        for wanted in [cold, cold[:1]] if len(cold) > 1 else [cold]:
            try:
                await self._launch(wanted)
                return
            except (OkazuError, OSError) as error:
                if len(wanted) == 1:
                    self._give_up(cold[0], error)
        await self._recover()

    def _give_up(self, adapter: ServedAdapter, cause: Exception | str) -> None:
        _log.error("The adapter %s did not load: %s", adapter.name, cause)
        self.broken[adapter] = time.monotonic() + _BROKEN_SECONDS
        self.admission.reject(_not_loaded(adapter), adapter)

    async def _recover(self) -> None:
        """What waits keeps its place until its own deadline."""
        while True:
            await asyncio.sleep(self._backoff)
            self._backoff = min(2 * self._backoff or 1, _MOST_BACKOFF_SECONDS)
            try:
                return await self._launch([])
            except (OkazuError, OSError) as error:
                _log.error("%s", error)
            self.tally.up = False
            message = f"The engine of {self.model.name} is down. See the server's log."
            self.admission.close(RequestError(message, status=503, code="engine_stopped"))


def _not_loaded(adapter: ServedAdapter) -> RequestError:
    message = f"The engine could not load the adapter {adapter.name}. See the server's log."
    return RequestError(message, status=500, code="engine_error")
