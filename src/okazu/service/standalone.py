"""A project's engines with no server around them, for a caller who would rather wait than fail."""

from collections.abc import Sequence
from pathlib import Path

from okazu.catalog.project import Catalog, project_folder
from okazu.prepare.context import open_context
from okazu.prepare.pipeline import prepare_with
from okazu.runner.runner import Runner
from okazu.settings import load_settings
from okazu.store.entries import Store

# Its answers come from the project's own versions, and are no traffic to learn from.
_PATIENT = {"max_queue": 10**6, "queue_timeout": 86400, "storage": None, "capture": None}


def runner_for(folder: Path, names: Sequence[str]) -> Runner:
    settings, catalog = load_settings(), Catalog.load(project_folder(folder))
    with open_context(catalog.folder, settings, serving=True) as context:
        lock = prepare_with(catalog, catalog.select(names or settings.models), context)
    return Runner(lock.models, Store.open(), settings.model_copy(update=_PATIENT))
