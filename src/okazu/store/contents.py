"""okazu.bento.json: what a Bento pins, and the machine that it needs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from okazu.errors import OkazuError
from okazu.store.digests import digest_of, file_digest
from okazu.store.documents import Document, Record
from okazu.store.entries import MANIFEST, Entry, Store
from okazu.store.manifest import Manifest

CONTENTS_FILE = "okazu.bento.json"
_FIX = "Import the Bento again after `bentoml models delete {tag}`, or pull its image again."


class Needs(Record):
    """Of one replica."""

    cores: int
    memory_gib: int
    disk_gib: int
    gpus: int
    gpu_gib: int
    """The least memory of each GPU."""
    concurrency: int
    start_seconds: int


class Contents(Document):
    project: str
    """A digest of the folder that it was built in."""
    entries: dict[str, str]
    """Each tag's fingerprint. A tag names the inputs, and two runs of a quantizer may differ."""
    needs: Needs

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls.read(folder / CONTENTS_FILE, fix="Build the Bento again.")

    def check(self, store: Store) -> None:
        """Read every pinned file to its end."""
        entries = [store.get(tag, fix=_FIX.format(tag=tag)) for tag in self.entries]
        for entry in entries:
            if fingerprint(entry) != self.entries[entry.tag]:
                raise OkazuError(
                    f"{entry.weights} is not what this Bento was built with. "
                    + _FIX.format(tag=entry.tag)
                )
        check_digests(entries, _FIX)

    def check_copy(self, tag: str, folder: Path, fix: str) -> None:
        """Of one entry, before it enters a store."""
        if not (folder / MANIFEST).exists():
            raise OkazuError(f"{tag} is missing. {fix}")
        entry = Entry(folder, Manifest.read(folder / MANIFEST, fix=fix))
        if fingerprint(entry) != self.entries[tag]:
            raise OkazuError(f"{tag} is not what this Bento was built with. {fix}")
        for name, file in entry.manifest.files.items():
            if not (folder / name).is_file() or file_digest(folder / name) != file.sha256:
                raise OkazuError(f"{name} of {tag} is missing or was altered. {fix}")


def fingerprint(entry: Entry) -> str:
    return digest_of({name: file.sha256 for name, file in entry.manifest.files.items()})


def check_digests(entries: list[Entry], fix: str) -> None:
    """`fix` may hold {tag}."""
    files = [(entry, name) for entry in entries for name in entry.manifest.files]
    with ThreadPoolExecutor() as pool:
        digests = pool.map(file_digest, [entry.path / name for entry, name in files])
        for (entry, name), digest in zip(files, digests, strict=True):
            if digest != entry.manifest.files[name].sha256:
                raise OkazuError(f"{entry.path / name} was altered. {fix.format(tag=entry.tag)}")
