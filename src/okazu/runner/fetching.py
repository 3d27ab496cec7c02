"""The adapters that a running server is given, by an upload or by shared storage."""

import os
import shutil
import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from okazu.errors import file_errors_explained
from okazu.store.entries import Entry, Store
from okazu.store.manifest import Ref
from okazu.store.shared import FOLLOWED, Storage

_UNUSED_SECONDS = 600


class Fetched:
    """Each is kept under its digest, since the server's own store may have others under its tag."""

    def __init__(self, own: Store, storage: Storage | None, *, lasting: bool) -> None:
        """Unless it is `lasting` and the store can be written, nothing outlives the server."""
        self._own, self._storage, self.folder = own, storage, own.state / FOLLOWED
        with suppress(OSError):
            if lasting:
                (self.folder / "models").mkdir(parents=True, exist_ok=True)
        self._temporary = None
        if not lasting or not os.access(self.folder / "models", os.W_OK):
            self._temporary = tempfile.TemporaryDirectory(prefix="okazu-")
            (Path(self._temporary.name) / "models").mkdir()
            self.folder = Path(self._temporary.name)
        self._store = Store(self.folder / "models")

    def get(self, ref: Ref) -> Entry | None:
        with file_errors_explained():
            for store in (self._own, self._store):
                if (entry := store.find(ref)) and store.is_sound(entry.tag):
                    return entry
            return self._storage.pull(ref, self._store, ref.alias) if self._storage else None

    def keep(self, upload: Entry) -> None:
        self._store.adopt(upload.tag, partial(_copy, upload.path), again=True)

    def tidy(self, versions_in_use: Collection[str]) -> None:
        """What lasts is for `prune` to free, because other servers share it."""
        for entry in self._store.everything() if self._temporary else ():
            is_old = time.time() - entry.path.stat().st_mtime > _UNUSED_SECONDS
            if is_old and entry.version not in versions_in_use:
                self._store.delete(entry.tag)

    def close(self) -> None:
        if self._temporary:
            self._temporary.cleanup()


def _copy(source: Path, draft: Path) -> None:
    shutil.copytree(source, draft, dirs_exist_ok=True)
