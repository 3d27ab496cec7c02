"""Which measures suit some examples, and what each makes of two sides' answers."""

import inspect
import math
import numbers
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog
from okazu.catalog.sections import AdapterChecks
from okazu.errors import OkazuError
from okazu.settings import Settings
from okazu.verify.judge import Judge
from okazu.verify.questions import Question, is_free_text, matches, without_thought
from okazu.verify.scores import Score, Unit, score
from okazu.verify.subjects import function_file, rubric_file

BY_TEXT = ("exact", "contains")
Pair = tuple[float, float]


@dataclass(frozen=True)
class Answers:
    name: str
    texts: Sequence[str] = ()
    losses: Sequence[float] = ()
    """Of each expected answer, in bits for each of its bytes."""
    probabilities: Sequence[float] = ()
    """Of each answer, if they are labels."""
    id: str | None = None
    """Of the adapter's version."""


class Measured(NamedTuple):
    score: Score
    pairs: Sequence[Pair | None]


@dataclass(frozen=True)
class Scoring:
    measures: tuple[str, ...] = ("exact",)
    """The first also judges each case."""
    is_default: bool = True
    function: Callable[..., object] | None = field(default=None, compare=False)
    judge: Judge | None = field(default=None, compare=False)

    @property
    def needs_losses(self) -> bool:
        return "loss" in self.measures

    def measure(
        self, questions: Sequence[Question], first: Answers, second: Answers
    ) -> list[Measured]:
        return [self._measured(name, questions, first, second) for name in self.measures]

    def values(self, name: str, questions: Sequence[Question], side: Answers) -> list[float]:
        """For any measure but the judge, which takes two sides at once. A pass is a bool."""
        if name == "loss":
            return list(side.losses)
        cases = list(zip(questions, side.texts, strict=True))
        if name in BY_TEXT:
            return [matches(text, each.expected or "", name) for each, text in cases]
        if name == "overlap":
            return [overlap(text, each.expected or "") for each, text in cases]
        return [self._called(name, *case) for case in cases]

    def _measured(
        self, name: str, questions: Sequence[Question], first: Answers, second: Answers
    ) -> Measured:
        if name == "judge":
            assert self.judge
            judged, blind = self.judge.wins(questions, first.texts, second.texts)
            return Measured(score(name, list(filter(None, judged)), "wins", blind), judged)
        a, b = (self.values(name, questions, side) for side in (first, second))
        units: dict[str, Unit] = {"loss": "bits", "overlap": "share"}
        unit = "passes" if are_passes([*a, *b]) else units.get(name, "number")
        pairs = list(zip(a, b, strict=True))
        return Measured(score(name, pairs, unit), pairs)

    def _called(self, name: str, question: Question, answer: str) -> float:
        assert self.function
        wants_prompt = "prompt" in inspect.signature(self.function).parameters
        more = {"prompt": question.messages[-1].text} if wants_prompt else {}
        try:
            value = self.function(answer, question.expected, **more)
        except Exception as error:
            raise OkazuError(f"{question.place}: {name} raised {error!r}. Correct it.") from None
        if isinstance(value, bool | np.bool_):
            return bool(value)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise OkazuError(
                f"{question.place}: {name} gave {value!r:.50}. Return true or false, or a number "
                "that is higher for a better answer."
            )
        return float(value)


def are_passes(values: Sequence[float]) -> bool:
    return all(isinstance(each, bool) for each in values)


def overlap(answer: str, expected: str) -> float:
    """chrF, which counts shared runs of characters, and so needs no rules for a language."""
    from sacrebleu.metrics.chrf import CHRF

    answer, expected = map(without_thought, (answer, expected))
    return float(CHRF().sentence_score(answer, [expected]).score) / 100


def default_scoring(
    questions: Sequence[Question], behaviour: Behaviour, checks: AdapterChecks
) -> Scoring:
    """Whoever has declared a pass rate counts on answers that pass or fail."""
    is_exact = behaviour.labels or "min_pass_rate" in checks.model_fields_set
    return Scoring() if is_exact or not is_free_text(questions) else Scoring(("overlap", "loss"))


def scoring_of(
    catalog: Catalog,
    adapter: Adapter | None,
    questions: Sequence[Question],
    settings: Settings,
    match: str | None = None,
) -> Scoring:
    """`match` is from the command line, and goes before the adapter's."""
    checks = adapter.declared.verify if adapter else AdapterChecks()
    if not (name := match or checks.match or (checks.judge and "judge")):
        return default_scoring(questions, adapter.behaviour if adapter else Behaviour(), checks)
    if name == "judge":
        if not checks.judge:
            raise OkazuError(
                "no judge is named. In the adapter's declaration, add to verify: "
                "`judge: {url: URL, model: MODEL}`."
            )
        rubric = rubric_file(catalog, checks)
        return Scoring((name,), False, judge=Judge(checks.judge, rubric, settings.judge_key))
    file = function_file(catalog, name, from_here=bool(match))
    return Scoring((name,), False, _function(file, name) if file else None)


def _function(file: Path, reference: str) -> Callable[..., object]:
    sys.path.append(str(file.parent))
    try:
        function: Callable[..., object] = runpy.run_path(str(file))[reference.rpartition(":")[2]]
        inspect.signature(function).bind_partial("answer", "expected")
    except Exception as error:
        raise OkazuError(
            f"{reference} does not load ({error!r}). Write it as `def NAME(answer, expected)`."
        ) from None
    return function
