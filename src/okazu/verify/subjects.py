"""What identifies the evidence of a prepared model, or of an adapter on it."""

from pathlib import Path

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.engines.table import ENGINES
from okazu.prepare.context import Context
from okazu.store.digests import digest_of
from okazu.store.evidence import Subject, find_evidence
from okazu.store.lock import EvidenceLink, LockedModel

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
    catalog: Catalog, model: Model, locked: LockedModel, adapter: Adapter | None, context: Context
) -> Subject:
    declared, used = adapter or model, locked.adapters[adapter.name] if adapter else None
    file = checked_file(catalog, declared)
    limits = declared.declared.verify.model_dump(
        exclude={"text", "examples"}, exclude_defaults=True
    )
    template = (used and used.chat_template) or locked.options.chat_template
    checks = [_METHOD, limits, file and file.is_file() and context.digest(file), template]
    behaviour = adapter.behaviour.over(model.behaviour) if adapter else None
    if behaviour and (behaviour.system or behaviour.template):
        checks += [behaviour.system, behaviour.template]
    options = locked.options.model_dump(include={"dtype", "engine_args"})
    forms = [_version(locked.served), used and _version(used.served)]
    serving = [locked.engine, engine_version(locked, context), options, forms]
    versions = _version(locked.tag), _version(used.tag) if used else ""
    return Subject(*versions, digest_of(checks), digest_of(serving))


def with_evidence(
    catalog: Catalog, model: Model, locked: LockedModel, context: Context
) -> LockedModel:
    def link(name: str) -> dict[str, EvidenceLink]:
        if name not in catalog.adapters and name != model.name:
            return {}
        subject = subject_of(catalog, model, locked, catalog.adapters.get(name), context)
        found = find_evidence(context.store, name, subject)
        return {"evidence": EvidenceLink(tag=found.tag, as_served=found.as_served)} if found else {}

    adapters = {name: each.model_copy(update=link(name)) for name, each in locked.adapters.items()}
    return locked.model_copy(update={"adapters": adapters, **link(model.name)})


def _version(tag: str) -> str:
    return tag.partition(":")[2]
