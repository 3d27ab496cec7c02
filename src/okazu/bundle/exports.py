"""A Bento as a folder on shared or object storage, from which each node fills its own store.

A folder, not an archive: a node that has the base already fetches only the new adapters.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import bentoml

from okazu.bundle.payload import source_folder
from okazu.engines.installs.folders import filled
from okazu.errors import OkazuError
from okazu.progress import step
from okazu.settings import storage_url
from okazu.store.contents import CONTENTS_FILE, Contents
from okazu.store.digests import digest_of, file_digest
from okazu.store.entries import Store
from okazu.store.lock import LOCK_FILE
from okazu.store.shared import opened

_DOCUMENTS = (LOCK_FILE, CONTENTS_FILE)
_WHOLE = ".exported"
_AGAIN = "Delete that folder, and run `okazu deploy ray` again."


@dataclass(frozen=True)
class Export:
    url: str
    digest: str
    """Of its lock and its contents, which in turn hold the digest of every weight file."""


def export_of(bento: bentoml.Bento, storage: str) -> Export:
    digest = _digest(source_folder(bento))
    root = storage_url(storage)
    return Export(f"{root}/{bento.tag.name}-{bento.tag.version}-{digest[:8]}", digest)


def upload(bento: bentoml.Bento, export: Export) -> None:
    """In the layout of `bentoml export`, which would first copy all the weights on this disk."""
    store, contents = Store.open(), Contents.of(source_folder(bento))
    folders = {"": Path(bento.path)}
    folders |= {f"models/{tag.replace(':', '/')}/": store.get(tag).path for tag in contents.entries}
    files = [
        (file, f"{place}{file.relative_to(folder).as_posix()}")
        for place, folder in folders.items()
        for file in folder.rglob("*")
        if file.is_file()
    ]
    with opened(export.url, "Give a --storage that you can write to.") as (storage, root):
        if storage.exists(f"{root}/{_WHOLE}"):
            return
        contents.check(store)
        with step(f"Exporting {bento.tag}") as report:
            for done, (file, name) in enumerate(files):
                report(done, len(files))
                storage.put_file(str(file), f"{root}/{name}")
        storage.pipe_file(f"{root}/{_WHOLE}", b"")


def download(export: Export, store: Store) -> Path:
    """Fetch what this store lacks, and return a folder with the Bento's lock and contents."""
    fix = "Give a --storage that every node can read."

    def get_documents(folder: Path) -> None:
        with opened(export.url, fix) as (storage, root):
            for name in _DOCUMENTS:
                storage.get_file(f"{root}/src/{name}", str(folder / name))
        if _digest(folder) != export.digest:
            raise OkazuError(f"{export.url} is not the Bento that was deployed. {_AGAIN}")

    def get_entry(tag: str, folder: Path) -> None:
        with opened(export.url, fix) as (storage, root):
            place = f"/models/{tag.replace(':', '/')}/"
            for name in storage.find(root + place, maxdepth=2):
                (file := folder / name.rpartition(place)[2]).parent.mkdir(exist_ok=True)
                storage.get_file(name, str(file))
        contents.check_copy(tag, folder, f"The copy is from {export.url}. {_AGAIN}")

    folder = filled(store.state / "exports" / export.digest, get_documents)
    contents = Contents.of(folder)
    for tag in contents.entries:
        store.adopt(tag, partial(get_entry, tag))
    return folder


def _digest(folder: Path) -> str:
    return digest_of([file_digest(folder / name) for name in _DOCUMENTS])
