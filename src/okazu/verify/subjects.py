"""What identifies the evidence of a prepared model, or of an adapter on it."""

import time
from contextlib import suppress
from pathlib import Path

from okazu.catalog.behaviour import Behaviour, file_among
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.catalog.sections import AdapterChecks
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.prepare.data import example_images
from okazu.prepare.inputs import examples_of
from okazu.store.digests import digest_of
from okazu.store.evidence import Evidence, Run, Subject, best_run, save_run
from okazu.store.histories import deciding, verified
from okazu.store.lock import LockedModel
from okazu.store.release import LockedVersion

DEFAULT_TEXT = Path(__file__).with_name("text.txt")
# Raise it when the method or a default threshold changes.
_METHOD = 1


def checked_file(catalog: Catalog, declared: Model | Adapter) -> Path | None:
    """A model's text, or an adapter's examples."""
    if isinstance(declared, Adapter):
        return examples_of(catalog, declared)
    for model in (declared, catalog.models[declared.root]):
        if model.declared.verify.text:
            return catalog.path(model.file, model.declared.verify.text)
    return DEFAULT_TEXT


def function_file(catalog: Catalog, match: str | None, *, from_here: bool = False) -> Path | None:
    if not match or ":" not in match:
        return None
    folders = (Path.cwd(),) * from_here + (catalog.folder / "adapters", catalog.folder)
    return file_among(match.rpartition(":")[0], folders)


def rubric_file(catalog: Catalog, checks: AdapterChecks) -> Path | None:
    rubric = checks.judge.rubric.strip() if checks.judge else ""
    is_named = rubric.lower().endswith((".md", ".txt")) and "\n" not in rubric
    return file_among(rubric, (catalog.folder / "adapters", catalog.folder)) if is_named else None


def engine_version(locked: LockedModel, context: Context) -> str:
    return ENGINES[locked.engine].version(context.settings, context.target)


def subject_of(
    catalog: Catalog,
    model: Model,
    locked: LockedModel,
    adapter: str | None,
    version: LockedVersion | None,
    context: Context,
) -> Subject | None:
    """None if the store lacks these very weights."""
    refs = [locked.weights, locked.served, *((version.weights, version.served) if version else ())]
    if len(entries := list(filter(None, map(context.store.find, refs)))) < len(refs):
        return None
    declared = catalog.adapters[adapter] if adapter else model
    file, engine = checked_file(catalog, declared), ENGINES[locked.engine]
    limits = declared.declared.verify.model_dump(
        exclude={"text", "examples"}, exclude_defaults=True
    )
    template = (version and version.chat_template) or locked.options.chat_template
    checks = [_METHOD, limits, file and file.is_file() and context.digest(file), template]
    behaviour = (version.behaviour or Behaviour()).over(model.behaviour) if version else None
    if behaviour and (behaviour.system or behaviour.template):
        checks += [behaviour.system, behaviour.template]
    if behaviour and (behaviour.labels or behaviour.answer_schema):
        checks += [behaviour.labels, behaviour.answer_schema]
    if isinstance(declared, Adapter):
        how = declared.declared.verify
        own = function_file(catalog, how.match), rubric_file(catalog, how)
        checks += [context.digest(each) for each in own if each and each.is_file()]
        with suppress(OkazuError):  # `verify` says what is wrong with them.
            checks += map(context.digest, example_images(declared, file, context) if file else ())
    options = locked.options.model_dump(include={"dtype", "engine_args"})
    if locked.encoder:
        options["images"] = locked.encoder.tag.partition(":")[2], locked.options.image_size
    forms = [entries[1].version, version and entries[3].version]
    program = engine.own_program(context.settings)
    return Subject(
        model=entries[0].identity,
        adapter=version.id if version else "",
        digests=digest_of([entry.digest for entry in entries[::2]]),
        checks=digest_of(checks),
        serving=digest_of([locked.engine, engine_version(locked, context), options, forms]),
        forms=digest_of([entry.digest for entry in entries[1::2]]),
        program=context.digest(program) if program and program.is_file() else "",
        patches="" if program else engine.patches(),
    )


def keep_evidence(
    catalog: Catalog,
    locked: LockedModel,
    version: LockedVersion | None,
    evidence: Evidence,
    context: Context,
) -> Run:
    """The store gets the whole of it, and the history its outcome."""
    model, histories = catalog.models[evidence.model], context.histories
    if not (subject := subject_of(catalog, model, locked, evidence.adapter, version, context)):
        raise OkazuError(f"{evidence.name} has left the store meanwhile. Verify it again.")
    parent = context.store.get((version or locked).served.tag)
    with deciding(context.store):
        histories.refresh()
        run = save_run(context.store, subject, evidence, parent, histories.project, time.time())
        histories[evidence.adapter or model.name].add(verified(run).what)
        histories.save()
    return run


def run_on(
    catalog: Catalog,
    model: Model,
    locked: LockedModel,
    adapter: str | None,
    version: LockedVersion | None,
    context: Context,
) -> Run | None:
    runs = context.histories.runs(adapter or model.name)
    if not runs or (adapter and adapter not in catalog.adapters):
        return None
    subject = subject_of(catalog, model, locked, adapter, version, context)
    return best_run(runs, subject) if subject else None
