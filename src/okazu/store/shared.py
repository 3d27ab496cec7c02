"""Shared storage, a folder or an fsspec URL, which carries entries and decisions to other machines.

    blobs/DIGEST                     every file, manifests too, under its SHA-256
    entries/NAME/VERSION[.DIGEST]    the blob of that entry's manifest, written after all its files
    projects/ID/decisions/NAME@TIME  what that project's servers are to serve under a name
    projects/ID/changed              rewritten after each decision, so that one request tells of it
    projects/ID/engines/ENGINE       an empty file for each engine that a server has said it runs
    projects/ID/reports/DAY.SERVER   what one run of a server has counted on that day
    projects/ID/restarts/CLAIM       a server's place in the queue to restart its engine

So two writers never disagree on a file, and a reader checks all that it takes.
"""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from pydantic import Field

from okazu.errors import OkazuError
from okazu.settings import EngineName
from okazu.store import migrations
from okazu.store.digests import digest_of, file_digest
from okazu.store.documents import Document, NewerFormat
from okazu.store.entries import MANIFEST, Entry, Store
from okazu.store.manifest import Manifest, Ref
from okazu.store.release import Release
from okazu.store.reports import Report

FOLLOWED = "followed"
"""The folder beside the store in which servers keep what they have fetched."""
_FIX = "Check OKAZU_STORAGE, and that this machine may read and write there."
_FILE = re.compile(r"(\w+/)?\w[^/\\]*")
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs"}
"""Where an object appears only once all of it has arrived, and no folder is there before it."""


class Extra(NamedTuple):
    """An extra of okazu, which installs fsspec's package for some kinds of URL."""

    name: str
    package: str
    minimum_version: str
    protocols: tuple[str, ...]

    @property
    def requirement(self) -> str:
        return f"{self.package}>={self.minimum_version}"


EXTRAS = (
    Extra("s3", "s3fs", "2026.8", ("s3", "s3a")),
    Extra("gcs", "gcsfs", "2026.8", ("gs", "gcs")),
    Extra("azure", "adlfs", "2026.8", ("az", "abfs")),
)


class Decision(Document):
    """A change to what one name serves. For each model, the latest that concerns it counts."""

    time: float = 0
    root: str
    """The fingerprint of the base that it is for."""
    releases: dict[str, dict[str, Release]] = Field(default_factory=dict)
    """By engine and model. A model that is not named takes another's."""
    gone: list[str] = Field(default_factory=list)
    """The models that are to stop serving it."""
    only: list[str] | None = None
    """The models that take the releases, if not all do."""

    def concerns(self, model: str) -> bool:
        return model in self.gone or (bool(self.releases) and model in (self.only or [model]))

    def supersedes(self, other: "Decision") -> bool:
        if other.root != self.root or other.time >= self.time:
            return False
        is_for_all = other.releases and not other.only
        return all(map(self.concerns, ["*"] if is_for_all else [*other.gone, *(other.only or ())]))

    def served(self) -> list[Ref]:
        releases = (release for models in self.releases.values() for release in models.values())
        return [version.served for release in releases for version in release.traffic]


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
        fix = _install_fix(url, error) or fix
        raise OkazuError(f"{shown(url)}: {str(error).rstrip('.')}. {fix}") from None


def shown(url: str) -> str:
    """Without the password that it may hold."""
    return re.sub(r"//[^/]*@", "//", url)


class Storage:
    def __init__(self, url: str, project: str) -> None:
        self.url, self.project, self._own = url, project, f"projects/{project}"

    def mirror(self, folder: Path) -> "Storage":
        """Where a server keeps the decisions that it has followed, for when this is away."""
        mirror = folder / "mirrors" / digest_of(self.url)[:20]
        migrations.copy_notes(folder, mirror)
        return Storage(str(mirror), self.project)

    @staticmethod
    def mirrors(folder: Path) -> Iterator[Decision]:
        """The decisions of every mirror in `folder`."""
        files = (*folder.glob("mirrors/**/*.json"), *folder.glob(f"{migrations.SERVING}/*/*.json"))
        return (Decision.read(file, fix="Delete it.") for file in files)

    def check_kind(self) -> None:
        """Without a connection, because a server starts while its storage is away too."""
        try:
            fsspec.get_filesystem_class(_protocol(self.url))
        except (ImportError, ValueError) as error:
            fix = _install_fix(self.url, error) or "Correct it, or install that."
            raise OkazuError(f"OKAZU_STORAGE: {str(error).rstrip('.')}. {fix}") from None

    def check_presence(self) -> None:
        with opened(self.url, _FIX) as (files, root):
            files.invalidate_cache()
            if not files.exists(root.partition("/")[0] if _is_object_store(files) else root):
                raise FileNotFoundError("there is no such folder or bucket")

    def push(self, entry: Entry) -> None:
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
        for listing in (f"{_listing(entry.ref)}.{entry.digest}", _listing(entry.ref)):
            self._put(listing, digest)

    def has(self, ref: Ref) -> bool:
        """Whether every file of these very weights is there."""
        if not (found := self._located(ref)):
            return False
        with opened(self.url, _FIX) as (files, root):
            blobs = {f"{root}/blobs/{f.sha256}": f.size for f in found[1].files.values()}
            return all(files.exists(blob) and files.size(blob) == n for blob, n in blobs.items())

    def pull(self, ref: Ref, store: Store, tag: str) -> Entry | None:
        """It enters the store as `tag` only once every file is checked."""
        if not (found := self._located(ref)):
            return None

        def copy(draft: Path) -> None:
            digest, manifest = found
            store.require_space(sum(file.size for file in manifest.files.values()))
            listed = {name: file.sha256 for name, file in manifest.files.items()}
            for name, wanted in (*listed.items(), (MANIFEST, digest)):
                if not _FILE.fullmatch(name):
                    raise _altered(digest)
                (draft / name).parent.mkdir(exist_ok=True)
                with opened(self.url, _FIX) as (files, root):
                    files.get_file(f"{root}/blobs/{wanted}", str(draft / name))
                if file_digest(draft / name) != wanted:
                    raise _altered(wanted)

        store.adopt(tag, copy, again=store.has(tag))
        return store.get(tag)

    def _located(self, ref: Ref) -> tuple[str, Manifest] | None:
        """A ref without a digest stands for what was last pushed under its tag."""
        exact = ref.digest and self._get(f"{_listing(ref)}.{ref.digest}")
        for digest in filter(None, [exact] if exact else [ref.digest, self._get(_listing(ref))]):
            if text := self._get(f"blobs/{digest}"):
                if hashlib.sha256(text.encode()).hexdigest() != digest:
                    raise _altered(digest)
                manifest = Manifest.parse(text, f"blobs/{digest} in shared storage", fix=_FIX)
                if ref.digest in (None, digest, manifest.digest):
                    return digest, manifest
        return None

    def publish(self, name: str, decision: Decision, *, keeps_time: bool = False) -> Decision:
        """Its time is put after those of all that are there, whatever the clocks say."""
        earlier, damaged = {}, []
        for path in self.listed(unscoped=False).get(name, ()):
            text = self._get(path)
            try:
                earlier[path] = Decision.parse(text or "", path, fix="")
            except NewerFormat:
                raise
            except OkazuError:
                damaged.append(path)
        latest = max((each.time for each in earlier.values()), default=0)
        if not keeps_time:
            decision = decision.model_copy(update={"time": max(decision.time, latest + 0.001)})
        written = f"{self._own}/decisions/{name}@{decision.time:.6f}.json"
        self._put(written, decision.text())
        self._put(f"{self._own}/changed", secrets.token_hex(8))
        with opened(self.url, _FIX) as (files, root), suppress(OSError):
            for path in (path for path, each in earlier.items() if decision.supersedes(each)):
                files.rm_file(f"{root}/{path}")
            for path in {*damaged} - {written}:
                files.rm_file(f"{root}/{path}")
        return decision

    def mark(self) -> str | None:
        """A text that changes with each decision, for one request."""
        return self._get(f"{self._own}/changed", start=0, end=16)  # s3fs would first ask its size.

    def listed(self, *, unscoped: bool = True) -> dict[str, list[str]]:
        """The paths of each name's decisions."""
        found: dict[str, list[str]] = {}
        old = [migrations.SERVING] if unscoped and migrations.follows_unscoped(self.project) else []
        for folder in (f"{self._own}/decisions", *old):
            for file in self._names(folder):
                if file.endswith(".json"):
                    name = file.removesuffix(".json").partition("@")[0]
                    found.setdefault(name, []).append(f"{folder}/{file}")
        return found

    def decision(self, path: str) -> Decision:
        where = f"{path} in shared storage"
        return Decision.parse(self._get(path) or "", where, fix="Promote it again.")

    def announce(self, engine: EngineName) -> None:
        self._put(f"{self._own}/engines/{engine}", "")

    def engines(self) -> list[str]:
        return [name for name in self._names(f"{self._own}/engines") if "." not in name]

    def put_report(self, day: date, server: str, report: Report) -> None:
        if _protocol(self.url) not in _OBJECT_STORES:  # The write would make a missing folder.
            self.check_presence()
        self._put(f"{self._own}/reports/{day}.{server}.json", report.text())

    def reports(
        self, since: date, known: Mapping[str, tuple[object, Report | None]]
    ) -> dict[str, tuple[object, Report | None]]:
        """Each with its file's state, or None if it is unreadable. `known` is an earlier result."""
        with opened(self.url, _FIX) as (files, root):
            files.invalidate_cache()
            if not files.exists(f"{root}/{self._own}/reports"):
                return {}
            states = {
                file["name"]: file
                for file in files.ls(f"{root}/{self._own}/reports", detail=True)
                if file["name"].endswith(".json") and file["name"].rpartition("/")[2] >= str(since)
            }
            same = {p: known[p] for p in states if p in known and known[p][0] == states[p]}
            changed = sorted(states.keys() - same.keys())
            # An object store gets these requests side by side.
            texts = files.cat_ranges(changed, None, None, on_error="return") if changed else []
            for error in (text for text in texts if isinstance(text, Exception)):
                raise error
        return same | {p: (states[p], _report(t)) for p, t in zip(changed, texts, strict=True)}

    def _names(self, folder: str) -> list[str]:
        with opened(self.url, _FIX) as (files, root), suppress(FileNotFoundError):
            files.invalidate_cache()
            return sorted(p.rpartition("/")[2] for p in files.ls(f"{root}/{folder}", detail=False))
        return []

    def _get(self, path: str, **part: int) -> str | None:
        with opened(self.url, _FIX) as (files, root), suppress(FileNotFoundError):
            return str(files.cat_file(f"{root}/{path}", **part).decode(errors="replace"))
        return None

    def _put(self, path: str, text: str) -> None:
        with opened(self.url, _FIX) as (files, root):
            _write(files, f"{root}/{path}", lambda to: files.pipe_file(to, text.encode()))


def _report(text: bytes) -> Report | None:
    with suppress(OkazuError):
        return Report.parse(text, "A report", fix="")
    return None


def _protocol(url: str) -> str:
    return url.rpartition("://")[0].rpartition("::")[2] or "file"


def _install_fix(url: str, error: Exception) -> str | None:
    """What to install, if the error is that an extra of okazu is missing."""
    for extra in EXTRAS:
        if isinstance(error, ImportError) and _protocol(url) in extra.protocols:
            return (
                f"Install okazu again with its extra `{extra.name}`, as in "
                f'`pip install ".[{extra.name}]"`. For a Bento, add {extra.package} to '
                "python.packages in bentofile.yaml."
            )
    return None


def _listing(ref: Ref) -> str:
    return f"entries/{ref.tag.replace(':', '/')}"


def _altered(digest: str) -> OkazuError:
    return OkazuError(
        f"blobs/{digest} in shared storage was altered. Delete it there, and run `okazu push` "
        "where the weights were made."
    )


def _is_object_store(files: Any) -> bool:
    protocols = [files.protocol] if isinstance(files.protocol, str) else files.protocol
    return bool(_OBJECT_STORES.intersection(protocols))


def _write(files: Any, path: str, put: Callable[[str], object]) -> None:
    if _is_object_store(files):
        put(path)
        return
    files.makedirs(path.rpartition("/")[0], exist_ok=True)
    put(draft := f"{path}.{secrets.token_hex(4)}.part")
    files.mv(draft, path)
