"""An adapter's entry as a plain tar stream, to hand it to a running server."""

import re
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from okazu.errors import OkazuError
from okazu.store.digests import file_digest
from okazu.store.documents import NewerFormat
from okazu.store.entries import MANIFEST, Entry
from okazu.store.manifest import Manifest

MAX_BYTES = 4 * 2**30
_MOST_FILES, _MOST_OTHER_BYTES, _HEADER_BYTES = 32, 2**20, 2**16
_NAME = re.compile(r"(?:\./)?(\w[\w.-]{0,99})", re.ASCII)
_FIX = "Send a prepared adapter with `okazu live add`."


def pack(entry: Entry, target: IO[bytes]) -> None:
    with tarfile.open(fileobj=target, mode="w|", dereference=True) as archive:
        for name in (MANIFEST, *entry.manifest.files):
            archive.add(entry.path / name, name)


class _Metered:
    """tarfile reads an extended header whole, however long that claims to be."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self.allowed = read, _HEADER_BYTES

    def read(self, size: int) -> bytes:
        data = self._read(size)
        self.allowed -= len(data)
        if self.allowed < 0:
            raise tarfile.ReadError("a header is too long")
        return data


def unpack(read: Callable[[int], bytes], folder: Path) -> Entry:
    """Into the empty `folder`, under a version that is the digest of its content."""
    (draft := folder / "upload" / "draft").mkdir(parents=True)
    try:
        _extract(_Metered(read), draft)
    except (tarfile.TarError, RecursionError, ValueError) as error:
        raise OkazuError(f"The upload is not a plain tar archive ({error}). {_FIX}") from None
    manifest = _checked(draft)
    return Entry(draft.rename(draft.with_name(manifest.digest[:20])), manifest)


def _extract(stream: _Metered, draft: Path) -> None:
    total = 0
    with tarfile.open(fileobj=stream, mode="r|") as archive:  # type: ignore[call-overload]
        for count, member in enumerate(archive):
            total += member.size
            if count > _MOST_FILES or total > MAX_BYTES:
                raise OkazuError(
                    f"The upload is over {MAX_BYTES // 2**30} GB or {_MOST_FILES} files."
                )
            if member.isdir() and member.name == ".":
                continue
            name = _NAME.fullmatch(member.name)
            if not name or not member.isreg() or member.issparse() or member.size < 0:
                raise OkazuError(
                    f"The upload holds {member.name[:100]!r}, which is not a plain file. {_FIX}"
                )
            if name[1] == MANIFEST and member.size > _MOST_OTHER_BYTES:
                raise OkazuError(f"The upload's {MANIFEST} is over 1 MB. {_FIX}")
            stream.allowed = member.size + _HEADER_BYTES
            with archive.extractfile(member) as source, (draft / name[1]).open("wb") as file:
                shutil.copyfileobj(source, file)


def _checked(draft: Path) -> Manifest:
    try:
        manifest = Manifest.read(draft / MANIFEST, fix=_FIX)
    except NewerFormat:
        raise OkazuError("The upload comes from a newer okazu. Upgrade the server.") from None
    except (OkazuError, FileNotFoundError, RecursionError):
        raise OkazuError(f"The upload has no {MANIFEST} that this server reads. {_FIX}") from None
    if not manifest.adapter or not manifest.files:
        raise OkazuError(f"The upload is not an adapter. {_FIX}")
    present = {path.name for path in draft.iterdir()} - {MANIFEST, "model.yaml"}
    for name in sorted(present | manifest.files.keys()):
        listed = manifest.files.get(name)
        if not listed or name not in present or file_digest(draft / name) != listed.sha256:
            raise OkazuError(f"The upload's {name[:100]} does not match its {MANIFEST}. {_FIX}")
        if name.endswith((".bin", ".py")):
            raise OkazuError(f"The upload's {name} could run code. {_FIX}")
    return manifest
