"""Uploaded adapters. They live in a private folder, while they are in use and the server runs."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from okazu.api.bodies import SLOW_CLIENT_SECONDS
from okazu.store.archives import unpack
from okazu.store.entries import Entry

UNUSED_SECONDS = 600


class Uploads:
    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self.entries: dict[str, Entry] = {}

    async def receive(self, parts: AsyncIterator[bytes]) -> Entry:
        loop = asyncio.get_running_loop()
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="okazu-")
        held = memoryview(b"")

        async def next_part() -> bytes:
            return await asyncio.wait_for(anext(parts, b""), SLOW_CLIENT_SECONDS)

        def read(size: int) -> bytes:
            nonlocal held
            held = held or memoryview(asyncio.run_coroutine_threadsafe(next_part(), loop).result())
            data, held = held[:size], held[size:]
            return bytes(data)

        entry = await asyncio.to_thread(unpack, read, Path(self._folder.name, "upload"))
        self.entries[entry.tag] = entry
        return entry

    def tidy(self, versions_in_use: Collection[str]) -> None:
        for tag, entry in list(self.entries.items()):
            is_old = time.time() - entry.path.stat().st_mtime > UNUSED_SECONDS
            if is_old and entry.version not in versions_in_use:
                del self.entries[tag]
                shutil.rmtree(entry.path)

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()
