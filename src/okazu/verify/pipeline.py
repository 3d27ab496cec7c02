"""Verify models and adapters: each engine in turn, then the reference once for them all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import split_version
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context, open_context
from okazu.prepare.pipeline import prepare
from okazu.prepare.provenance import recorded_base
from okazu.prepare.resolve import weights_of
from okazu.records.reading import read_texts
from okazu.runner.supervisor import Supervisor
from okazu.settings import Settings
from okazu.store.entries import Entry
from okazu.store.evidence import Evidence, Found, save_evidence
from okazu.store.history import History, record_scores
from okazu.store.lock import Lock, LockedAdapter, LockedModel
from okazu.verify.asking import ANSWER_TOKENS, Asking, asking_of, lone_supervisor
from okazu.verify.limits import default_limits
from okazu.verify.measures import SCALES
from okazu.verify.observations import Observation, Observer
from okazu.verify.pooling import judge_pooler
from okazu.verify.questions import SHOWN, general_questions
from okazu.verify.reference import Measured, Reference
from okazu.verify.subjects import DEFAULT_TEXT, checked_file, engine_version, subject_of
from okazu.verify.verdicts import Findings, judge_adapter, judge_model


@dataclass
class _Target:
    model: Model
    text: str | None = None
    """What to measure the model itself on, if that is asked for."""
    adapters: dict[str, Asking] = field(default_factory=dict)
    """By name, and once the model is prepared, by version, as in `router@2`."""
    seen: dict[str | None, Observation] = field(default_factory=dict)


def verify(catalog: Catalog, names: Sequence[str], settings: Settings) -> list[Found]:
    """A model stands for itself and its adapters; an adapter, for it on each prepared variant."""
    targets = _targets(catalog, names or list(catalog.models))
    locked = prepare(catalog, [target.model for target in targets], settings).models
    found: list[Found] = []
    for target in targets:
        model = locked[target.model.name]
        target.adapters = dict(_by_version(catalog, target, model))
        locked[target.model.name] = model.with_only(target.adapters)
    with open_context(catalog.folder, settings) as context:
        for _, lineage in groupby(targets, lambda target: target.model.root):
            found += _Lineage(catalog, list(lineage), locked, context).proofs()
    proven = {part for each in found for part in (each.evidence.name, each.evidence.adapter)}
    for name in (name for name in names if name.lower().partition("@")[0] not in proven):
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
                key = (
                    adapter.name if adapter.version is None else f"{adapter.name}@{adapter.version}"
                )
                target.adapters[key] = asking_of(
                    catalog, adapter, adapter.behaviour.over(model.behaviour)
                )
    return sorted(targets.values(), key=lambda target: target.model.root)


def _by_version(
    catalog: Catalog, target: _Target, locked: LockedModel
) -> Iterator[tuple[str, Asking]]:
    """A bare name stands for its newest version, and for those that get requests."""
    for key, asking in target.adapters.items():
        name, number = split_version(key)
        if adapter := locked.adapters.get(name):
            history = History.of(catalog.folder, name)
            for each in sorted(history.in_use) if number is None else [number]:
                with about(name):
                    own = (adapter.serving(each).behaviour or Behaviour()).over(locked.behaviour)
                is_newest = each == history.newest
                yield (
                    f"{name}@{each}",
                    asking if is_newest else asking_of(catalog, catalog.adapters[name], own),
                )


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
        self._root = context.store.whole(weights_of(catalog, self._base.name, context))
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
                yield self._judge(target, name, measured)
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
        return lone_supervisor(target.model.name, self._locked[target.model.name], self._context)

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

    def _judge(self, target: _Target, key: str | None, measured: Measured | None) -> Found:
        model, context = target.model, self._context
        locked = self._locked[model.name]
        entry = context.store.get(locked.served)
        usual = default_limits(entry.model.weight_type)
        findings: Findings
        used = None
        if key:
            used = self._catalog.adapters[split_version(key)[0]], locked.adapters[key]
            entry = context.store.get(used[1].served)
            recorded = recorded_base(entry.adapter.trained_on, self._base, self._root, context)
            seen, declared = target.seen[key], used[0].declared.verify
            findings = judge_adapter(seen, measured, declared, usual, recorded)
        else:
            findings = judge_model(target.seen[None], measured, model.declared.verify, usual)
        return self._saved(model, used, findings, entry)

    def _saved(
        self,
        model: Model,
        used: tuple[Adapter, LockedAdapter] | None,
        findings: Findings,
        entry: Entry,
    ) -> Found:
        locked, context = self._locked[model.name], self._context
        evidence = Evidence(
            model=model.name,
            adapter=used[0].name if used else None,
            version=used[1].number if used else None,
            failures=findings.failures,
            engine=locked.engine,
            engine_version=engine_version(locked, context),
            figures={"size": entry.size, **findings.figures},
            checks=findings.checks,
            samples=findings.samples,
        )
        if used and "pass_rate" in findings.figures:
            score = {f"examples on {model.name}": findings.figures["pass_rate"]}
            record_scores(self._catalog.folder, used[0].name, used[1].number, score, context.store)
        subject = subject_of(self._catalog, model, locked, used, context)
        return save_evidence(context.store, subject, evidence, entry)
