"""Write what a command has made and decided: the one place that changes a history or the lock."""

import time
from collections.abc import Mapping

from okazu.catalog.project import Catalog, declaration_files
from okazu.prepare.context import Context
from okazu.store.documents import write_atomically
from okazu.store.lock import LOCK_FILE, Lock, LockedModel
from okazu.store.users import register_project


def record(
    catalog: Catalog, prepared: Mapping[str, LockedModel], context: Context, **changes: object
) -> Lock:
    """The caller holds `deciding`. What another command has declared meanwhile stays."""
    before, histories = Lock.of(catalog.folder), context.histories
    declared, known = declaration_files(catalog.folder).keys(), catalog.lock_keys()
    models = {}
    for name in sorted((before.models.keys() | prepared.keys()) & declared):
        earlier = before.models[name].adapters if name in before.models else {}
        model = prepared.get(name) or before.models[name]
        adapters = {key: r for key, r in earlier.items() if key not in known} | model.adapters
        models[name] = model.with_adapters(
            {k: adapters[k] for k in sorted(adapters.keys() & declared)}
        )
    removed = {key: time.time() for m in before.models.values() for key in m.adapters}
    commits = before.commits | context.commits
    owners = {key for name in prepared for key in (name, catalog.models[name].root)}
    sources = {key: catalog.models[key].declared.source for key in owners & context.weights.keys()}
    lock = Lock(
        project=histories.project,
        models=models,
        commits={k: commits[k] for k in sorted(commits) if k in known or declared - known},
        sources={
            k: v for k, v in sorted((before.sources | sources).items()) if v and k in declared
        },
        removed={k: v for k, v in (removed | before.removed).items() if k not in declared},
        evidence=before.evidence,
    ).model_copy(update=changes)
    # In this order, so that a kill at any point leaves weights claimed, and the history right.
    register_project(
        context.store,
        catalog.folder,
        lock.project,
        before.tags() | lock.tags(),
        histories.promoted(),
    )
    histories.save()
    if lock != before:
        write_atomically(catalog.folder / LOCK_FILE, lock.text())
    return lock
