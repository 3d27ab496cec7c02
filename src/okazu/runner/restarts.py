"""Replicas that share a storage restart their engines one at a time.

Each writes a claim under the next number, and goes when its own is the first. It rewrites the claim
as long as it lives, so the others can tell that of a dead replica without trusting any clock.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from okazu.engines.contract import ServedAdapter
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.runner.supervisor import NOTICE_SECONDS, Supervisor
from okazu.store.claims import Claims
from okazu.threads import in_background, in_own_thread

_log = logging.getLogger("bentoml.okazu")
_Result = TypeVar("_Result")
POLL_SECONDS, _SILENT_POLLS, _STORAGE_SECONDS = 2.0, 20, 10


@asynccontextmanager
async def in_turn(
    claims: Claims | None, supervisor: Supervisor, adapter: ServedAdapter
) -> AsyncIterator[None]:
    """The engine may restart inside it. Without a storage that takes a claim, that is at once."""
    claim = None
    if _needs_restart(supervisor, adapter) and claims and supervisor.starts_slowly:
        try:
            claim = await _soon(claims.join)
        except (OkazuError, TimeoutError) as error:
            _log.warning("This replica restarts without waiting for the others. %s", error)
    if not claims or not claim:
        yield
        return
    try:
        async with in_background(_renew(claims, claim)):
            with suppress(OkazuError, TimeoutError):
                await _wait(claims, claim, supervisor.model.name)
            with ExitStack() as notice:
                if _needs_restart(supervisor, adapter):  # Another change may have brought one.
                    notice.enter_context(supervisor.giving_notice())
                    await asyncio.sleep(NOTICE_SECONDS)
                yield
    finally:
        with suppress(OkazuError, TimeoutError):
            await _soon(partial(claims.drop, claim))


def _needs_restart(supervisor: Supervisor, adapter: ServedAdapter) -> bool:
    try:
        return supervisor.needs_restart(adapter)
    except OkazuError as error:
        raise RequestError(str(error), status=409) from None


async def _renew(claims: Claims, claim: str) -> None:
    while True:
        await asyncio.sleep(POLL_SECONDS)
        with suppress(OkazuError, TimeoutError):
            await _soon(partial(claims.renew, claim))


async def _wait(claims: Claims, claim: str, model: str) -> None:
    """It pauses first, because another replica may be writing the same number just now."""
    seen, silent = None, 0
    while True:
        await asyncio.sleep(POLL_SECONDS)
        first = await _soon(claims.first)
        if not first or first[0] >= claim:
            break
        if not seen:
            _log.info("%s needs a restart, and waits for another replica to finish its own.", model)
        seen, silent = first, silent + 1 if first == seen else 0
        if silent >= _SILENT_POLLS:
            await _soon(partial(claims.drop, first[0]))
    if seen:  # The balancer must first find that one ready again.
        await asyncio.sleep(NOTICE_SECONDS)


async def _soon(work: Callable[[], _Result]) -> _Result:
    return await in_own_thread(work, _STORAGE_SECONDS)
