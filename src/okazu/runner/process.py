"""One run of an engine, with one set of adapters, from its start to its death."""

import asyncio
import math
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from okazu.engines.contract import ServedAdapter, ServedModel
from okazu.engines.engine import Engine
from okazu.engines.wire import Wire
from okazu.errors import OkazuError, about
from okazu.generation import RequestError
from okazu.host.child import Child
from okazu.host.gpus import may_be_busy
from okazu.host.hardware import Hardware
from okazu.runner.probe import Logprobs, probed

_POLL_SECONDS = 0.05
_SOCKET_PATH_LIMIT = 100
_BUSY, _BUSY_PATIENCE = 0.2, 20
"""An engine that uses this share of a core may be on a long prompt, and gets that much longer."""
_START_PATIENCE = 120
_FIX = "Check the model's declaration; `bentoml serve --debug` shows the engine's whole log."


class Process:
    def __init__(
        self, engine: Engine, program: Path, model: ServedModel, hardware: Hardware
    ) -> None:
        self._folder = _private_folder()
        socket = self._folder / "engine.sock"
        try:
            with about(model.name):
                launch = engine.launch(model, hardware, socket)
            for path, text in launch.files.items():
                path.write_text(text, "utf-8")
            defaults = {key: os.environ.get(key, v) for key, v in launch.env_defaults.items()}
            env = {**defaults, **hardware.showing(hardware.gpus), **launch.env}
            self._child = Child([program, *launch.args], env)
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        self.session = engine.connect(Wire(socket), model, launch.capacity)
        self.resident = dict.fromkeys(model.adapters[::-1])
        """The least lately used first."""
        self.in_flight = self.generating = 0
        """The sequences that it holds, and those of them that are past their adapter's probe."""
        self.context, self._least_context = launch.context, launch.least_context
        self._most_growth, self._gpus = launch.most_growth, hardware.gpus
        self.base_logprobs: Logprobs = []
        self.suspect = asyncio.Event()

    async def ready(self, what: str, warmed: Sequence[ServedAdapter], hang: float) -> None:
        """An engine can pass its health check and still die on its first token or adapter."""
        try:
            async with asyncio.timeout(max(_START_PATIENCE * hang, 600)):
                while not await self.session.wire.healthy():
                    if not self._child.running:
                        raise await self.explained(what, _FIX)
                    await asyncio.sleep(_POLL_SECONDS)
                await self.session.learn_capacity()
                self.base_logprobs = await probed(self.session, None)
                for adapter in warmed:
                    await probed(self.session, adapter)
                if self._least_context:
                    self.context = await self.session.context() or self.context
        except (RequestError, TimeoutError) as error:
            self._child.lines.append(f"error: {error or 'it took longer than allowed'}")
            raise await self.explained(what, _FIX) from None
        if self.context < self._least_context:
            raise OkazuError(
                f"{what}: the GPU has room for a context of only {self.context} tokens. Serve a "
                "quantized variant, or set context_length to that or less."
            )

    async def trouble(self, hang: float) -> Literal["died", "hung", "none"]:
        """Wait for its end. After `suspect` is set, say at once whether it is well."""
        wire, period = self.session.wire, min(1, hang / 4)
        answered = moved = worked = checked = time.monotonic()
        cpu, first_memory = None, self._child.own_memory()
        while self._child.running:
            with suppress(TimeoutError):
                async with asyncio.timeout(period):
                    await self.suspect.wait()
                self.suspect.clear()
                return "none" if await wire.healthy() else "died"
            if self._has_outgrown(first_memory):
                self._child.lines.append("error: its memory grew without end, as for a bad schema")
                return "hung"
            if await wire.healthy(hang):
                answered = time.monotonic()
            now = time.monotonic()
            moved = max(moved, wire.heard) if self.in_flight else now
            before, cpu = cpu, self._child.cpu_seconds() if now - moved > period else None
            is_idle = (
                before is not None and cpu is not None and cpu - before <= _BUSY * (now - checked)
            )
            # While a GPU reads a long prompt, its process may only wait for it.
            if not is_idle or (self._gpus and await asyncio.to_thread(may_be_busy, self._gpus)):
                worked = now
            checked = now
            if now - min(answered, worked) >= hang or now - moved >= _BUSY_PATIENCE * hang:
                return "hung" if self._child.running else "died"
        return "died"

    def _has_outgrown(self, first_memory: int) -> bool:
        most = first_memory + self._most_growth + sum(each.size for each in self.resident)
        return math.isfinite(most) and self._child.own_memory() > most

    async def explained(self, what: str, fix: str) -> OkazuError:
        return await asyncio.to_thread(self._child.failure, what, fix)

    async def stop(self) -> None:
        await asyncio.to_thread(self._child.stop)
        await self.session.wire.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _private_folder() -> Path:
    """Only this user can enter it. A socket's path is short, which TMPDIR may not be."""
    short = len(tempfile.gettempdir().encode()) + len("/okazu-12345678/engine.sock")
    parent = None if short < _SOCKET_PATH_LIMIT else "/tmp"
    return Path(tempfile.mkdtemp(prefix="okazu-", dir=parent))
