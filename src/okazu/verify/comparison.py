"""Ask versions, adapters or variants the same questions, each as it would be served."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context, open_context
from okazu.prepare.inputs import columns_of
from okazu.prepare.pipeline import prepare_with, recorded
from okazu.progress import warn
from okazu.records.reading import read_records, read_training_records
from okazu.runner.runner import Runner
from okazu.settings import Settings
from okazu.store.events import Scored
from okazu.store.lock import Lock
from okazu.verify.asking import Asker, Asking, Output, asking_of, lone_runner, started
from okazu.verify.confidence import confusions, confusions_text, unreviewed, unreviewed_text
from okazu.verify.questions import (
    MOST_EXAMPLES,
    Question,
    as_asked,
    as_questions,
    matches,
    with_labels,
)
from okazu.verify.scores import Case, Score, breakdown, score
from okazu.verify.subjects import checked_file


@dataclass(frozen=True)
class Side:
    model: Model
    adapter: Adapter | None


class Answers(NamedTuple):
    name: str
    id: str | None
    """Of the adapter's version."""
    texts: list[str]
    probabilities: list[float]
    """Of each, if they are labels."""


class Confidence(NamedTuple):
    confusions: list[tuple[str, str, int]]
    figures: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    examples: Path
    cases: Sequence[Case]
    total: Score
    parts: Sequence[Score]
    confidence: Mapping[int, Confidence] = field(default_factory=dict)
    """Of each side that answers with labels."""

    @property
    def confidence_rows(self) -> list[tuple[str, str, str]]:
        return [
            (self.names[side], confusions_text(each.confusions), unreviewed_text(each.figures))
            for side, each in self.confidence.items()
        ]

    @property
    def changed(self) -> list[Case]:
        """What broke, then what was mended, then what is wrong in another way."""
        cases = (c for c in self.cases if c.answers[0] != c.answers[1] and not all(c.passed))
        return sorted(cases, key=lambda case: case.passed, reverse=True)

    @property
    def is_regression(self) -> bool:
        return self.total.high < 0

    @property
    def verdict(self) -> str:
        first, second = self.names
        if self.is_regression or self.total.low > 0:
            return f"{second} is {'worse' if self.is_regression else 'better'} than {first}."
        return f"These examples show no real difference between {first} and {second}."


def compare(
    catalog: Catalog, names: tuple[str, str], file: Path | None, settings: Settings
) -> Comparison:
    sides = [side_of(catalog, name) for name in names]
    adapters = [side.adapter for side in sides[::-1] if side.adapter]
    file = file or next(filter(None, (checked_file(catalog, each) for each in adapters)), None)
    if not file:
        raise OkazuError("Neither declares verify.examples. Give --examples FILE.")
    judge = next(iter(adapters), None)
    questions = as_questions(read_records(file, columns_of(judge)))
    questions = with_labels(questions, judge.behaviour) if judge else questions
    for adapter in {each.name: each for each in adapters}.values():
        warn_of_overlap(adapter, questions)
    how = judge.declared.verify.match if judge else "exact"
    with open_context(catalog.folder, settings) as context:
        a, b = found = answers_of(catalog, sides, questions, context)
        cases = [
            Case(q, (x, y), (matches(x, q.expected or "", how), matches(y, q.expected or "", how)))
            for q, x, y in zip(questions, a.texts, b.texts, strict=True)
        ]
        total = score("all", [case.passed for case in cases])
        is_worse = total.low > 0, total.high < 0
        for index, (side, own, other) in enumerate(zip(sides, found, found[::-1], strict=True)):
            if side.adapter and own.id:
                # On two models, the difference may be the models'.
                rival = (
                    other.id if sides[0].model is sides[1].model and other.id != own.id else None
                )
                scores = {f"{file.name} on {side.model.name}": total.rates[index]}
                worse_than = {rival: is_worse[index]} if rival else {}
                context.histories[side.adapter.name].add(
                    Scored(id=own.id, scores=scores, worse_than=worse_than)
                )
        recorded(catalog, {}, context)
    sure = {
        i: _confidence(cases, i, x.probabilities) for i, x in enumerate(found) if x.probabilities
    }
    return Comparison((a.name, b.name), file, cases, total, breakdown(cases), sure)


def _confidence(cases: Sequence[Case], side: int, probabilities: Sequence[float]) -> Confidence:
    wrong = ((c.question.expected or "", c.answers[side]) for c in cases if not c.passed[side])
    right = (case.passed[side] for case in cases)
    return Confidence(confusions(wrong), unreviewed(list(zip(probabilities, right, strict=True))))


def side_of(catalog: Catalog, name: str) -> Side:
    """An adapter alone runs on the model that would serve it: a prepared one, by preference."""
    *named, last = (catalog.get(part) for part in name.split(":", 1))
    if isinstance(last, Model) and not named:
        return Side(last, None)
    if not isinstance(last, Adapter) or any(
        not isinstance(m, Model) or m.root != last.root for m in named
    ):
        raise OkazuError(f"{name} is not a model with one of its adapters. See `okazu list`.")
    locked = Lock.of(catalog.folder).models
    models = [
        m
        for m in (named or catalog.models.values())
        if isinstance(m, Model) and m.root == last.root
    ]
    ranked = max(
        models, key=lambda m: (m.name in locked, m.declared.default, m.name == last.declared.base)
    )
    return Side(ranked, last)


def answers_of(
    catalog: Catalog, sides: Sequence[Side], questions: Sequence[Question], context: Context
) -> list[Answers]:
    """Each engine starts once, and runs alone."""
    models = {side.model.name: side.model for side in sides}
    context.wanted |= {(side.adapter.name, side.adapter.version) for side in sides if side.adapter}
    locked, found = prepare_with(catalog, list(models.values()), context).models, {}
    context.jobs.close()
    for name, model in locked.items():
        askings: dict[int, tuple[str | None, Asking]] = {}
        ids: dict[int, str] = {}
        for index, adapter in ((i, s.adapter) for i, s in enumerate(sides) if s.model.name == name):
            if not adapter:
                asked = as_asked(questions, model.behaviour)
                askings[index] = (
                    None,
                    Asking(asked, not model.behaviour.template, None, model.behaviour),
                )
                continue
            if not (release := model.adapters.get(adapter.name)):
                raise OkazuError(f"{adapter.name} is not served on {name}. See the warning above.")
            with about(adapter.name):
                used = release.stable if adapter.version is None else release.get(adapter.version)
            own, ids[index] = (used.behaviour or Behaviour()).over(model.behaviour), used.id
            asking = asking_of(catalog, adapter, own, questions)
            askings[index] = f"{adapter.name}@{used.number}", asking
        keys = [key for key, _ in askings.values() if key]
        runner = lone_runner(name, model.with_only(keys), context)
        if runner.supervisors[name].model.facts.pooler:
            raise OkazuError(f"{name} generates no answers. Check it with `okazu verify`.")
        answers = asyncio.run(_asked(runner, list(askings.values())))
        for (index, (key, _)), outputs in zip(askings.items(), answers, strict=True):
            label = f"{name}:" * (len(models) > 1) + key if key else name
            sure = [each.probability for each in outputs if each.probability is not None]
            found[index] = Answers(label, ids.get(index), [each.text for each in outputs], sure)
    return [found[index] for index in range(len(sides))]


async def _asked(runner: Runner, askings: list[tuple[str | None, Asking]]) -> list[list[Output]]:
    async with started(runner) as supervisor:
        asker = Asker(supervisor)
        return [
            await asker.answers(supervisor.adapters.get(key or ""), asking)
            for key, asking in askings
        ]


def held_out_rates(catalog: Catalog, name: str, settings: Settings) -> tuple[int, dict[str, float]]:
    """The newest version, the one before it and the base, on the records that it never saw."""
    adapter, side = catalog.adapters[name], side_of(catalog, name)
    train = adapter.declared.train
    assert train
    records = read_training_records(Path(str(adapter.source)), columns_of(adapter), quiet=True)
    if (file := checked_file(catalog, adapter)) and file.is_file():
        warn_of_overlap(adapter, as_questions(read_records(file, columns_of(adapter))))
    random.Random(train.seed).shuffle(records)  # as jobs/training.py does
    questions = as_questions(records[: min(int(len(records) * train.held_out), MOST_EXAMPLES)])
    questions = with_labels(questions, adapter.behaviour)
    with open_context(catalog.folder, settings) as context:
        history, release = (
            context.histories[name],
            context.lock.models[side.model.name].adapters.get(name),
        )
        if not questions or not release:
            return 0, {}
        earlier = sorted(each.number or 0 for each in release.versions if each.id != history.newest)
        numbers = history.versions[history.newest].number, *earlier[-1:]
        sides = [Side(side.model, catalog.adapter(f"{name}@{number}")) for number in numbers]
        rates, how = {}, adapter.declared.verify.match
        for who, _, texts, _ in answers_of(
            catalog, [*sides, Side(side.model, None)], questions, context
        ):
            pairs = zip(questions, texts, strict=True)
            rates[who] = sum(matches(text, q.expected or "", how) for q, text in pairs) / len(texts)
        own = {"held_out": rates[history.label(history.newest)]}
        context.histories[name].add(Scored(id=history.newest, scores=own))
        recorded(catalog, {}, context)
    return len(questions), rates


def warn_of_overlap(adapter: Adapter, questions: Sequence[Question]) -> None:
    def key(question: Question) -> str:
        return " ".join(" ".join(m.content for m in question.messages).casefold().split())

    if adapter.declared.train and (data := Path(str(adapter.source))).is_file():
        records = read_training_records(data, columns_of(adapter), quiet=True)
        trained = set(map(key, as_questions(records)))
        if seen := [each for each in questions if key(each) in trained]:
            warn(
                f"{len(seen)} of {len(questions)} examples are also in the training data of "
                f"{adapter.name}, so its pass rate on them is too kind. "
                f"The first is at {seen[0].place}."
            )
