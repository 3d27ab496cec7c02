"""Carry the lock's entries, and what is to be served, to and from shared storage."""

from collections.abc import Iterable

from okazu.catalog.project import Catalog
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError
from okazu.prepare.context import Context, open_context
from okazu.prepare.pipeline import recorded
from okazu.prepare.resolve import weights_of
from okazu.progress import size_text, step, warn
from okazu.project.promoting import adapter_named
from okazu.project.shipping import for_servers
from okazu.settings import Settings
from okazu.store.entries import Entry
from okazu.store.histories import deciding
from okazu.store.history import History, after
from okazu.store.lock import LOCK_FILE
from okazu.store.manifest import Ref
from okazu.store.shared import Decision, Storage


def push(catalog: Catalog, settings: Settings) -> list[Entry]:
    """Every version that the store has, with the evidence."""
    with open_context(catalog.folder, settings) as context:
        storage, store = _storage(context), context.store
        runs = (run for each in catalog.everything() for run in context.histories.runs(each.name))
        evidence = tuple(store.get(run.tag).ref for run in runs)
        wanted, entries = _refs(catalog, context), {}
        for ref in (*wanted, *evidence):
            if entry := store.find(ref):
                entries[entry.tag] = store.get(entry.tag)
            elif wanted[ref] and not storage.has(ref):
                raise OkazuError(f"{ref.tag} is not in the store. Run `okazu prepare`.")
        for entry in entries.values():
            if entry.is_hollow and not storage.has(entry.ref):
                fix = f"Run `okazu verify {entry.tag.partition(':')[0]}` to fetch it again."
                raise OkazuError(f"`okazu prune` has freed {entry.tag}. {fix}")
        _push(storage, entries.values())
        recorded(catalog, {}, context, evidence=evidence)
    return list(entries.values())


def pull(catalog: Catalog, settings: Settings) -> list[Entry]:
    """Return what was fetched. An entry that is altered here is fetched again."""
    with open_context(catalog.folder, settings) as context:
        _storage(context)
        store, fetched = context.store, []
        wanted = dict.fromkeys(context.lock.evidence, False) | _refs(catalog, context)
        for ref, is_needed in wanted.items():
            if (entry := store.find(ref)) and store.is_sound(entry.tag):
                continue
            if pulled := context.pull(ref):
                fetched.append(pulled)
            elif is_needed:
                raise OkazuError(
                    f"{ref.tag} is not in shared storage. Run `okazu push` where it was made."
                )
        recorded(catalog, {}, context)
    return fetched


def publish(catalog: Catalog, name: str, context: Context) -> Decision:
    """For the engines of the lock, and those that servers have said they run."""
    lock = recorded(catalog, {}, context)  # The project's id must last.
    storage, adapter = _storage(context), adapter_named(catalog, name)
    engines = {key: m.engine for key, m in lock.models.items() if adapter.name in m.adapters}
    others = {*storage.engines(), *filter(None, [context.settings.engine])} - {*engines.values()}
    wanted = [*engines.items(), *((adapter.root, each) for each in others if each in ENGINES)]
    root = weights_of(catalog, adapter.root, context).manifest.root
    while True:
        decision = Decision(root=root, releases=for_servers(catalog, name, wanted, context))
        _push(storage, (context.store.get(ref.tag) for ref in dict.fromkeys(decision.served())))
        with deciding(context.store):
            if not context.histories.refresh():  # Or another command has decided meanwhile.
                time = after(context.histories[adapter.name].decided)
                return storage.publish(adapter.name, decision.model_copy(update={"time": time}))


def withdraw(catalog: Catalog, name: str, settings: Settings) -> list[str]:
    """Return the models that stop serving it."""
    with open_context(catalog.folder, settings) as context:
        recorded(catalog, {}, context)
        if adapter := catalog.adapters.get(name):
            root = weights_of(catalog, adapter.root, context).manifest.root
        elif last := last_decision(name, context):
            root = last.root
        else:
            raise OkazuError(f"{name} is neither declared nor in shared storage. Check its name.")
        gone = [m.name for m in catalog.models.values() if not adapter or m.root == adapter.root]
        time = after(context.histories[name].decided)
        _storage(context).publish(name, Decision(time=time, root=root, gone=gone))
    return gone


def last_decision(name: str, context: Context) -> Decision | None:
    storage = _storage(context)
    decisions = map(storage.decision, storage.listed().get(name, ()))
    return max(decisions, key=lambda decision: decision.time, default=None)


def published_shares(history: History, context: Context) -> dict[str, float] | None:
    """What servers follow in place of the history, if shared storage has a later word."""
    try:
        decision = last_decision(history.name, context) if context.storage else None
    except OkazuError as error:
        warn(str(error))
        return None
    if not decision or decision.time <= history.decided:
        return None
    for release in (each for models in decision.releases.values() for each in models.values()):
        is_refused = release.overlooks(history.withheld(history.traffic.shares))
        return None if is_refused else release.shares
    return {}


def _storage(context: Context) -> Storage:
    if not (storage := context.storage):
        raise OkazuError(
            "Set OKAZU_STORAGE to a shared folder, or to a URL such as s3://bucket/okazu."
        )
    return storage


def _push(storage: Storage, entries: Iterable[Entry]) -> None:
    for entry in entries:
        with step(f"Pushing {entry.tag} ({size_text(entry.size)})", shown=entry.size > 10**7):
            storage.push(entry)


def _refs(catalog: Catalog, context: Context) -> dict[Ref, bool]:
    """Each with whether serving needs it. The history may know more than a merged lock."""
    if not context.lock.models:
        raise OkazuError(f"There is no model in {LOCK_FILE}. Run `okazu prepare`, and commit it.")
    refs = dict.fromkeys(context.lock.refs(), False)
    for model in context.lock.models.values():
        served = {key: release.traffic_alone() for key, release in model.adapters.items()}
        refs |= dict.fromkeys(model.with_adapters(served).refs(), True)
    for history in map(context.histories.__getitem__, catalog.adapters):
        kept = (v for v in history.versions.values() if v.id not in history.removed)
        refs = {version.weights: False for version in kept} | refs
    return refs
