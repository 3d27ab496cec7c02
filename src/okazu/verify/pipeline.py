"""Verify models and adapters: each engine in turn, then the reference once for them all."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context, open_context
from okazu.prepare.pipeline import prepare
from okazu.prepare.provenance import recorded_base
from okazu.records.reading import as_served, read_texts
from okazu.runner.plan import plan_models
from okazu.runner.supervisor import Supervisor
from okazu.settings import Settings
from okazu.store.entries import Entry
from okazu.store.evidence import Evidence, Found, save_evidence
from okazu.store.lock import Lock, LockedModel
from okazu.verify.limits import default_limits
from okazu.verify.measures import SCALES
from okazu.verify.observations import ANSWER_TOKENS, Asking, Observation, Observer
from okazu.verify.pooling import judge_pooler
from okazu.verify.questions import SHOWN, adapter_questions, general_questions
from okazu.verify.reference import Measured, Reference
from okazu.verify.subjects import DEFAULT_TEXT, checked_file, engine_version, subject_of
from okazu.verify.verdicts import Findings, judge_adapter, judge_model

_LONG_ANSWER = 512


@dataclass
class _Target:
    model: Model
    text: str | None = None
    """What to measure the model itself on, if that is asked for."""
    adapters: dict[str, Asking] = field(default_factory=dict)
    seen: dict[str | None, Observation] = field(default_factory=dict)


def verify(catalog: Catalog, names: Sequence[str], settings: Settings) -> list[Found]:
    """A model stands for itself and its adapters; an adapter, for it on each prepared variant."""
    targets = _targets(catalog, names or list(catalog.models))
    locked = prepare(catalog, [target.model for target in targets], settings).models
    found: list[Found] = []
    with open_context(catalog.folder, settings) as context:
        for _, lineage in groupby(targets, lambda target: target.model.root):
            found += _Lineage(catalog, list(lineage), locked, context).proofs()
    proven = {part for each in found for part in (each.evidence.name, each.evidence.adapter)}
    for name in (name for name in names if name.lower() not in proven):
        raise OkazuError(f"{name} is not served, so it cannot be verified. See the warning above.")
    return sorted(found, key=lambda each: list(catalog.models).index(each.evidence.model))


def _targets(catalog: Catalog, names: Sequence[str]) -> list[_Target]:
    """It reads every file of examples, so that a bad one is reported before any long work."""
    targets: dict[str, _Target] = {}
    prepared = Lock.of(catalog.folder).models
    if not names:
        catalog.select(names)  # It says how to declare a model.
    for name in names:
        *_, last = parts = [catalog.get(part) for part in name.split(":", 1)]
        models = [each for each in parts if isinstance(each, Model)]
        adapters = [last] if isinstance(last, Adapter) else catalog.adapters_of(last)
        if len(parts) > 1 and (len(models) != 1 or last is models[0] or last.root != parts[0].root):
            raise OkazuError(f"{name} is not a model with one of its adapters. See `okazu list`.")
        for model in models or [
            each
            for each in catalog.models.values()
            if each.name == last.declared.base or (each.root == last.root and each.name in prepared)
        ]:
            target = targets.setdefault(model.name, _Target(model))
            if model is last:
                target.text = _text(catalog, model)
            for adapter in adapters:
                target.adapters[adapter.name] = _asking(
                    catalog, adapter, adapter.behaviour.over(model.behaviour)
                )
    return sorted(targets.values(), key=lambda target: target.model.root)


def _asking(catalog: Catalog, adapter: Adapter, behaviour: Behaviour) -> Asking:
    checks, train = adapter.declared.verify, adapter.declared.train
    as_chat = (not train or train.chat) if checks.chat is None else checks.chat
    length = checks.max_tokens or (_LONG_ANSWER if checks.match == "contains" else None)
    as_chat = as_chat and not behaviour.template
    questions = [
        replace(each, messages=as_served(each.messages, behaviour))
        for each in adapter_questions(catalog, adapter)
    ]
    return Asking(questions, as_chat, length)


def _text(catalog: Catalog, model: Model) -> str:
    with about(model.file):
        texts = read_texts(checked_file(catalog, model) or DEFAULT_TEXT)
    return "\n\n".join(
        each if isinstance(each, str) else "\n".join(m.content for m in each.messages)
        for each in texts
    )


class _Lineage:
    def __init__(
        self,
        catalog: Catalog,
        targets: list[_Target],
        locked: dict[str, LockedModel],
        context: Context,
    ) -> None:
        self._catalog, self._targets, self._locked, self._context = (
            catalog,
            targets,
            locked,
            context,
        )
        self._base = catalog.models[targets[0].model.root]
        self._root = context.store.get(locked[targets[0].model.name].root)
        self._reference = Reference(self._root, self._base.options.trust_remote_code, context)

    def proofs(self) -> Iterator[Found]:
        for target in self._targets:
            if self._root.model.pooler:
                yield self._judge_pooler(target)
            else:
                self._observe(target)
        for name in dict.fromkeys(name for target in self._targets for name in target.seen):
            targets = [target for target in self._targets if name in target.seen]
            for target, measured in zip(targets, self._measure(name, targets), strict=True):
                yield self._judge(target, self._catalog.adapters[name] if name else None, measured)
        self._context.jobs.close()

    def _observe(self, target: _Target) -> None:
        locked = self._locked[target.model.name]
        if target.text is not None or target.adapters.keys() & locked.adapters.keys():
            observer = Observer(self._supervisor(target), self._reference)
            with about(target.model.file):
                general = Asking(general_questions())
                target.seen = observer.observe(target.text, target.adapters, general)

    def _judge_pooler(self, target: _Target) -> Found:
        model, supervisor, context = target.model, self._supervisor(target), self._context
        with about(model.file):
            text, declared = target.text or "", model.declared.verify
            findings = judge_pooler(supervisor, self._root, text, declared, context)
        return self._saved(
            model, None, findings, context.store.get(self._locked[model.name].served)
        )

    def _supervisor(self, target: _Target) -> Supervisor:
        locked, context = self._locked[target.model.name], self._context
        settings = context.settings.model_copy(
            update={"max_resident": sys.maxsize, "admin_key": ()}
        )
        alone = {target.model.name: locked}
        [plan] = plan_models(alone, context.store, settings, context.hardware).values()
        program = ENGINES[plan.engine].install(settings, context.hardware)
        # An adapter with no effect is measured like any other, and fails a check.
        return Supervisor(plan, program, settings, probing=False)

    def _measure(self, name: str | None, targets: list[_Target]) -> Sequence[Measured | None]:
        locked = self._locked[targets[0].model.name]
        adapter = self._context.store.get(locked.adapters[name].tag) if name else None
        if adapter.adapter.format == "gguf" if adapter else self._root.model.quantized:
            return [None] * len(targets)
        seen = [target.seen[name] for target in targets]
        served = [pair for each in seen for pair in zip(each.passages, each.scores, strict=True)]
        prompts = list(dict.fromkeys(tuple(p) for each in seen for p in each.prompts[:SHOWN]))
        scales = SCALES if adapter else (1,)
        whole = self._reference.measure(
            name or self._base.name, adapter, scales, served, prompts, ANSWER_TOKENS
        )
        scores, answers = iter(whole.scores), dict(zip(prompts, whole.answers, strict=True))
        return [
            Measured(
                list(islice(scores, len(each.passages))),
                [answers[tuple(prompt)] for prompt in each.prompts[:SHOWN]],
            )
            for each in seen
        ]

    def _judge(self, target: _Target, adapter: Adapter | None, measured: Measured | None) -> Found:
        model, context = target.model, self._context
        locked = self._locked[model.name]
        entry = context.store.get(locked.served)
        usual = default_limits(entry.model.weight_type)
        findings: Findings
        if adapter:
            entry = context.store.get(locked.adapters[adapter.name].served)
            recorded = recorded_base(entry.adapter.trained_on, self._base, self._root, context)
            seen, declared = target.seen[adapter.name], adapter.declared.verify
            findings = judge_adapter(seen, measured, declared, usual, recorded)
        else:
            findings = judge_model(target.seen[None], measured, model.declared.verify, usual)
        return self._saved(model, adapter, findings, entry)

    def _saved(
        self, model: Model, adapter: Adapter | None, findings: Findings, entry: Entry
    ) -> Found:
        locked, context = self._locked[model.name], self._context
        evidence = Evidence(
            model=model.name,
            adapter=adapter.name if adapter else None,
            engine=locked.engine,
            engine_version=engine_version(locked, context),
            figures={"size": entry.size, **findings.figures},
            checks=findings.checks,
            samples=findings.samples,
        )
        subject = subject_of(self._catalog, model, locked, adapter, context)
        return save_evidence(context.store, subject, evidence, entry)
