"""Carry the lock's entries, and what is to be served, to and from shared storage."""

from collections.abc import Iterable

from okazu.catalog.project import Catalog
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError
from okazu.prepare.context import open_context
from okazu.progress import size_text, step
from okazu.project.promoting import adapter_named
from okazu.project.shipping import for_servers
from okazu.settings import Settings
from okazu.store.entries import Entry, Store
from okazu.store.lock import LOCK_FILE, Lock, update_lock
from okazu.store.shared import Serving, Storage
from okazu.store.users import register_project
from okazu.verify.subjects import with_evidence


def storage_of(settings: Settings) -> Storage:
    if not settings.storage:
        raise OkazuError(
            "Set OKAZU_STORAGE to a shared folder, or to a URL such as s3://bucket/okazu."
        )
    return Storage(settings.storage)


def push(catalog: Catalog, settings: Settings) -> list[Entry]:
    """With their evidence. The lock then names the very files, for `pull`."""
    storage, lock = storage_of(settings), _lock(catalog)
    with open_context(catalog.folder, settings) as context:
        store, tags = context.store, lock.tags()
        for name in lock.models.keys() & catalog.models.keys():
            tags |= set(
                with_evidence(
                    catalog, catalog.models[name], lock.models[name], context
                ).shipped_tags()
            )
    needed = _needed(lock)
    entries = [store.get(tag) for tag in sorted(tags) if tag in needed or store.has(tag)]
    if hollow := [each.tag for each in entries if each.is_hollow and not storage.find(each.tag)]:
        name = hollow[0].partition(":")[0]
        raise OkazuError(
            f"`okazu prune` has freed {hollow[0]}. Run `okazu verify {name}` to fetch it again."
        )
    pushed = _pushed(storage, entries)
    update_lock(catalog.folder, store, Lock(pushed=pushed), catalog.lock_keys())
    return entries


def pull(catalog: Catalog, settings: Settings) -> list[Entry]:
    """Return what was fetched. An entry that is altered here is fetched again."""
    storage, lock, store, fetched = storage_of(settings), _lock(catalog), Store.open(), []
    register_project(store, catalog.folder, lock.tags())
    pushed, needed = lock.pushed or {}, _needed(lock)
    for tag in sorted(lock.tags() | pushed.keys()):
        digest = pushed.get(tag) or storage.find(tag)
        if store.is_sound(tag):
            if (
                digest
                and tag in pushed
                and storage.manifest(digest).files != store.get(tag).manifest.files
            ):
                raise OkazuError(
                    f"This store's {tag} was made here, and has other weights than the lock's. To "
                    f"take the lock's, run `bentoml models delete {tag}` and pull again."
                )
        elif digest:
            with step(f"Pulling {tag}"):
                fetched.append(storage.pull(tag, digest, store, again=store.has(tag)))
        elif tag in needed:
            raise OkazuError(f"{tag} is not in shared storage. Run `okazu push` where it was made.")
    return fetched


def publish(catalog: Catalog, name: str, settings: Settings) -> None:
    """For the engines of the lock, and those that servers have said they run."""
    storage, store = storage_of(settings), Store.open()
    adapter, locked = adapter_named(catalog, name), _lock(catalog).models
    lineage = [
        m.name for m in catalog.models.values() if m.root == adapter.root and m.name in locked
    ]
    engines = {model: locked[model].engine for model in lineage}
    others = {*storage.engines(), *filter(None, [settings.engine])} - {*engines.values()}
    wanted = [*engines.items(), *((adapter.root, each) for each in others if each in ENGINES)]
    offers = for_servers(catalog, name, wanted, settings)
    entries = [store.get(each.served) for offer in offers for each in offer.adapter.versions]
    manifests, root = _pushed(storage, entries), entries[0].manifest.root
    storage.publish(adapter.name, Serving(root=root, offers=offers, manifests=manifests, gone=[]))


def withdraw(catalog: Catalog, name: str, settings: Settings) -> list[str]:
    """Return the models that stop serving it."""
    storage, adapter = storage_of(settings), catalog.adapters.get(name)
    locked = _lock(catalog).models
    models = [m for m in catalog.models.values() if not adapter or m.root == adapter.root]
    if adapter and (tag := next((locked[m.name].root for m in models if m.name in locked), None)):
        root = Store.open().get(tag).manifest.root
    else:
        root = storage.serving(name).root
    gone = [each.name for each in models]
    storage.publish(name, Serving(root=root, offers=[], manifests={}, gone=gone))
    return gone


def _pushed(storage: Storage, entries: Iterable[Entry]) -> dict[str, str]:
    pushed = {}
    for entry in entries:
        with step(f"Pushing {entry.tag} ({size_text(entry.size)})", shown=entry.size > 10**7):
            pushed[entry.tag] = storage.push(entry)
    return pushed


def _needed(lock: Lock) -> set[str]:
    """Old versions may have been pruned."""
    models = lock.models.values()
    versions = [v for m in models for a in m.adapters.values() for v in a.with_traffic().versions]
    own = {tag for each in models for tag in (each.root, each.tag, each.served)}
    return own | {tag for each in versions for tag in (each.tag, each.served)}


def _lock(catalog: Catalog) -> Lock:
    if not (lock := Lock.of(catalog.folder)).models:
        raise OkazuError(f"There is no model in {LOCK_FILE}. Run `okazu prepare`, and commit it.")
    return lock
