"""Choose which version of an adapter its name serves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from okazu.catalog.project import Adapter, Catalog
from okazu.errors import OkazuError
from okazu.prepare.context import Context, open_context
from okazu.prepare.pipeline import recorded
from okazu.prepare.recording import record
from okazu.prepare.releases import release_of
from okazu.prepare.resolve import adapter_of, version_of, weights_of
from okazu.prepare.versions import history_of, note_version
from okazu.progress import note, warn
from okazu.project import gate
from okazu.project.add import prepare_named
from okazu.settings import Settings
from okazu.store.digests import digest_of
from okazu.store.documents import write_atomically
from okazu.store.events import Promoted, Traffic
from okazu.store.histories import deciding
from okazu.store.history import History
from okazu.store.lock import Lock


def adapter_named(catalog: Catalog, name: str) -> Adapter:
    if not isinstance(found := catalog.get(name), Adapter):
        raise OkazuError(f"{name} is a model, and only adapters have versions. Name an adapter.")
    return found


def note_declared(catalog: Catalog, name: str, settings: Settings) -> None:
    """Unless `name` has a number, make the version that its declaration gives, if that is new."""
    adapter = adapter_named(catalog, name)
    with open_context(catalog.folder, settings) as context:
        if not any(adapter.name in model.adapters for model in context.lock.models.values()):
            prepare_named(catalog, adapter.name, context)
        elif adapter.version is None:
            note_version(adapter, adapter_of(catalog, adapter, context), context)
            recorded(catalog, {}, context)


def promote(catalog: Catalog, name: str, share: float | None, settings: Settings) -> History:
    """With no number in `name`, it is the version that the declaration gives."""
    adapter = adapter_named(catalog, name)

    def choose(history: History) -> Promoted:
        id = history.get(adapter.version).id if adapter.version is not None else history.newest
        now = history.traffic
        if not history.promotions or (id != now.stable and (share or 1) > now.shares.get(id, 0)):
            gate.check_comparisons(history, id, context)
        if not history.is_proven(id) and not history.failures(id):
            warn(
                f"{history.label(id)} is not proven. `okazu verify {history.label(id)}` checks it."
            )
        if not share:
            return Promoted(traffic=Traffic(stable=id))
        sound = (each.id for each in history.before(id) if not history.failures(each.id))
        stable = next(sound, id) if id == now.stable and not history.promotions else now.stable
        if stable == id:
            raise OkazuError(
                f"{history.label(id)} would have all the other requests too. Leave out --share, or "
                "promote another version first."
            )
        return Promoted(traffic=Traffic(stable=stable, canary=id, share=share))

    note_declared(catalog, name, settings)
    with open_context(catalog.folder, settings) as context:
        return _decided(catalog, adapter, choose, context)


@contextmanager
def rolling_back(catalog: Catalog, name: str, settings: Settings) -> Iterator[History]:
    """If the block does not end well, the next rollback is this one again, and goes no further."""
    adapter = adapter_named(catalog, name)
    if adapter.version is not None:
        raise OkazuError(
            f"rollback undoes the last promotion. For {name}, run `okazu promote {name}`."
        )

    def choose(history: History) -> Promoted | None:
        if unfinished.exists() and unfinished.read_text() == _last(history):
            note("The last rollback did not finish, so this one only finishes it.")
            return None
        if not (way := history.way_back() if history.versions else []):
            raise OkazuError(f"{name} has no earlier version to go back to. See `okazu history`.")
        accepted = way if settings.allow_failed else history.traffic.accepted
        sound = (id for id in way if id in accepted or not history.failures(id))
        if (stable := next(sound, way[0])) != way[0]:
            warn(f"{history.label(way[0])} failed `okazu verify`, so the rollback passes over it.")
        return Promoted(kind="rolled back", traffic=Traffic(stable=stable))

    def mark(history: History) -> None:
        unfinished.parent.mkdir(exist_ok=True)
        write_atomically(unfinished, _last(history))

    with open_context(catalog.folder, settings) as context:
        key = digest_of([context.histories.project, adapter.name])[:20]
        unfinished = context.store.state / "rollbacks" / key
        history = _decided(catalog, adapter, choose, context, mark)
    yield history
    unfinished.unlink(missing_ok=True)


def _last(history: History) -> str:
    return str([moment for moment, _ in history.promotions[-1:]])


def _decided(
    catalog: Catalog,
    adapter: Adapter,
    choose: Callable[[History], Promoted | None],
    context: Context,
    before_writing: Callable[[History], None] = lambda history: None,
) -> History:
    """It trains nothing, and writes nothing unless the result can be served."""
    root, name = weights_of(catalog, adapter.root, context).manifest.root, adapter.name
    with deciding(context.store):
        context.histories.refresh()
        history = history_of(name, context)
        if what := choose(history):
            ids, accepted = what.traffic.shares, history.traffic.accepted
            failed = tuple(id for id in ids if gate.check(history, id, None, accepted, context))
            for id in ids:
                if (
                    version_of(catalog, adapter, history.versions[id], context).manifest.root
                    != root
                ):
                    raise OkazuError(
                        f"{history.label(id)} was made for other weights of {adapter.root}. "
                        "Promote another version, or declare those weights again."
                    )
            traffic = what.traffic.model_copy(update={"accepted": failed})
            history.add(what.model_copy(update={"traffic": traffic}))
        prepared = {}
        for key, locked in Lock.of(catalog.folder).models.items():
            model, stored = catalog.models.get(key), context.store.find(locked.root)
            if model and name in locked.adapters and stored and stored.manifest.root == root:
                release = release_of(catalog, adapter, model, locked, context)
                prepared[key] = locked.with_adapters(locked.adapters | {name: release})
        before_writing(history)
        record(catalog, prepared, context)
    return history
