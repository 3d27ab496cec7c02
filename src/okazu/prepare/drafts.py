"""Which records each version of an adapter drafts from. Only their common phrases are kept."""

import json
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path

from okazu.catalog.behaviour import OFF, ON, Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.prepare.data import data_digest, named_columns, read_beside, training_records
from okazu.prepare.inputs import examples_of
from okazu.prepare.phrases import common_phrases
from okazu.records.reading import Record, columns_in, read_training_records
from okazu.store.digests import digest_of
from okazu.store.documents import write_atomically
from okazu.store.events import Version

# Raise it when the same records would give other phrases than before.
_METHOD = 1
_ByVersion = dict[str, dict[str, int]]
"""The phrases of each version that the lock has, by its id."""


def phrases_of(
    catalog: Catalog, adapter: Adapter, model: Model, version: Version, context: Context
) -> dict[str, int]:
    """A Bento gets only those that the lock has shown, and that the records still give."""
    behaviour = adapter.behaviour.over(model.behaviour)
    if behaviour.drafts == OFF or behaviour.withholds:
        return {}
    locked = _locked(adapter, context)
    phrases = _current(catalog, adapter, version, locked, context)
    if context.shipping and version.id in locked:
        return {phrase: count for phrase, count in phrases.items() if phrase in locked[version.id]}
    return phrases


def _current(
    catalog: Catalog, adapter: Adapter, version: Version, locked: _ByVersion, context: Context
) -> dict[str, int]:
    """The lock's stand where the records are a later version's now, or cannot be read."""
    named = _named_file(catalog, adapter)
    files = (named,) if named else adapter.data
    if not named and not _is_data_of(version, files, context):
        return locked.get(version.id, {}) if "data" in version.recipe else {}
    try:
        phrases = _remembered(catalog, adapter, version, files, context)
    except OkazuError as error:
        if not locked:
            raise
        # They bring only speed, and must not hold up a rollback.
        context.warn(f"{adapter.file}: its drafts stay as they were. {error}")
        return locked.get(version.id, {})
    if named and not phrases:
        context.warn(
            f"{adapter.file}: the answers in {named} have too little in common to draft from. Give "
            "more records, or remove drafts."
        )
    return phrases


def _named_file(catalog: Catalog, adapter: Adapter) -> Path | None:
    if (declared := adapter.declared.drafts) is None or declared == ON:
        return None
    if (file := catalog.path(adapter.file, declared)) == examples_of(catalog, adapter):
        raise OkazuError(
            "drafts names the examples that `okazu verify` holds out. Name the training records."
        )
    return file


def _is_data_of(version: Version, files: Sequence[Path], context: Context) -> bool:
    is_there = bool(files) and all(file.is_file() for file in files)
    return is_there and version.recipe.get("data") == data_digest(files, context)


def _locked(adapter: Adapter, context: Context) -> _ByVersion:
    found: _ByVersion = {}
    releases = (model.adapters.get(adapter.name) for model in context.lock.models.values())
    for release in filter(None, releases):
        for each in release.versions:
            found[each.id] = found.get(each.id) or (each.behaviour or Behaviour()).phrases
    return found


def _remembered(
    catalog: Catalog, adapter: Adapter, version: Version, files: Sequence[Path], context: Context
) -> dict[str, int]:
    columns, examples = named_columns(adapter.declared.train), examples_of(catalog, adapter)
    is_trained = len(files) == len(adapter.data) and _is_data_of(version, files, context)
    options = json.loads(version.recipe["options"]) if is_trained else {}
    split = options.get("held_out", 0), options.get("seed", 0)
    given = [
        data_digest(files, context),
        examples and examples.is_file() and context.digest(examples),
    ]
    key = digest_of([_METHOD, given, list(map(astuple, columns)), split])
    kept = context.store.cache / "phrases" / key
    with suppress(OSError, ValueError):
        return dict(json.loads(kept.read_bytes()))

    if is_trained:
        records, held_out = training_records(replace(adapter, data=tuple(files)), held_out=split)
    else:
        own = columns_in(files[0], columns, images=adapter.with_images)
        records = read_training_records(files[0], own, quiet=True, images=adapter.with_images)
        random.Random(0).shuffle(records)
        held_out = []
    with suppress(OkazuError):  # `okazu verify` says what is wrong with them.
        held_out += read_beside(adapter, examples, quiet=True) if examples else ()
    asked = {_opening(record) for record in held_out}
    # One chat counts once, however often it is repeated, or stored again as it grows.
    answers = {_opening(record): _answer(record) for record in records}
    phrases = common_phrases([text for opening, text in answers.items() if opening not in asked])
    kept.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(kept, json.dumps(phrases))
    return phrases


def _opening(record: Record) -> object:
    return next((each.content, each.images) for each in record.messages if each.role == "user")


def _answer(record: Record) -> str:
    answer = record.messages[-1]
    calls = (part for call in answer.tool_calls for part in (call.name, call.arguments))
    return "\n".join(filter(None, [answer.reasoning, answer.content, *calls]))
