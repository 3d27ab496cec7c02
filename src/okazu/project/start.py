"""What the service is to serve. Where nothing has changed since the last start, it is remembered.

Preparing finds that out too, but by reading every declaration and manifest: seconds, at a thousand.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR

from okazu.catalog.declarations import EngineOptions
from okazu.catalog.project import Adapter, Catalog
from okazu.engines.table import find_obstacles
from okazu.errors import OkazuError
from okazu.host.hardware import Hardware
from okazu.prepare.context import open_context
from okazu.prepare.pipeline import prepare_with
from okazu.progress import warn, warnings_kept
from okazu.settings import Settings
from okazu.store.digests import digest_of
from okazu.store.documents import Document, write_atomically
from okazu.store.entries import Store
from okazu.store.evidence import read_evidence
from okazu.store.history import FOLDER
from okazu.store.lock import LOCK_FILE, LockedModel
from okazu.verify.subjects import checked_file, with_evidence

_PACKAGE = Path(__file__).parents[1]
_SOURCE_DEPTH = 3
_FREE_MEMORY_STEP = 2**28


class _Memo(Document):
    watched: dict[str, int]
    """Each path, with how many levels below it count."""
    state: str
    models: dict[str, LockedModel]
    warnings: list[str]


def ready_to_serve(project: Path, settings: Settings) -> dict[str, LockedModel]:
    store = Store.open()
    asked = settings.model_dump(mode="json", exclude={"api_key", "admin_key"})
    file = store.scratch / "starts" / digest_of([str(project), asked, _machine(settings)])
    with suppress(OkazuError, FileNotFoundError):
        memo = _Memo.read(file, fix="")
        if memo.state == _state(memo.watched) + _state(_outputs(project, store, memo.models)):
            for warning in memo.warnings:
                warn(warning)
            return memo.models
    # First, so that a change made while it prepares is noticed next time.
    declarations = {str(project / folder): 1 for folder in ("models", "adapters")}
    before, catalog = _state(declarations), Catalog.load(project)
    watched = declarations | dict(_inputs(catalog)) | {str(_PACKAGE): 4}
    state, is_current = _state(watched), before == _state(declarations)
    with warnings_kept() as warnings, open_context(project, settings, serving=True) as context:
        served = prepare_with(catalog, catalog.select(settings.models), context).models
        served = {
            name: with_evidence(catalog, catalog.models[name], model, context).pinned(
                settings.models
            )
            for name, model in served.items()
        }
        warn_of_failures(served, store)
    if is_current and context.is_settled:
        state += _state(_outputs(project, store, served))
        file.parent.mkdir(exist_ok=True)
        write_atomically(
            file, _Memo(watched=watched, state=state, models=served, warnings=warnings).text()
        )
    return served


def _machine(settings: Settings) -> object:
    """What decides among the engines."""
    hardware = Hardware.detect()
    gpus = [(gpu.name, gpu.free // _FREE_MEMORY_STEP) for gpu in hardware.gpus]
    obstacles = list(find_obstacles(settings, hardware, EngineOptions(), size=0))
    return gpus, obstacles, hardware.driver_fault


def _outputs(project: Path, store: Store, served: dict[str, LockedModel]) -> dict[str, int]:
    tags = (tag for model in served.values() for tag in model.served_tags())
    entries = {f"{store.folder}/{tag.replace(':', '/')}": 2 for tag in tags}
    return {str(project / LOCK_FILE): 0, str(project / FOLDER): 1, str(store.folder): 1, **entries}


def warn_of_failures(served: dict[str, LockedModel], store: Store) -> None:
    for model_name, model in served.items():
        for name, adapter in model.adapters.items():
            for each in adapter.with_traffic().versions:
                if each.evidence and not read_evidence(store.get(each.evidence.tag)).passed:
                    warn(
                        f"{name}@{each.number} failed `okazu verify` on {model_name}, and is "
                        f"served anyway. `okazu show {name}@{each.number}` gives the cause."
                    )


def _inputs(catalog: Catalog) -> Iterator[tuple[str, int]]:
    """Every path that a declaration may name, as spelt, so that a link that moves is noticed."""
    for each in catalog.everything():
        declared, folder = each.declared, catalog.folder / each.file.parent
        texts = [declared.source, declared.chat_template]
        texts += [getattr(declared, key, None) for key in ("merge", "calibration")]
        if isinstance(each, Adapter) and each.declared.train:
            texts.append(each.declared.train.data)
        files = [
            f.function.rpartition(":")[0].removesuffix(".py") + ".py"
            for f in declared.output
            if f.function
        ]
        paths = [catalog.folder / name for name in files] + [checked_file(catalog, each)]
        for text in filter(None, [*texts, *files]):
            if "{" not in text:  # A template that is given in place
                paths.append(folder / Path(text.strip().replace("\\", "/")).expanduser())
        for path in filter(None, paths):
            yield str(path), _SOURCE_DEPTH
            if path.suffix.lower() == ".gguf":  # It may have further parts.
                yield str(path.parent), 1


def _state(watched: dict[str, int]) -> str:
    return digest_of([list(_marks(path, depth)) for path, depth in watched.items()])


def _marks(path: str, depth: int) -> Iterator[object]:
    """Plain os calls, because pathlib would take several times as long."""
    try:
        status = os.stat(path)  # noqa: PTH116
        names = sorted(os.listdir(path)) if depth and S_ISDIR(status.st_mode) else None  # noqa: PTH208
    except OSError:
        return
    if names is None:
        yield path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    for name in names or ():
        if name != "__pycache__":
            yield from _marks(f"{path}/{name}", depth - 1)
