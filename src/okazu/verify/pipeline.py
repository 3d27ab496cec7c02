"""Verify models and adapters: each engine in turn, then the reference once for them all."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.declarations import split_version
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context, open_context
from okazu.prepare.pipeline import prepare_with
from okazu.prepare.provenance import recorded_base
from okazu.prepare.resolve import weights_of
from okazu.progress import warn
from okazu.records.reading import read_texts
from okazu.runner.runner import Runner
from okazu.settings import Settings
from okazu.store.entries import Entry
from okazu.store.evidence import Evidence, Run
from okazu.store.lock import Lock, LockedModel
from okazu.verify.asking import ANSWER_TOKENS, Asking, asking_of, lone_runner, started
from okazu.verify.limits import default_limits
from okazu.verify.measures import NO_ENCODER, SCALES
from okazu.verify.observations import Observation, Observer
from okazu.verify.pooling import judge_pooler
from okazu.verify.questions import SHOWN, Question, adapter_questions, general_questions
from okazu.verify.reference import Measured, Reference
from okazu.verify.scoring import scoring_of
from okazu.verify.subjects import DEFAULT_TEXT, checked_file, engine_version, keep_evidence
from okazu.verify.verdicts import Findings, judge_adapter, judge_model


@dataclass
class _Target:
    model: Model
    text: str | None = None
    """What to measure the model itself on, if that is asked for."""
    adapters: dict[str, Asking] = field(default_factory=dict)
    """By name, and once the model is prepared, by version, as in `router@2`."""
    questions: dict[str, list[Question]] = field(default_factory=dict)
    seen: dict[str | None, Observation] = field(default_factory=dict)


def verify(catalog: Catalog, names: Sequence[str], settings: Settings) -> list[Run]:
    """A model stands for itself and its adapters; an adapter, for it on each prepared variant."""
    targets, runs = _targets(catalog, names or list(catalog.models), settings), list[Run]()
    with open_context(catalog.folder, settings) as context:
        context.want(names)
        locked = prepare_with(catalog, [target.model for target in targets], context).models
        context.jobs.close()
        for target in targets:
            model = locked[target.model.name]
            target.adapters = dict(_by_version(catalog, target, model, context))
            locked[target.model.name] = model.with_only(target.adapters)
        for _, lineage in groupby(targets, lambda target: target.model.root):
            runs += _Lineage(catalog, list(lineage), locked, context).proofs()
    proven = {part for run in runs for part in (run.evidence.name, run.evidence.adapter)}
    for name in (name for name in names if name.lower().partition("@")[0] not in proven):
        raise OkazuError(f"{name} is not served, so it cannot be verified. See the warning above.")
    return sorted(runs, key=lambda run: list(catalog.models).index(run.evidence.model))


def _targets(catalog: Catalog, names: Sequence[str], settings: Settings) -> list[_Target]:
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
                behaviour = adapter.behaviour.over(model.behaviour)
                questions = target.questions[adapter.name] = adapter_questions(catalog, adapter)
                with about(adapter.file):
                    scoring = scoring_of(catalog, adapter, questions, settings)
                target.adapters[key] = asking_of(adapter, behaviour, questions, scoring)
    return sorted(targets.values(), key=lambda target: target.model.root)


def _by_version(
    catalog: Catalog, target: _Target, locked: LockedModel, context: Context
) -> Iterator[tuple[str, Asking]]:
    """A bare name stands for its newest version, and for those that get requests."""
    for key, asking in target.adapters.items():
        name, number = split_version(key)
        if release := locked.adapters.get(name):
            history = context.histories[name]
            adapter, questions = catalog.adapters[name], target.questions[name]
            scoring = asking.scoring
            if not locked.encoder and any(each.has_images for each in questions):
                warn(f"{target.model.name} reads no images, so {name} is verified on text alone.")
                questions = [each for each in questions if not each.has_images]
                questions = questions or general_questions()
                scoring = scoring_of(catalog, adapter, questions, context.settings)
            in_use = [each.number for each in history.in_order() if each.id in history.in_use]
            for each in in_use if number is None else [number]:
                with about(name):
                    version = release.get(each)
                own = (version.behaviour or Behaviour()).over(locked.behaviour)
                yield f"{name}@{each}", asking_of(adapter, own, questions, scoring)


def _text(catalog: Catalog, model: Model) -> str:
    with about(model.file):
        texts = read_texts(checked_file(catalog, model) or DEFAULT_TEXT)
    return "\n\n".join(
        each if isinstance(each, str) else "\n".join(m.text for m in each.messages)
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
        self._catalog, self._targets = catalog, targets
        self._locked, self._context = locked, context
        self._base = catalog.models[targets[0].model.root]
        self._root = context.store.whole(weights_of(catalog, self._base.name, context))
        self._reference = Reference(self._root, self._base.options, context)

    def proofs(self) -> Iterator[Run]:
        for target in self._targets:
            if self._root.model.pooler:
                yield self._judge_pooler(target)
            else:
                self._observe(target)
        for name in dict.fromkeys(name for target in self._targets for name in target.seen):
            targets = [target for target in self._targets if name in target.seen]
            for target, measured in zip(targets, self._measure(name, targets), strict=True):
                yield self._judge(target, name, measured)
        self._reference.close()

    def _observe(self, target: _Target) -> None:
        locked = self._locked[target.model.name]
        if target.text is not None or target.adapters.keys() & locked.adapters.keys():
            with about(target.model.file):
                target.seen = asyncio.run(self._observed(target))

    async def _observed(self, target: _Target) -> dict[str | None, Observation]:
        async with started(self._runner(target)) as supervisor:
            releases, store = self._locked[target.model.name].adapters, self._context.store
            imported = {key: store.get(r.stable.weights.tag).path for key, r in releases.items()}
            observer = Observer(supervisor, self._reference, imported)
            general = Asking(general_questions())
            return await observer.observe(target.text, target.adapters, general)

    def _judge_pooler(self, target: _Target) -> Run:
        model, runner = target.model, self._runner(target)
        with about(model.file):
            text, declared = target.text or "", model.declared.verify
            findings = judge_pooler(runner, self._root, text, declared, self._context)
        return self._saved(model, None, findings)

    def _runner(self, target: _Target) -> Runner:
        return lone_runner(target.model.name, self._locked[target.model.name], self._context)

    def _measure(self, name: str | None, targets: list[_Target]) -> Sequence[Measured | None]:
        locked = self._locked[targets[0].model.name]
        adapter = (
            self._context.store.get(locked.adapters[name].stable.weights.tag) if name else None
        )
        if adapter.adapter.format == "gguf" if adapter else self._root.model.quantized:
            return [None] * len(targets)
        title, seen = name or self._base.name, [target.seen[name] for target in targets]
        pictures = [each.picture for each in seen if each.picture]
        of_pictures = iter(self._measured(title, adapter, pictures, 0) if pictures else ())
        return [
            replace(measured, picture=next(of_pictures)) if each.picture else measured
            for each, measured in zip(
                seen, self._measured(title, adapter, seen, SHOWN), strict=True
            )
        ]

    def _measured(
        self, title: str, adapter: Entry | None, seen: list[Observation], answered: int
    ) -> list[Measured]:
        served = [
            (passage, scores, each.views[index] if passage.pictures else None)
            for each in seen
            for index, (passage, scores) in enumerate(zip(each.passages, each.scores, strict=True))
        ]
        shown = [list(zip(each.prompts, each.views, strict=True))[:answered] for each in seen]
        prompts = {repr(prompt): prompt for each in shown for prompt in each}
        scales = list(SCALES if seen[0].base_scores else (1,))
        if any(view for _, _, view in served):  # Each scale takes the encoder again.
            scales = [scale for scale in scales if scale in (0, 0.5, 1, 2)]
        scales += [NO_ENCODER] if any(each.adapts_encoder for each in seen) else []
        whole = self._reference.measure(
            title, adapter, scales, served, list(prompts.values()), ANSWER_TOKENS
        )
        scores, answers = iter(whole.scores), dict(zip(prompts, whole.answers, strict=True))
        return [
            Measured(list(islice(scores, len(each.passages))), [answers[repr(p)] for p in own])
            for each, own in zip(seen, shown, strict=True)
        ]

    def _judge(self, target: _Target, key: str | None, measured: Measured | None) -> Run:
        model, context = target.model, self._context
        locked, seen = self._locked[model.name], target.seen[key]
        usual = default_limits(context.store.get(locked.served.tag).model.weight_type)
        if not key:
            return self._saved(
                model, None, judge_model(seen, measured, model.declared.verify, usual)
            )
        facts = context.store.get(locked.adapters[key].stable.served.tag).adapter
        base = recorded_base(facts.trained_on, self._base, self._root, context)
        declared = self._catalog.adapters[split_version(key)[0]].declared.verify
        return self._saved(model, key, judge_adapter(seen, measured, declared, usual, base))

    def _saved(self, model: Model, key: str | None, findings: Findings) -> Run:
        locked, context = self._locked[model.name], self._context
        name, version = (
            (split_version(key)[0], locked.adapters[key].stable) if key else (None, None)
        )
        evidence = Evidence(
            model=model.name,
            adapter=name,
            version=version and version.number,
            failures=findings.failures,
            engine=locked.engine,
            engine_version=engine_version(locked, context),
            figures={
                "size": context.store.get((version or locked).served.tag).size,
                **findings.figures,
            },
            checks=findings.checks,
            samples=findings.samples,
        )
        return keep_evidence(self._catalog, locked, version, evidence, context)
