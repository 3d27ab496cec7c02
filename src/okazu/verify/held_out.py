"""How an adapter that okazu has trained does on the records that it never saw."""

from collections.abc import Sequence
from statistics import fmean

from okazu.catalog.project import Adapter, Catalog
from okazu.prepare.context import open_context
from okazu.prepare.data import read_beside, training_records
from okazu.prepare.pipeline import recorded
from okazu.progress import warn
from okazu.records.images import ImageGone
from okazu.settings import Settings
from okazu.store.events import Scored
from okazu.verify.questions import MOST_EXAMPLES, Question, as_questions, with_labels
from okazu.verify.scoring import BY_TEXT, Scoring, default_scoring
from okazu.verify.sides import Side, answers_of, side_of
from okazu.verify.subjects import checked_file


def held_out_scores(
    catalog: Catalog, name: str, settings: Settings
) -> tuple[str, int, dict[str, float]]:
    """The measure, the count, and the scores of the newest version, the one before and the base.

    It asks no judge, since a training is no request to send anyone its records.
    """
    adapter, side = catalog.adapters[name], side_of(catalog, name)
    if (file := checked_file(catalog, adapter)) and file.is_file():
        warn_of_overlap(adapter, as_questions(read_beside(adapter, file, quiet=True)))
    records, checks = training_records(adapter)[1], adapter.declared.verify
    questions = as_questions(records[:: max(1, -(-len(records) // MOST_EXAMPLES))])
    questions = with_labels(questions, adapter.behaviour)
    usual = default_scoring(questions, adapter.behaviour, checks).measures[0]
    scoring = Scoring((how := str(checks.match) if checks.match in BY_TEXT else usual,))
    with open_context(catalog.folder, settings) as context:
        history = context.histories[name]
        if not questions or not (
            release := context.lock.models[side.model.name].adapters.get(name)
        ):
            return how, 0, {}
        earlier = sorted(each.number or 0 for each in release.versions if each.id != history.newest)
        numbers = history.versions[history.newest].number, *earlier[-1:]
        sides = [Side(side.model, catalog.adapter(f"{name}@{number}")) for number in numbers]
        found = answers_of(catalog, [*sides, Side(side.model, None)], questions, scoring, context)
        scores = {each.name: fmean(scoring.values(how, questions, each)) for each in found}
        own = {"held_out" if how in BY_TEXT else f"held-out {how}": scores[found[0].name]}
        context.histories[name].add(Scored(id=history.newest, scores=own))
        recorded(catalog, {}, context)
    return how, len(questions), scores


def warn_of_overlap(adapter: Adapter, questions: Sequence[Question]) -> None:
    def key(question: Question) -> tuple[str, ...]:
        images = (image.digest for message in question.messages for image in message.images)
        return " ".join(" ".join(m.content for m in question.messages).casefold().split()), *images

    if adapter.data and all(file.is_file() for file in adapter.data):
        try:
            trained = set(map(key, as_questions(training_records(adapter)[0])))
        except ImageGone:
            return
        if seen := [each for each in questions if key(each) in trained]:
            warn(
                f"{len(seen)} of {len(questions)} examples are also in the training data of "
                f"{adapter.name}, so its score on them is too kind. "
                f"The first is at {seen[0].place}."
            )
