"""Number each set of weights that an adapter has had, and find the entries of earlier ones."""

from dataclasses import replace
from datetime import UTC, datetime

from okazu.catalog.project import Adapter, Catalog
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.store.entries import Entry
from okazu.store.history import History, Version, editing


def history_of(catalog: Catalog, name: str, context: Context) -> History:
    """In a project from before there were versions, what the lock holds is the first."""
    history = context.histories.get(name) or History.of(catalog.folder, name)
    if not history.versions:
        tags = (m.adapters[name].tag for m in context.lock.models.values() if name in m.adapters)
        if tag := next(filter(context.store.has, tags), None):
            history = context.histories[name] = _with(history, context.store.get(tag), None)
    return history


def noted(catalog: Catalog, adapter: Adapter, entry: Entry, context: Context) -> History:
    """The history with this entry, which the declaration gives, as its newest."""
    before = history_of(catalog, adapter.name, context)
    if (history := _with(before, entry, adapter)) != before:
        context.histories[adapter.name] = history
    return history


def save_histories(catalog: Catalog, context: Context) -> None:
    """Another command may have promoted or scored one meanwhile, and that stays."""
    while context.histories:
        name, found = context.histories.popitem()
        with editing(catalog.folder, name, context.store) as edit:
            scores = {each.number: each.scores for each in edit.history.versions}
            for each in found.versions:
                kept = {"scores": each.scores | scores.get(each.number, {})}
                edit.history = edit.history.with_version(each.model_copy(update=kept))
            edit.history = edit.history.model_copy(update={"newest": found.newest})


def stored_version(catalog: Catalog, name: str, number: int, context: Context) -> Entry:
    tag = history_of(catalog, name, context).get(number).tag
    if not context.store.has(tag):
        raise OkazuError(
            f"{name}@{number} is not in the store. Run `okazu pull`, or `okazu promote {name}` to "
            "serve its newest version."
        )
    return context.store.checked(tag)


def as_it_was(adapter: Adapter, version: Version) -> Adapter:
    """An earlier version keeps the prompts that it was trained or verified with."""
    prompts = version.model_dump(include={"system_prompt", "prompt_template"})
    behaviour = adapter.behaviour.model_copy(update=prompts)
    return replace(adapter, chat_template=version.chat_template, behaviour=behaviour)


def spelt_source(adapter: Adapter) -> str | None:
    return adapter.declared.train.data if adapter.declared.train else adapter.declared.source


def _with(history: History, entry: Entry, adapter: Adapter | None) -> History:
    same = (each for each in history.versions if each.tag.endswith(f":{entry.version}"))
    training = entry.adapter.training
    loss = training.held_out_loss if training else None
    version = next(same, None) or Version(
        number=max((each.number for each in history.versions), default=0) + 1,
        tag=entry.tag,
        made=datetime.now(UTC).date().isoformat(),
        recipe=entry.manifest.recipe,
        scores={} if loss is None else {"held_out_loss": loss},
    )
    if adapter:
        declared = adapter.behaviour.model_dump(include={"system_prompt", "prompt_template"})
        declared |= {"chat_template": adapter.chat_template, "source": spelt_source(adapter)}
        version = version.model_copy(update=declared | {"tag": entry.tag})
    return history.with_version(version).model_copy(update={"newest": version.number})
