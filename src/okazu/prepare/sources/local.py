"""A folder or a GGUF file on this machine, as a source."""

import shutil
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from okazu.errors import OkazuError
from okazu.prepare.sources.listing import (
    ADAPTER_CONFIG,
    Chooser,
    gguf_parts,
    is_gguf_name,
    stored_name,
    stored_path,
)
from okazu.progress import size_text, step
from okazu.store.digests import digest_of, remembered_digest
from okazu.store.entries import Store
from okazu.store.manifest import Origin, Recipe

_WORTH_A_BAR = 50_000_000


class LocalListing:
    def __init__(self, path: Path, store: Store) -> None:
        if not path.exists():
            raise OkazuError(
                f"{path} does not exist. Correct source: in a declaration, a relative path starts "
                "at the declaration's own folder. In a clone that lacks it, run `okazu pull`."
            )
        self._store = store
        self._folder = path if path.is_dir() else path.parent
        self.origin = Origin(source=str(path))
        if path.is_dir():
            configs = [path.glob(f"{each}/{ADAPTER_CONFIG}") for each in ("*", "checkpoint-*/*")]
            folders = {path, *path.glob("checkpoint-*"), *(c.parent for c in chain(*configs))}
            folders |= {*path.glob("*_Pooling")}
            found = [each for folder in sorted(folders) for each in folder.glob("[!.]*")]
            self.names = [each.relative_to(path).as_posix() for each in found if each.is_file()]
        elif is_gguf_name(path.name):
            # Only a part of a split file has others, and its folder may hold a thousand adapters.
            beside = path.parent.iterdir() if "-of-" in path.name else [path]
            self.names = gguf_parts(path.name, [each.name for each in beside])
        else:
            raise OkazuError(f"{path} is not a .gguf file. Point source at the folder it is in.")

    def recipe(self, choose: Chooser) -> Recipe:
        memory = self._store.cache / "digests"
        digests = {
            stored_name(name): remembered_digest(self._folder / name, memory)
            for name in choose(self.names)
        }
        return {"content": digest_of(digests)}

    def size(self, name: str) -> int:
        return (self._folder / name).stat().st_size

    def place(self, names: Sequence[str], folder: Path) -> None:
        # A copy, never a link: the user's file may change, and an entry must not.
        sizes = list(map(self.size, names))
        self._store.require_space(sum(sizes))
        description = f"Copying {size_text(sum(sizes))} from {self._folder}"
        with step(description, shown=sum(sizes) > _WORTH_A_BAR) as report:
            for index, name in enumerate(names):
                report(sum(sizes[:index]), sum(sizes))
                shutil.copyfile(self._folder / name, stored_path(name, folder))
