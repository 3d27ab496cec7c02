"""Number each set of weights that an adapter's declaration gives."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from okazu.catalog.project import Adapter
from okazu.catalog.sources import Source, parse_source
from okazu.prepare.context import Context
from okazu.store.digests import digest_of
from okazu.store.entries import Entry
from okazu.store.events import OWN_BEHAVIOUR, Made, Scored, Version
from okazu.store.history import History


def history_of(name: str, context: Context) -> History:
    """Where the project has none, what the lock holds is its first version."""
    if not (history := context.histories[name]).versions:
        locked = (m.adapters[name] for m in context.lock.models.values() if name in m.adapters)
        if entry := next(
            filter(None, (context.store.find(r.stable.weights) for r in locked)), None
        ):
            history.add(Made(version=_version(history, entry)))
    return history


def note_version(adapter: Adapter, entry: Entry, context: Context) -> None:
    """That the declaration gives this entry. Once a run, so that a later command's word stands."""
    history = history_of(adapter.name, context)
    if adapter.name not in context.noted:
        context.noted.add(adapter.name)
        made, newest = _made(adapter, entry, history), history.versions.get(history.newest)
        if (made.version, made.behaviour) != (newest, history.behaviour):
            history.add(made)
        loss = entry.adapter.training and entry.adapter.training.held_out_loss
        if loss is not None and "held_out_loss" not in history.scores[made.version.id]:
            history.add(Scored(id=made.version.id, scores={"held_out_loss": loss}))


def is_noted(adapter: Adapter, entry: Entry, context: Context) -> bool:
    history = history_of(adapter.name, context)
    made = _made(adapter, entry, history)
    if made.version.id != history.newest:
        return False
    is_same = as_it_was(adapter, history.versions[history.newest]) == adapter
    return not history.behaviour or (is_same and history.behaviour == made.behaviour)


def as_it_was(adapter: Adapter, version: Version) -> Adapter:
    """A version keeps the prompts, labels and schema that it was trained or verified with."""
    behaviour = adapter.behaviour.model_copy(update=version.model_dump(include=OWN_BEHAVIOUR))
    return replace(adapter, chat_template=version.chat_template, behaviour=behaviour)


def spelt_source(adapter: Adapter) -> str | None:
    how = adapter.declared.train
    return ", ".join(each.file for each in how.files) if how else adapter.declared.source


def source_of(version: Version, project: Path) -> Source | None:
    """Where it was imported from. A trained one has none."""
    if "hub" in version.recipe:
        return parse_source(f"hf://{version.recipe['hub']}", version.recipe["commit"], project)
    if "content" in version.recipe and version.source:
        return (project / "adapters" / Path(version.source).expanduser()).resolve()
    return None


def _made(adapter: Adapter, entry: Entry, history: History) -> Made:
    declared = adapter.behaviour.model_dump(include=OWN_BEHAVIOUR)
    declared |= {"chat_template": adapter.chat_template, "source": spelt_source(adapter)}
    behaviour = adapter.behaviour.model_dump(
        mode="json", exclude=OWN_BEHAVIOUR, exclude_defaults=True
    )
    version = _version(history, entry).model_copy(update=declared)
    return Made(version=version, behaviour=digest_of(behaviour)[:20])


def _version(history: History, entry: Entry) -> Version:
    same = (each for each in history.versions.values() if each.weights.digest == entry.digest)
    known = history.versions.get(entry.identity) or next(same, None)
    return Version(
        id=known.id if known else entry.identity,
        number=known.number if known else history.next_number(),
        weights=known.weights if known and known.weights.digest == entry.digest else entry.ref,
        root=entry.manifest.root,
        content=digest_of(sorted(file.sha256 for file in entry.manifest.files.values()))[:20],
        made=known.made if known else datetime.now(UTC).date().isoformat(),
        recipe=entry.manifest.recipe,
    )
