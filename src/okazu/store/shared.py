"""Shared storage, a folder or an fsspec URL, which carries entries to other machines.

    blobs/DIGEST            every file, manifests too, under its SHA-256
    entries/NAME/VERSION    the digest of that entry's manifest, written after all its files
    serving/ADAPTER.json    what servers are to serve under that name
    engines/ENGINE          an empty file for each engine that a server has said it runs

So two writers never disagree on a file, and a reader checks all that it takes.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

from okazu.errors import OkazuError
from okazu.settings import EngineName
from okazu.store.digests import file_digest
from okazu.store.documents import Document, Record
from okazu.store.entries import MANIFEST, Entry, Store
from okazu.store.lock import LockedAdapter
from okazu.store.manifest import Manifest

FOLLOWED = "followed"
"""The folder beside the store in which servers keep what they have fetched."""
_FIX = "Check OKAZU_STORAGE, and that this machine may read and write there."
_TAG = re.compile(r"[a-z0-9][-._a-z0-9]*:[0-9a-f]{20}")
_FILE = re.compile(r"(\w+/)?\w[^/\\]*")
_WHOLE_OBJECTS = {"s3", "gs", "gcs", "abfs"}
"""Where an object appears only once all of it has arrived."""


class Offer(Record):
    model: str
    engine: EngineName
    adapter: LockedAdapter

    @property
    def traffic(self) -> list[tuple[int, float | None]]:
        return [(each.number, each.share) for each in self.adapter.versions]


class Serving(Document):
    root: str
    """The fingerprint of its base, since several projects may share the storage."""
    offers: list[Offer]
    manifests: dict[str, str]
    """For each tag in the offers, its manifest's digest."""
    gone: list[str]
    """The models that are to stop serving it."""

    def over(self, before: "Serving") -> "Serving":
        """With what `before` says of other models and engines, unless that is of other versions."""
        if before.root != self.root:
            return self
        changed = {(each.model, each.engine) for each in self.offers}
        kept = [
            each
            for each in before.offers
            if (each.model, each.engine) not in changed
            and each.model not in self.gone
            and all(own.traffic == each.traffic and own.adapter.number for own in self.offers)
        ]
        gone = {*self.gone, *before.gone} - {each.model for each in self.offers}
        manifests = (before.manifests if kept else {}) | self.manifests
        offers = [*self.offers, *kept]
        return Serving(root=self.root, offers=offers, manifests=manifests, gone=sorted(gone))


@contextmanager
def opened(url: str, fix: str) -> Iterator[tuple[Any, str]]:
    """A file system, and the path of `url` in it."""
    is_local = "://" not in url or url.startswith("file://")
    try:
        if is_local:
            yield fsspec.filesystem("file", auto_mkdir=True), url.removeprefix("file://")
        else:
            yield fsspec.url_to_fs(url)
    except OkazuError:
        raise
    except Exception as error:  # Each kind of storage has errors of its own.
        shown = re.sub(r"//[^/]*@", "//", url)  # It may hold a password.
        raise OkazuError(f"{shown}: {str(error).rstrip('.')}. {fix}") from None


class Storage:
    def __init__(self, url: str) -> None:
        self.url = url

    def check_kind(self) -> None:
        """Without a connection, because a server starts while its storage is away too."""
        try:
            fsspec.get_filesystem_class(self.url.rpartition("://")[0].rpartition("::")[2] or "file")
        except (ImportError, ValueError) as error:
            raise OkazuError(f"OKAZU_STORAGE: {error}. Correct it, or install that.") from None

    def push(self, entry: Entry) -> str:
        """Return the digest of its manifest."""
        digest = file_digest(entry.path / MANIFEST)
        listed = {name: file.sha256 for name, file in entry.manifest.files.items()}
        with opened(self.url, _FIX) as (files, root):
            for name, wanted in (*listed.items(), (MANIFEST, digest)):
                path, blob = entry.path / name, f"{root}/blobs/{wanted}"
                if files.exists(blob) and (
                    not path.exists() or files.size(blob) == path.stat().st_size
                ):
                    continue
                if file_digest(path) != wanted:
                    raise OkazuError(f"{path} was altered. Run `okazu prepare` to make it again.")
                _write(files, blob, lambda to, path=path: files.put_file(str(path), to))  # type: ignore[misc]
            self._put_text(f"entries/{entry.tag.replace(':', '/')}", digest)
        return digest

    def find(self, tag: str) -> str | None:
        """The manifest's digest of what was last pushed under this tag."""
        with opened(self.url, _FIX) as (files, root):
            path = f"{root}/entries/{tag.replace(':', '/')}"
            return str(files.cat_file(path).decode()) if files.exists(path) else None

    def manifest(self, digest: str) -> Manifest:
        with opened(self.url, _FIX) as (files, root):
            text = files.cat_file(f"{root}/blobs/{digest}")
            if hashlib.sha256(text).hexdigest() != digest:
                raise self._altered(digest)
            return Manifest.model_validate_json(text)

    def pull(self, tag: str, digest: str, store: Store, *, again: bool = False) -> Entry:
        """It enters the store only once every file is checked."""

        def copy(draft: Path) -> None:
            manifest = self.manifest(digest)
            store.require_space(sum(file.size for file in manifest.files.values()))
            listed = {name: file.sha256 for name, file in manifest.files.items()}
            for name, wanted in (*listed.items(), (MANIFEST, digest)):
                if not _FILE.fullmatch(name):
                    raise self._altered(digest)
                (draft / name).parent.mkdir(exist_ok=True)
                with opened(self.url, _FIX) as (files, root):
                    files.get_file(f"{root}/blobs/{wanted}", str(draft / name))
                if file_digest(draft / name) != wanted:
                    raise self._altered(wanted)

        if not _TAG.fullmatch(tag):
            raise OkazuError(f"{tag[:100]!r} is not a tag. Push again.")
        store.adopt(tag, copy, again=again)
        return store.get(tag)

    def publish(self, name: str, serving: Serving) -> None:
        self._put_text(f"serving/{name}.json", serving.text())

    def states(self) -> dict[str, str] | None:
        """For each published name, a text that changes whenever its file does.

        None if nothing was ever published here, which is also how a lost mount looks.
        """
        if (listed := self._listed("serving")) is None:
            return None
        marks = ("size", "ino", "mtime", "created", "updated", "ETag", "etag", "LastModified")
        return {
            name.removesuffix(".json"): str([info.get(mark) for mark in marks])
            for name, info in listed.items()
            if name.endswith(".json")
        }

    def serving(self, name: str) -> Serving:
        with opened(self.url, f"Promote {name} again.") as (files, root):
            return Serving.model_validate_json(files.cat_file(f"{root}/serving/{name}.json"))

    def announce(self, engine: EngineName) -> None:
        self._put_text(f"engines/{engine}", "")

    def engines(self) -> list[str]:
        return [name for name in self._listed("engines") or () if "." not in name]

    def _listed(self, folder: str) -> dict[str, dict[str, Any]] | None:
        with opened(self.url, _FIX) as (files, root):
            files.invalidate_cache()
            if not files.exists(f"{root}/{folder}"):
                return None
            found = files.ls(f"{root}/{folder}", detail=True)
            return {info["name"].rpartition("/")[2]: info for info in found}

    def _put_text(self, path: str, text: str) -> None:
        with opened(self.url, _FIX) as (files, root):
            _write(files, f"{root}/{path}", lambda to: files.pipe_file(to, text.encode()))

    def _altered(self, digest: str) -> OkazuError:
        return OkazuError(
            f"blobs/{digest} in shared storage was altered. Delete it there, and run `okazu push` "
            "where the weights were made."
        )


def _write(files: Any, path: str, put: Callable[[str], object]) -> None:
    protocols = [files.protocol] if isinstance(files.protocol, str) else files.protocol
    if _WHOLE_OBJECTS.intersection(protocols):
        put(path)
        return
    files.makedirs(path.rpartition("/")[0], exist_ok=True)
    put(draft := f"{path}.{secrets.token_hex(4)}.part")
    files.mv(draft, path)
