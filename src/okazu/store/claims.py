"""The queue in shared storage in which replicas wait to restart, under projects/ID/restarts/."""

import re
import secrets
from contextlib import suppress

from okazu.store.shared import Storage, opened

_FIX = "Let the servers write to shared storage."
_CLAIM = re.compile(r"[0-9]{9}-[0-9a-f]{8}")


class Claims:
    """Their names sort in the order of the queue."""

    def __init__(self, storage: Storage) -> None:
        self._url, self._folder = storage.url, f"projects/{storage.project}/restarts"

    def join(self) -> str:
        last = max((int(claim.partition("-")[0]) for claim in self._names()), default=0)
        self.renew(claim := f"{last + 1:09}-{secrets.token_hex(4)}")
        return claim

    def renew(self, claim: str) -> None:
        with opened(self._url, _FIX) as (files, root):
            files.pipe_file(f"{root}/{self._folder}/{claim}", secrets.token_hex(8).encode())

    def first(self) -> tuple[str, bytes] | None:
        """With bytes that change each time that it is renewed."""
        for claim in self._names():
            with opened(self._url, _FIX) as (files, root), suppress(FileNotFoundError):
                return claim, files.cat_file(f"{root}/{self._folder}/{claim}")
        return None

    def drop(self, claim: str) -> None:
        with opened(self._url, _FIX) as (files, root), suppress(FileNotFoundError):
            files.rm_file(f"{root}/{self._folder}/{claim}")

    def _names(self) -> list[str]:
        with opened(self._url, _FIX) as (files, root), suppress(FileNotFoundError):
            files.invalidate_cache()
            paths = files.ls(f"{root}/{self._folder}", detail=False)
            return sorted(filter(_CLAIM.fullmatch, (path.rpartition("/")[2] for path in paths)))
        return []
