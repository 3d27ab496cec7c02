"""Two versions, adapters or variants, or one and the logged answers, on the same examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from okazu.catalog.project import Adapter, Catalog
from okazu.catalog.sections import AdapterChecks
from okazu.errors import OkazuError
from okazu.prepare.context import Context, open_context
from okazu.prepare.data import read_beside
from okazu.prepare.pipeline import recorded
from okazu.records.columns import USUAL, Columns
from okazu.records.reading import read_records
from okazu.remote import Remote
from okazu.settings import Settings
from okazu.store.events import Scored
from okazu.verify.asking import answer_limit, takes_chats
from okazu.verify.confidence import confusions, confusions_text, unreviewed, unreviewed_text
from okazu.verify.held_out import warn_of_overlap
from okazu.verify.questions import Question, as_questions, with_labels
from okazu.verify.scores import Case, Outcome, Score, breakdown, outcome_of, score
from okazu.verify.scoring import BY_TEXT, Answers, Scoring, overlap, scoring_of
from okazu.verify.served import Form, served_answers
from okazu.verify.sides import Side, answers_of, side_of
from okazu.verify.subjects import checked_file

LOGGED = "logged"
_LEAST_OVERLAP = 0.2
"""Two unrelated sentences of one language come near it."""
_LEGEND = {
    "overlap": "The overlap is chrF with the expected answers. Higher is better.",
    "loss": "The loss is on the expected answers, in bits for each byte. Lower is better.",
    "judge": "The judge's score is the share of examples that each side won in both orders.",
}
_OTHER_MEASURE = "Give more examples, or another measure with --match."


@dataclass(frozen=True)
class Options:
    examples: Path | None = None
    columns: Columns = USUAL
    match: str | None = None
    server: Callable[[], Remote] | None = None


class Confidence(NamedTuple):
    confusions: list[tuple[str, str, int]]
    figures: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    examples: Path
    cases: Sequence[Case]
    totals: Sequence[Score]
    """One for each measure."""
    parts: Sequence[Score]
    outcome: Outcome
    verdict: str
    confidence: Mapping[int, Confidence] = field(default_factory=dict)
    """Of each side that answers with labels."""

    @property
    def rows(self) -> list[tuple[str, Score]]:
        totals = [("all" if each.name in BY_TEXT else each.name, each) for each in self.totals]
        return totals + [(each.name, each) for each in self.parts]

    @property
    def legend(self) -> list[str]:
        return [_LEGEND[each.name] for each in self.totals if each.name in _LEGEND]

    @property
    def confidence_rows(self) -> list[tuple[str, str, str]]:
        return [
            (self.names[side], confusions_text(each.confusions), unreviewed_text(each.figures))
            for side, each in self.confidence.items()
        ]

    @property
    def changed(self) -> list[Case]:
        """The second side's greatest losses first. Two right answers are no change."""
        first = self.totals[0]

        def gain(case: Case) -> float:
            change = first.sign * (case.values[1] - case.values[0]) if case.values else 0
            return change or (2 if first.unit in ("passes", "wins") else 0)

        cases = (case for case in self.cases if case.answers[0] != case.answers[1])
        return sorted((c for c in cases if self.marks(c) != ("right", "right")), key=gain)

    def marks(self, case: Case) -> tuple[str, ...]:
        """What the first measure makes of each answer."""
        first = self.totals[0]
        if not case.values:
            return "not judged", "not judged"
        if first.unit == "passes":
            return tuple("right" if each else "wrong" for each in case.values)
        if first.unit == "wins":
            return tuple("won" if v else "lost" if any(case.values) else "tie" for v in case.values)
        return tuple(map(first.shown, case.values))


def compare(
    catalog: Catalog, names: tuple[str, str], options: Options, settings: Settings
) -> Comparison:
    is_declared = LOGGED in catalog.lock_keys()
    asked = [name for name in names if name.lower() != LOGGED or is_declared]
    if not asked:
        raise OkazuError("Both sides are the logged answers. Name a model or an adapter for one.")
    sides = {} if options.server else {name: side_of(catalog, name) for name in asked}
    adapters = {name: catalog.adapter(name.rpartition(":")[2]) for name in asked}
    file, questions, lead = _examples(catalog, list(filter(None, adapters.values())), options)
    scoring = scoring_of(catalog, lead, questions, settings, options.match)
    if len(asked) < len(names) or options.server:
        scoring = _without_loss(scoring)
    checks = lead.declared.verify if lead else AdapterChecks()
    logged = Answers(LOGGED, [each.expected or "" for each in questions])
    if options.server:
        chats = {name: _form(catalog, each) for name, each in adapters.items()}
        found = served_answers(
            options.server, chats, questions, scoring, answer_limit(checks, scoring)
        )
        a, b = (found.get(name, logged) for name in names)
        return _compared(file, questions, a, b, scoring, checks, logged)
    with open_context(catalog.folder, settings) as context:
        answers = answers_of(catalog, list(sides.values()), questions, scoring, context)
        found = dict(zip(sides, answers, strict=True))
        a, b = (found.get(name, logged) for name in names)
        comparison = _compared(file, questions, a, b, scoring, checks, logged)
        _record(comparison, [sides.get(name) for name in names], (a, b), context)
        recorded(catalog, {}, context)
    return comparison


def _examples(
    catalog: Catalog, adapters: Sequence[Adapter], options: Options
) -> tuple[Path, list[Question], Adapter | None]:
    """With the adapter whose declaration says how to score them, which is B by preference."""
    declared = (checked_file(catalog, each) for each in adapters[::-1])
    if not (file := options.examples or next(filter(None, declared), None)):
        raise OkazuError("Neither declares verify.examples. Give --examples FILE.")
    says_how = [
        each for each in adapters if each.declared.verify.judge or each.declared.verify.match
    ]
    lead = next(reversed(says_how or adapters), None)
    is_named = options.columns != USUAL
    images = lead.with_images if lead else any(m.options.images for m in catalog.models.values())
    records = (
        read_beside(lead, file)
        if lead and not is_named
        else read_records(file, options.columns, images=images)
    )
    questions = (
        with_labels(as_questions(records), lead.behaviour) if lead else as_questions(records)
    )
    for adapter in {each.name: each for each in adapters}.values():
        warn_of_overlap(adapter, questions)
    return file, questions, lead


def _form(catalog: Catalog, adapter: Adapter | None) -> Form:
    if not adapter:
        return "chat"
    behaviour = adapter.behaviour.over(catalog.models[adapter.root].behaviour)
    return "chat" if takes_chats(adapter, behaviour) else "prompt" if behaviour.template else "text"


def _without_loss(scoring: Scoring) -> Scoring:
    if not (others := tuple(name for name in scoring.measures if name != "loss")):
        raise OkazuError(
            "The loss needs the weights of both sides, on this machine. Give --match overlap."
        )
    return replace(scoring, measures=others)


def _compared(
    file: Path,
    questions: Sequence[Question],
    a: Answers,
    b: Answers,
    scoring: Scoring,
    checks: AdapterChecks,
    logged: Answers,
) -> Comparison:
    measured = scoring.measure(questions, a, b)
    has_labels = a.probabilities or b.probabilities
    if scoring == Scoring() and measured[0].score.blind and not has_labels:
        measured += Scoring(("overlap",)).measure(questions, a, b)
    cases = list(map(Case, questions, zip(a.texts, b.texts, strict=True), measured[0].pairs))
    totals = [each.score for each in measured]
    parts = breakdown(cases) if totals[0].name in BY_TEXT else []
    outcome, cause = outcome_of(totals)
    if (a is logged or b is logged) and totals[0].name in (*BY_TEXT, "overlap"):
        side = int(a is logged)
        outcome, verdict = _nearness(totals[0], (a, b)[side], side, logged, checks.min_pass_rate)
    elif outcome in ("better", "worse"):
        verdict = f"{b.name} is {outcome} than {a.name}."
    elif a.texts == b.texts and outcome == "unclear":
        outcome, verdict = "same", f"{a.name} and {b.name} give the same answers."
    elif outcome == "unclear":
        verdict = f"This cannot tell {a.name} from {b.name}, because {cause}. {_OTHER_MEASURE}"
    else:
        verdict = f"These examples show no real difference between {a.name} and {b.name}."
    sure = {
        index: _confidence(cases, index, side.probabilities)
        for index, side in enumerate((a, b))
        if side.probabilities and totals[0].unit == "passes"
    }
    return Comparison((a.name, b.name), file, cases, totals, parts, outcome, verdict, sure)


def _nearness(
    total: Score, own: Answers, side: int, logged: Answers, least: float
) -> tuple[Outcome, str]:
    """The logged answers are this measure's own yardstick, so nothing can do better than they."""
    caveat = "This measure cannot say which of the two is better. For that, name a judge."
    if total.unit == "passes":
        said = f"{own.name} gives the logged answer to {total.means[side]:.1%} of the examples"
        is_near, said = total.means[side] >= least, f"{said} (at least {least:.0%})"
    else:
        others = [*logged.texts[1:], logged.texts[0]]
        cases = zip(own.texts, others, logged.texts, strict=True)
        found = score("", [(overlap(x, other), overlap(x, y)) for x, other, y in cases], "share")
        is_near = total.means[side] >= _LEAST_OVERLAP
        chance, near, *_ = found.cells
        said = (
            f"The answers of {own.name} have an overlap of {near} with the logged ones, and of "
            f"{chance} with those to other prompts"
        )
        if found.blind or (is_near and found.outcome != "better"):
            return (
                "unclear",
                f"{said}, which tells too little. Name a judge, or give more examples.",
            )
    return ("unranked", f"{said}. {caveat}") if is_near else ("worse", f"{said}, which is too low.")


def _confidence(cases: Sequence[Case], side: int, probabilities: Sequence[float]) -> Confidence:
    right = [bool(case.values and case.values[side]) for case in cases]
    wrong = (case for case, is_right in zip(cases, right, strict=True) if not is_right)
    pairs = ((case.question.expected or "", case.answers[side]) for case in wrong)
    return Confidence(confusions(pairs), unreviewed(list(zip(probabilities, right, strict=True))))


def _record(
    found: Comparison, sides: Sequence[Side | None], answers: Sequence[Answers], context: Context
) -> None:
    """An unclear outcome takes back no earlier finding."""
    for index, (side, rival) in enumerate(zip(sides, sides[::-1], strict=True)):
        own, other = answers[index], answers[1 - index]
        if not side or not side.adapter or not own.id:
            continue
        where, scores = f"{found.examples.name} on {side.model.name}", {}
        for each in found.totals:
            what = {"passes": "", "wins": f"wins over {other.name} in ", "number": "score of "}
            scores[what.get(each.unit, f"{each.name} of ") + where] = each.means[index]
        # On two models, the difference may be the models'.
        is_rival = rival and rival.model is side.model and other.id not in (None, own.id)
        is_worse = found.outcome == ("better", "worse")[index]
        worse_than = {str(other.id): is_worse} if is_rival and found.outcome != "unclear" else {}
        context.histories[side.adapter.name].add(
            Scored(id=own.id, scores=scores, worse_than=worse_than)
        )
