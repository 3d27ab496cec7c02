"""What `okazu train` declares for an adapter whose answers are labels."""

from collections import Counter
from collections.abc import Mapping, Sequence

from okazu.catalog.behaviour import NONE, Behaviour
from okazu.catalog.project import Adapter, Catalog
from okazu.engines.installs.environments import is_own
from okazu.engines.vllm.places import MOST_ROWS, WITH_ENDS
from okazu.prepare.context import Context
from okazu.prepare.resolve import weights_of
from okazu.progress import note, warn
from okazu.records.labels import label_for, labels_in
from okazu.records.reading import Record

HEAD_TEMPLATE = '"{prompt}"\nIn other words, "'
"""A head reads only the last token. After this, that token stands for the whole text."""
_FEW_RECORDS = 3


def labelling(
    catalog: Catalog,
    base: str,
    old: Adapter | None,
    how: Mapping[str, object],
    records: Sequence[Record] | None,
    context: Context,
) -> dict[str, object]:
    """The keys that change. Without `records`, the user has asked for no labels."""
    if not (model := catalog.models.get(base.lower())):
        return {}  # Declaring it says so.
    own = old.behaviour if old else Behaviour()
    behaviour, values = own.over(model.behaviour), dict[str, object]()
    if records is None:
        labels, is_head, values["labels"] = tuple[str, ...](), False, NONE
    else:
        labels = _labels(records, behaviour)
        if labels and labels != behaviour.labels:
            values["labels"] = list(labels)
        is_open = labels and not old and "head" not in how and not behaviour.prompt_template
        is_head = bool(how.get("head")) or bool(
            is_open and _suits_a_head(records, labels, catalog, model.root, context)
        )
    if is_head != how.get("head", False):
        values["train"] = {**how, "head": is_head}
    if not is_head:
        return values | without_head(old)
    if not _has_head(old) and not behaviour.prompt_template:
        values["prompt_template"] = HEAD_TEMPLATE
    return values


def without_head(old: Adapter | None) -> dict[str, object]:
    """The template that came with a trained head goes with it."""
    is_ours = old and _has_head(old) and old.behaviour.prompt_template == HEAD_TEMPLATE
    return {"prompt_template": None} if is_ours else {}


def _has_head(adapter: Adapter | None) -> bool:
    return bool(adapter and adapter.declared.train and adapter.declared.train.head)


def _labels(records: Sequence[Record], behaviour: Behaviour) -> tuple[str, ...]:
    """The declared ones stand while the records have just those."""
    declared = behaviour.labels or ()
    if behaviour.labels == () or behaviour.answer_schema:
        return ()
    used = {label_for(record.messages[-1].content, declared) for record in records}
    if used == set(declared) or not (found := labels_in(records)):
        return declared
    labels = tuple(label_for(each, declared) or each for each in found)
    if not declared:
        note(f"The answers are {len(labels)} labels. For free answers, give --no-labels.")
    else:
        for what, these, those in (("New", labels, declared), ("Dropped", declared, labels)):
            if names := [label for label in these if label not in those]:
                note(f"{what} labels, by these records: {', '.join(names)}.")
    given = [label_for(record.messages[-1].content, labels) for record in records]
    if rare := [label for label, count in Counter(given).items() if count < _FEW_RECORDS]:
        warn(
            f"Fewer than {_FEW_RECORDS} records have these labels: {', '.join(map(str, rare))}. "
            f"The first is at {records[given.index(rare[0])].place}. Correct them, or give more."
        )
    return labels


def _suits_a_head(
    records: Sequence[Record], labels: Sequence[str], catalog: Catalog, root: str, context: Context
) -> bool:
    """Where it loses nothing of a record, and every engine that the project may use serves it."""
    openings = {record.messages[:-2] for record in records}
    is_one_text = len(openings) == 1 and all(each.role == "system" for each in openings.pop())
    program = context.settings.llama_server
    if not is_one_text or len(labels) > MOST_ROWS or (program and is_own(program)):
        return False
    return weights_of(catalog, root, context).model.architecture in WITH_ENDS
