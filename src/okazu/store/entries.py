"""Entries in the BentoML model store. They never change, and appear whole or not at all.

BentoML's own `models.create` writes in place, and one half-written entry breaks
`bentoml models list` altogether. So an entry is made beside the store and renamed into it.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bentoml import Tag
from bentoml.models import ModelContext
from filelock import FileLock, Timeout

from okazu.bentoml_internals import MODEL_YAML_FILENAME, ModelInfo, model_store_folder
from okazu.errors import DISK_FIX, OkazuError
from okazu.progress import size_text, warn
from okazu.store.digests import digest_of, file_digest, remember, remembered_digest
from okazu.store.documents import write_atomically
from okazu.store.locking import exclusive
from okazu.store.manifest import (
    UNREPEATABLE,
    AdapterFacts,
    Description,
    FileDigest,
    Kind,
    Manifest,
    ModelFacts,
    Recipe,
    Ref,
)

MANIFEST = "okazu.json"
HOLLOW = "weights-pruned"
_DELETE_FIX = "Run `bentoml models delete {tag}`, then `okazu prepare`."
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")


@dataclass(frozen=True)
class Entry:
    path: Path
    manifest: Manifest

    @property
    def tag(self) -> str:
        return f"{self.path.parent.name}:{self.version}"

    @property
    def version(self) -> str:
        return self.path.name

    @property
    def digest(self) -> str:
        return self.manifest.digest

    @property
    def ref(self) -> Ref:
        return Ref(tag=self.tag, digest=self.digest)

    @property
    def is_repeatable(self) -> bool:
        return not UNREPEATABLE.keys() & self.manifest.recipe.keys()

    @property
    def parent_version(self) -> str | None:
        """It stays the same when the parent gets another name."""
        return self.manifest.parent and self.manifest.parent.partition(":")[2]

    @property
    def identity(self) -> str:
        """The same for the same weights, under any tag and in any store."""
        inputs = version_of(self.manifest.kind, self.manifest.recipe, self.parent_version)
        return inputs if self.is_repeatable else self.digest[:20]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    @property
    def model(self) -> ModelFacts:
        assert self.manifest.model, f"{self.tag} is not a model"
        return self.manifest.model

    @property
    def adapter(self) -> AdapterFacts:
        assert self.manifest.adapter, f"{self.tag} is not an adapter"
        return self.manifest.adapter

    @property
    def is_hollow(self) -> bool:
        """Whether `prune` took its weights. They are made again when something needs them."""
        return (self.path / HOLLOW).exists()

    @property
    def weights(self) -> Path:
        """What an engine is given: the GGUF file (the first, if split), or else the folder."""
        parts = sorted(name for name in self.manifest.files if name.endswith(".gguf"))
        return self.path / parts[0] if parts else self.path


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.state = self.folder.parent / "okazu"
        """Beside the store, because BentoML reads every folder inside it as a model."""
        self.cache = self.state / "cache"
        """What costs only time to lose."""
        self.mends = False
        """Whether `ensure` makes an altered entry again, which it otherwise refuses."""
        self._makers: dict[str, Callable[[], Entry]] = {}

    @classmethod
    def open(cls) -> Self:
        """The store that BentoML uses in this process."""
        return cls(model_store_folder())

    def has(self, tag: str) -> bool:
        return (self._path(tag) / MANIFEST).exists()

    def get(self, tag: str, *, fix: str | None = None) -> Entry:
        """Its files are checked by their sizes."""
        path = self._path(tag)
        if not (listing := path / MANIFEST).exists():
            raise OkazuError(f"{listing} is missing. {fix or 'Run `okazu prepare`.'}")
        fix = fix or _DELETE_FIX.format(tag=tag)
        manifest, is_hollow = Manifest.read(listing, fix=fix), (path / HOLLOW).exists()
        for name, file in manifest.files.items():
            if is_hollow and name.endswith(WEIGHT_SUFFIXES):
                continue
            if not (found := path / name).is_file() or found.stat().st_size != file.size:
                raise OkazuError(f"{path / name} is missing or was altered. {fix}")
        return Entry(path, manifest)

    def find(self, ref: Ref) -> Entry | None:
        """These very weights, if they are here. Their files are not checked."""
        for tag in filter(self.has, (ref.tag, ref.alias)):
            listing = self._path(tag) / MANIFEST
            entry = Entry(listing.parent, Manifest.read(listing, fix=_DELETE_FIX.format(tag=tag)))
            if ref.digest in (None, entry.digest) or ref.digest == file_digest(listing):
                return entry
        # Their tag is another where a later okazu has imported their base.
        others = self.versions(ref.tag.partition(":")[0]) if ref.digest else ()
        return next((entry for entry in others if entry.digest == ref.digest), None)

    def checked(self, tag: str) -> Entry:
        """Its files are checked by their digests, but read only if they were touched since."""
        fix = "Run `okazu prepare` to make it again, or `okazu pull` to fetch it again."
        entry = self.get(tag, fix=fix)
        for name, file in entry.manifest.files.items():
            if (path := entry.path / name).exists() and (
                remembered_digest(path, self.cache / "digests") != file.sha256
            ):
                raise OkazuError(f"{path} was altered. {fix}")
        return entry

    def keeps(self, entry: Entry) -> bool:
        """An altered entry is refused, unless it is to be made again."""
        try:
            return bool(self.checked(entry.tag))
        except OkazuError:
            if not self.mends:
                raise
            return False

    def is_sound(self, tag: str) -> bool:
        try:
            return not self.checked(tag).is_hollow
        except OkazuError:
            return False

    def whole(self, entry: Entry) -> Entry:
        """With its weights, which are made again if `ensure` has been told how."""
        if entry.is_hollow and entry.tag not in self._makers:
            source = entry.manifest.origin.source if entry.manifest.origin else "their source"
            raise OkazuError(
                f"this needs the weights of {entry.tag}, which `okazu prune` has freed. Bring "
                f"back {source}."
            )
        return self._makers[entry.tag]() if entry.is_hollow else entry

    def everything(self) -> list[Entry]:
        return [each for name in self.folder.glob("*") for each in self.versions(name.name)]

    def versions(self, name: str) -> list[Entry]:
        """Every entry with this name, newest first. Their files are not checked."""
        paths = sorted(self.folder.glob(f"{name}/*/{MANIFEST}"), key=os.path.getmtime, reverse=True)
        fix = "Delete its entry with `bentoml models delete`."
        return [Entry(path.parent, Manifest.read(path, fix=fix)) for path in paths]

    def ensure(
        self,
        name: str,
        kind: Kind,
        recipe: Recipe,
        make: Callable[[Path], Description],
        parent: Entry | None = None,
        ahead: Callable[[str], object] | None = None,
        *,
        reads_weights: bool = True,
    ) -> Entry:
        """The entry for this recipe. If it is missing, `make` fills an empty folder with it.

        Before that, `ahead` is given the version, for long work that need not hold up the store.
        If it `reads_weights` of its parent, those are made again where `prune` has freed them.
        """
        if parent and not parent.is_repeatable:
            recipe = recipe | {"of": parent.digest}
        version = version_of(kind, recipe, parent.version if parent else None)
        tag = f"{name}:{version}"

        def made() -> Entry:
            twins = (
                f"{path.parts[-3]}:{version}"
                for path in self.folder.glob(f"*/{version}/{MANIFEST}")
            )
            # The same content under another name, as after a rename, costs no second copy.
            twin = next(filter(self.is_sound, twins), None)
            # An adapter's import reads only its base's config.
            needs = reads_weights and kind != "evidence" and (kind != "adapter" or ahead)
            if parent and not twin and needs:
                self.whole(parent)
            if ahead and not twin:
                ahead(version)
            with self._staging(version) as draft:
                if not self.has(tag) or self.get(tag).is_hollow:
                    if twin:
                        manifest = _link(self.get(twin), draft)
                    else:
                        manifest = _manifest(draft, kind, recipe, make(draft), parent)
                    manifest = manifest.model_copy(update={"parent": parent and parent.tag})
                    self._publish(draft, tag, manifest)
            return self.get(tag)

        self._makers[tag] = made
        if entry := self.find(Ref(tag=tag)):
            if self.keeps(entry):
                return entry
            warn(f"{entry.path} was altered, so {tag} is made again.")
            self.delete(tag)
        return made()

    def adopt(self, tag: str, copy: Callable[[Path], None], *, again: bool = False) -> None:
        """If the entry is missing, `copy` fills an empty folder with another store's."""
        if self.has(tag) and not again:
            return
        with self._staging(tag.partition(":")[2]) as draft:
            if again or not self.has(tag):
                copy(draft)
                self._publish(draft, tag, Manifest.read(draft / MANIFEST, fix="Copy it again."))

    def delete(self, tag: str) -> None:
        path = self._path(tag)
        with self._staging(path.name) as trash, self._naming():
            path.rename(trash / "entry")
            # BentoML mends a `latest` file that points at nothing.
            if not any(each.is_dir() for each in path.parent.iterdir()):
                path.parent.rename(trash / "name")

    def hollow(self, entry: Entry) -> None:
        with self._staging(entry.version):
            (entry.path / HOLLOW).touch()
            for name in entry.manifest.files:
                if name.endswith(WEIGHT_SUFFIXES):
                    (entry.path / name).unlink(missing_ok=True)

    def trim_cache(self, seconds: float) -> None:
        """Only of files that are older than this, and so in no command's hands."""
        for file in self.cache.rglob("*"):
            with suppress(OSError):
                if file.lstat().st_mtime < time.time() - seconds:
                    file.unlink()

    def require_space(self, size: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if size > free:
            raise OkazuError(
                f"the disk is too full: it needs {size_text(size)}, but {self.folder} has "
                f"{size_text(free)} free. {DISK_FIX}"
            )

    def _path(self, tag: str) -> Path:
        return self.folder.joinpath(*tag.split(":"))

    @contextmanager
    def _staging(self, version: str) -> Iterator[Path]:
        """Each entry has a lock of its own, so that a long download holds up no other."""
        areas, locks = self.state / "drafts", self.state / "locks"
        with exclusive(locks / version, "making the same entry"):
            for left in areas.glob("*"):  # what killed writers left
                with (
                    suppress(Timeout),
                    FileLock(locks / left.name, timeout=0)
                    if left.name != version
                    else nullcontext(),
                ):
                    shutil.rmtree(left, ignore_errors=True)
            (draft := areas / version / "draft").mkdir(parents=True)
            try:
                yield draft
            finally:
                shutil.rmtree(draft.parent, ignore_errors=True)

    def _naming(self) -> AbstractContextManager[None]:
        return exclusive(self.state / "store.lock", "writing to the model store")

    def _publish(self, draft: Path, tag: str, manifest: Manifest) -> None:
        info = ModelInfo(
            tag=Tag.from_str(tag),
            module="okazu",
            labels={"okazu-kind": manifest.kind},
            options={},
            metadata={"parent": manifest.parent} if manifest.parent else {},
            context=ModelContext(framework_name="okazu", framework_versions={}),
            signatures={},
            api_version="v1",
        )
        write_atomically(draft / MODEL_YAML_FILENAME, str(info.dump()))
        write_atomically(draft / MANIFEST, manifest.text())
        draft.chmod(0o755)
        with self._naming():
            self._move_in(draft, self._path(tag))
        for name, file in manifest.files.items():
            remember(self._path(tag) / name, file.sha256, self.cache / "digests")

    def _move_in(self, draft: Path, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.exists():  # It is hollow or altered.
                path.rename(draft.with_name("replaced"))
            draft.rename(path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            raise OkazuError(
                f"{self.folder} is a separate mount, so okazu cannot move entries into it in one "
                f"step. Mount {self.folder.parent} instead."
            ) from None
        write_atomically(path.parent / "latest", path.name)


def version_of(kind: Kind, recipe: Recipe, parent: str | None) -> str:
    return digest_of([kind, recipe, parent])[:20]


def _link(twin: Entry, draft: Path) -> Manifest:
    for name in twin.manifest.files:
        (draft / name).parent.mkdir(exist_ok=True)
        (draft / name).hardlink_to(twin.path / name)
    return twin.manifest


def _manifest(
    draft: Path, kind: Kind, recipe: Recipe, description: Description, parent: Entry | None
) -> Manifest:
    files = {}
    for path in sorted(draft.rglob("*")):
        if path.is_dir():
            path.chmod(0o755)
            continue
        path.chmod(0o644)  # Some tools write 0600, which a non-root container cannot read.
        with path.open("rb") as file:
            os.fsync(file.fileno())
        name = path.relative_to(draft).as_posix()
        files[name] = FileDigest(sha256=file_digest(path), size=path.stat().st_size)
    weights = [file.sha256 for name, file in files.items() if name.endswith(WEIGHT_SUFFIXES)]
    # A merged model has a parent, but other weights: its parent's adapters do not fit it.
    root = parent.manifest.root if parent and kind != "model" else digest_of(weights)
    given = dict(description, root=root, kind=kind, recipe=recipe, files=files)
    version = description.adapter.format_version if description.adapter else 1
    return Manifest(**given, format_version=version)
