"""What identifies the evidence of a prepared model, or of an adapter on it."""

from pathlib import Path

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.engines.table import ENGINES
from okazu.prepare.context import Context
from okazu.store.digests import digest_of
from okazu.store.evidence import Subject, find_evidence
from okazu.store.lock import EvidenceLink, LockedAdapter, LockedModel

DEFAULT_TEXT = Path(__file__).with_name("text.txt")
# Raise it when the method or a default threshold changes.
_METHOD = 1


def checked_file(catalog: Catalog, declared: Model | Adapter) -> Path | None:
    """A model's text, or an adapter's examples."""
    if isinstance(declared, Adapter):
        examples = declared.declared.verify.examples
        return catalog.path(declared.file, examples) if examples else None
    for model in (declared, catalog.models[declared.root]):
        if model.declared.verify.text:
            return catalog.path(model.file, model.declared.verify.text)
    return DEFAULT_TEXT


def engine_version(locked: LockedModel, context: Context) -> str:
    return ENGINES[locked.engine].version(context.settings, context.target)


def subject_of(
    catalog: Catalog,
    model: Model,
    locked: LockedModel,
    used: tuple[Adapter, LockedAdapter] | None,
    context: Context,
) -> Subject:
    """`used` is an adapter, with one of its versions."""
    declared, version = used or (model, None)
    file = checked_file(catalog, declared)
    limits = declared.declared.verify.model_dump(
        exclude={"text", "examples"}, exclude_defaults=True
    )
    template = (version and version.chat_template) or locked.options.chat_template
    checks = [_METHOD, limits, file and file.is_file() and context.digest(file), template]
    behaviour = (version.behaviour or Behaviour()).over(model.behaviour) if version else None
    if behaviour and (behaviour.system or behaviour.template):
        checks += [behaviour.system, behaviour.template]
    options = locked.options.model_dump(include={"dtype", "engine_args"})
    forms = [_version(locked.served), version and _version(version.served)]
    serving = [locked.engine, engine_version(locked, context), options, forms]
    versions = _version(locked.tag), _version(version.tag) if version else ""
    return Subject(*versions, digest_of(checks), digest_of(serving))


def with_evidence(
    catalog: Catalog, model: Model, locked: LockedModel, context: Context
) -> LockedModel:
    def link(name: str, used: tuple[Adapter, LockedAdapter] | None) -> dict[str, object]:
        found = find_evidence(
            context.store, name, subject_of(catalog, model, locked, used, context)
        )
        return {"evidence": EvidenceLink(tag=found.tag, as_served=found.as_served)} if found else {}

    def linked(name: str, version: LockedAdapter) -> LockedAdapter:
        if name not in catalog.adapters:
            return version
        others = tuple(linked(name, each) for each in version.others or ()) or None
        found = link(name, (catalog.adapters[name], version))
        return version.model_copy(update={"others": others, **found})

    adapters = {name: linked(name, each) for name, each in locked.adapters.items()}
    return locked.model_copy(update={"adapters": adapters, **link(model.name, None)})


def _version(tag: str) -> str:
    return tag.partition(":")[2]
