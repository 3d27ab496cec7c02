"""The life of the engines within the worker process."""

import asyncio
import atexit
import gc
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.applications import Starlette

from okazu.errors import OkazuError, file_errors_explained
from okazu.runner.opening import open_runner
from okazu.runner.runner import Runner
from okazu.service.parent_watch import leave_hangups_to_the_supervisor, orphaned, report_failure
from okazu.service.startup_state import handed_over
from okazu.settings import load_settings

_log = logging.getLogger("bentoml.okazu")
hosted: tuple[Runner, asyncio.AbstractEventLoop] | None = None
"""For `okazu.LLM`, in the user's own methods."""


@asynccontextmanager
async def engines_running(app: Starlette) -> AsyncIterator[None]:
    """The engines start in the background, so that /livez answers while they load."""
    global hosted
    settings = load_settings()
    runner = open_runner(handed_over(), settings)
    app.state.runner, hosted = runner, (runner, asyncio.get_running_loop())
    running = asyncio.create_task(_run(runner))
    watching = asyncio.create_task(_exit_when_orphaned(running))
    # Each token makes a few short-lived objects, and by default every 700 start a collection.
    gc.freeze()
    gc.set_threshold(50_000)
    leave_hangups_to_the_supervisor()
    atexit.unregister(report_failure)
    try:
        yield
    finally:
        hosted = None
        watching.cancel()
        await _stop(running)


async def _run(runner: Runner) -> None:
    try:
        with file_errors_explained():
            async with runner.running():
                await asyncio.Future()
    except Exception as error:
        _log.error("%s", error, exc_info=not isinstance(error, OkazuError))
        report_failure()


async def _exit_when_orphaned(running: asyncio.Task[None]) -> None:
    await orphaned()
    await _stop(running)
    os._exit(1)


async def _stop(running: asyncio.Task[None]) -> None:
    running.cancel()
    with suppress(asyncio.CancelledError):
        await running
