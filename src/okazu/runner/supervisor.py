"""The one owner of a model's engine process: start, warm up, watch, restart, stop."""

import asyncio
import logging
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from okazu.engines.child import Child
from okazu.engines.contract import Generate, Passage, Scores, ServedModel
from okazu.engines.hardware import Hardware
from okazu.engines.table import ENGINES
from okazu.engines.wire import EngineLost, Wire
from okazu.errors import OkazuError, about
from okazu.generation import Event, GenerationRequest, RequestError, Sampling
from okazu.runner.admission import Admission
from okazu.settings import EngineName, Settings

_log = logging.getLogger("bentoml.okazu")
_POLL_SECONDS, _MOST_BACKOFF_SECONDS = 0.1, 30
_SOCKET_PATH_LIMIT = 100
_WARM_UP = GenerationRequest("Hello", Sampling(max_tokens=2, temperature=0, ignore_eos=True))
_FIX = "Check the model's declaration; `bentoml serve --debug` shows the engine's whole log."


class Supervisor:
    def __init__(
        self, model: ServedModel, engine: EngineName, hardware: Hardware, settings: Settings
    ) -> None:
        """Checks all that can be checked without starting the engine."""
        self.model, self.engine_name = model, engine
        self._engine, self._hardware = ENGINES[engine].engine, hardware
        with about(model.name):
            self._program = self._engine.install(settings, hardware)
            plan = self._engine.launch(model, hardware, Path("engine.sock"))
        self.capacity, self.context = plan.capacity, plan.context
        self.admission = Admission(plan.capacity, settings.patience, settings.max_queue)
        self._child: Child | None = None
        self._wire: Wire | None = None
        self._generate: Generate | None = None
        self._folder: Path | None = None
        self._suspect = asyncio.Event()

    async def start(self) -> None:
        began = time.monotonic()
        self._folder = _private_folder()
        socket = self._folder / "engine.sock"
        launch = self._engine.launch(self.model, self._hardware, socket)
        for path, text in launch.files.items():
            path.write_text(text, "utf-8")
        child = self._child = Child([self._program, *launch.args], launch.env)
        wire = self._wire = Wire(socket)
        generate = self._generate = self._engine.connect(wire, self.model, self.capacity)
        what = f"{self.model.name}: {self.engine_name} did not start"
        while not await wire.healthy():
            if not child.running:
                raise child.failure(what, _FIX)
            await asyncio.sleep(_POLL_SECONDS)
        try:
            # An engine can pass its health check and still die on its first token or adapter.
            for adapter in (None, 0) if self.model.adapters else (None,):
                async for _ in generate(adapter, _WARM_UP):
                    pass
        except RequestError as error:
            child.lines.append(f"error: {error}")
            raise await asyncio.to_thread(child.failure, what, _FIX) from None
        self.admission.open()
        _log.info(
            "%s is ready on %s after %.1f s: %d adapter(s), %d slots, context up to %d tokens",
            *(self.model.name, self.engine_name, time.monotonic() - began),
            *(len(self.model.adapters), self.capacity.slots, self.context),
        )

    async def keep_running(self) -> None:
        while True:
            child = await self._death()
            cause = await asyncio.to_thread(
                child.failure, f"{self.model.name}: the engine stopped", "It is being restarted."
            )
            _log.error("%s", cause)
            await self._restart()

    async def stop(self) -> None:
        self.admission.close()
        if self._child:
            await asyncio.to_thread(self._child.stop)
        if self._wire:
            await self._wire.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def stream(self, adapter: int | None, request: GenerationRequest) -> AsyncIterator[Event]:
        generate, wire = self._generate, self._wire
        assert generate and wire
        try:
            async for event in generate(adapter, self.model.templated(adapter, request)):
                yield event
        except RequestError as error:
            # vLLM's server outlives its core by some seconds, and answers 500 meanwhile.
            failed = error.code == "engine_error" and not await wire.healthy()
            if not failed and not isinstance(error, EngineLost):
                raise
            # Close at once, or the slot that this frees would feed the queue to a dead engine.
            if generate is self._generate:
                self.admission.close()
                self._suspect.set()
            raise EngineLost from error

    async def score(self, adapter: int | None, passage: Passage) -> Scores:
        """It bypasses the queue, and so is for an engine that serves nobody else."""
        assert self._wire
        return await self._engine.score(self._wire, self.model, adapter, passage)

    async def _death(self) -> Child:
        child, wire = self._child, self._wire
        assert child and wire
        while child.running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._suspect.wait(), 5 * _POLL_SECONDS)
                self._suspect.clear()
                if not await wire.healthy():
                    break
                self.admission.open()
        self.admission.close()
        return child

    async def _restart(self) -> None:
        delay = 1
        while True:
            await self.stop()
            try:
                return await self.start()
            except (OkazuError, OSError) as error:
                _log.error("%s", error)
            message = f"The engine of {self.model.name} is down. See the server's log."
            self.admission.shut(RequestError(message, status=503, code="engine_stopped"))
            await asyncio.sleep(delay)
            delay = min(2 * delay, _MOST_BACKOFF_SECONDS)


def _private_folder() -> Path:
    """Only this user can enter it. A socket's path is short, which TMPDIR may not be."""
    short = len(tempfile.gettempdir().encode()) + len("/okazu-12345678/engine.sock")
    parent = None if short < _SOCKET_PATH_LIMIT else "/tmp"
    return Path(tempfile.mkdtemp(prefix="okazu-", dir=parent))
