"""Each server writes its counts to shared storage, so that any one of them can give the sum of all.

A report has one writer and is replaced whole, so none needs a lock, and none is counted twice.
"""

import asyncio
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import partial

from okazu.errors import OkazuError
from okazu.runner.following import ask_storage, poll_seconds
from okazu.runner.ledger import Counts, Ledger, first_day, today
from okazu.store.reports import Report, Subject
from okazu.store.shared import Storage
from okazu.threads import in_background

_log = logging.getLogger("bentoml.okazu")
_PAUSE = 5
"""In polls, after a failure. The storage may be one that servers can only read."""


@dataclass(frozen=True)
class Totals:
    since: date
    counts: Counts
    unreadable: int
    """Reports that are damaged, or from a newer okazu."""


class Reporter:
    def __init__(self, storage: Storage, ledger: Ledger) -> None:
        self._storage, self._server, self.ledger = storage, secrets.token_hex(8), ledger
        self.is_failing = False
        self._writing, self._reading = asyncio.Lock(), asyncio.Lock()
        self._read: dict[str, tuple[object, Report | None]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """An idle server writes nothing."""
        try:
            async with in_background(self._keep_writing()):
                yield
        finally:
            with suppress(OkazuError):
                await self._write()

    async def totals(self) -> Totals:
        """A server that cannot write raises, because then the others most likely cannot either."""
        self.ledger.unwritten.add(today())
        await self._write()
        since, counts = first_day(), defaultdict[Subject, Counter[str]](Counter)
        async with self._reading:
            self._read = await ask_storage(partial(self._storage.reports, since, self._read))
        reports = [report for _, report in self._read.values()]
        for row in (row for report in reports if report for row in report.rows):
            counts[row.subject].update(row.counts)
        return Totals(since, counts, reports.count(None))

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.sleep(poll_seconds(self._storage) * (_PAUSE if self.is_failing else 1))
            with suppress(OkazuError):
                await self._write()

    async def _write(self) -> None:
        async with self._writing:
            self.ledger.forget_past()
            for day in sorted(self.ledger.unwritten):
                try:
                    await self._write_day(day)
                except OkazuError as error:
                    if not self.is_failing:
                        _log.warning("`okazu usage` lacks this server's counts for now. %s", error)
                    self.is_failing = True
                    raise
                self.is_failing = False

    async def _write_day(self, day: date) -> None:
        self.ledger.unwritten.remove(day)  # First, since requests go on during the write.
        try:
            report = self.ledger.report(day)
            await ask_storage(partial(self._storage.put_report, day, self._server, report))
        except BaseException:
            self.ledger.unwritten.add(day)
            raise
