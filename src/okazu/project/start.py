"""What a project serves, once what its user has changed is made."""

from collections.abc import Sequence
from pathlib import Path

from okazu.catalog.project import Catalog
from okazu.prepare.context import open_context
from okazu.prepare.pipeline import prepare_with
from okazu.project.gate import admitted
from okazu.settings import Settings
from okazu.store.lock import Lock


def ready_to_serve(project: Path, settings: Settings, names: Sequence[str] = ()) -> Lock:
    """`names` choose the models in place of OKAZU_MODELS, and pin no version."""
    catalog = Catalog.load(project)
    with open_context(project, settings, serving=True) as context:
        context.want(names or settings.models)
        lock = prepare_with(catalog, catalog.select(names or settings.models), context)
        pinned = {name: model.pinned(settings.models) for name, model in lock.models.items()}
        return lock.with_models({k: admitted(catalog, k, v, context) for k, v in pinned.items()})
