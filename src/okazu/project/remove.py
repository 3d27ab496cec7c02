"""Undo `add`: take away a declaration or a version with its store entries, but never a source."""

from dataclasses import replace

from okazu.catalog.project import Adapter, Catalog
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.prepare.pipeline import recorded
from okazu.prepare.recording import record
from okazu.prepare.versions import history_of
from okazu.progress import warn
from okazu.project.disposal import IN_SERVICE, Disposal, disposals, dispose
from okazu.project.sharing import published_shares
from okazu.store.events import Removed
from okazu.store.histories import deciding
from okazu.store.lock import Lock
from okazu.store.users import projects, register_project

_SUFFIXES = (
    "",
    ".lora",
    ".gguf",
    ".peft",
    ".plain",
    ".lora.gguf",
    ".proof",
    ".tokenizer",
    ".encoder",
)


def plan_removal(catalog: Catalog, name: str, context: Context) -> list[Disposal]:
    id = _refuse_if_needed(catalog, name, context)
    recorded(catalog, {}, context)  # A project that was copied or moved becomes known here.
    own = (use for use in projects(context.store) if use.folder == str(catalog.folder))
    if id in {each for use in own for each in use.promoted} - context.histories.promoted():
        warn(f"another branch has promoted {name}, and cannot serve without it.")
    return _disposals(catalog, name, context)


def remove(catalog: Catalog, name: str, shown: list[Disposal], context: Context) -> list[Disposal]:
    """Return what was deleted. Another project keeps what it has too."""
    target, store, prepared = catalog.get(name), context.store, {}
    with deciding(store):
        context.histories.refresh()
        id = _refuse_if_needed(catalog, name, context)
        found, agreed = _disposals(catalog, name, context), {each.entry.tag for each in shown}
        if isinstance(target, Adapter):
            context.histories[target.name].add(Removed(id=id))
        if not id:
            (catalog.folder / target.file).unlink()
            rest = [
                {k: v for k, v in each.items() if k != target.name}
                for each in (catalog.models, catalog.adapters)
            ]
            catalog = replace(catalog, models=rest[0], adapters=rest[1])  # type: ignore[arg-type]
        for key, model in Lock.of(catalog.folder).models.items():
            if id and (release := model.adapters.get(target.name)):
                others = {"others": tuple(each for each in release.others if each.id != id)}
                changed = {target.name: release.model_copy(update=others)}
                prepared[key] = model.with_adapters(model.adapters | changed)
        record(catalog, prepared, context)
        gone = [each.entry.tag for each in found]
        register_project(store, catalog.folder, context.histories.project, (), (), without=gone)
        dispose(done := [d for d in found if d.action == "delete" and d.entry.tag in agreed])
    return done


def _refuse_if_needed(catalog: Catalog, name: str, context: Context) -> str | None:
    """Return the id of the version, if `name` has one."""
    target, id = catalog.get(name), None
    number = target.version if isinstance(target, Adapter) else None
    if number is not None:
        history = history_of(target.name, context)
        id = history.get(number).id
        if id in history.traffic.shares or id in (published_shares(history, context) or ()):
            raise OkazuError(f"{name} gets requests. Promote another version first.")
        if id == history.newest:
            raise OkazuError(
                f"{target.file} gives {name}, so a start would make it again. First make the next "
                f"version, or run `okazu remove {target.name}`."
            )
    if children := catalog.children_of(target.name):
        names = ", ".join(child.name for child in children)
        raise OkazuError(f"{target.name} is the base of {names}. Remove those first.")
    merged = {model.name: model.merged for model in catalog.merges_of(target.name) if model.merged}
    if merges := [
        k for k, m in merged.items() if m.name == target.name and number in (None, m.version)
    ]:
        raise OkazuError(f"{name} is merged into {', '.join(merges)}. Remove those first.")
    return id


def _disposals(catalog: Catalog, name: str, context: Context) -> list[Disposal]:
    """Projects share the store, so a name alone does not make an entry this one's."""
    target, store = catalog.get(name), context.store
    history = history_of(target.name, context)
    if isinstance(target, Adapter) and target.version is not None:
        own, versions = set(), [history.get(target.version)]
    else:
        own = {t for use in projects(store) if use.folder == str(catalog.folder) for t in use.tags}
        versions = history.in_order()
    own |= {entry.tag for version in versions if (entry := store.find(version.weights))}
    runs, named = {run.tag for run in context.histories.runs(target.name)}, set[str]()
    for entry in (each for suffix in _SUFFIXES for each in store.versions(target.name + suffix)):
        is_derived = entry.manifest.kind == "form" or entry.tag in runs
        if entry.tag in own or (is_derived and entry.manifest.parent in named):
            named.add(entry.tag)
    found = disposals(catalog, context, named) if named else []
    if any(disposal.reason == IN_SERVICE for disposal in found):
        live = (
            f", or run `okazu live remove {target.name}`" if target.name in catalog.adapters else ""
        )
        raise OkazuError(f"A running server is using {name}. First stop it{live}.")
    return found
