"""Which records each version of an adapter drafts from. Only their common phrases are kept."""

import json
from contextlib import suppress
from pathlib import Path

from okazu.catalog.behaviour import OFF, ON, Behaviour
from okazu.catalog.project import Adapter, Catalog
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.prepare.inputs import columns_of, examples_of
from okazu.prepare.jobs.holding_out import split
from okazu.prepare.phrases import common_phrases
from okazu.records.reading import Record, read_records, read_training_records
from okazu.store.digests import digest_of
from okazu.store.documents import write_atomically
from okazu.store.events import Version

# Raise it when the same records would give other phrases than before.
_METHOD = 1


def phrases_of(
    catalog: Catalog, adapter: Adapter, version: Version, context: Context
) -> dict[str, int]:
    """Where its records are gone, or are a later version's now, the lock's phrases stand."""
    declared = adapter.declared.drafts
    if declared == OFF:
        return {}
    if declared in (None, ON):
        file = Path(str(adapter.source))
        if not adapter.declared.train or not _is_data_of(version, file, context):
            return _locked(adapter, version, context) if "data" in version.recipe else {}
    elif (file := catalog.path(adapter.file, declared or "")) == examples_of(catalog, adapter):
        raise OkazuError(
            "drafts names the examples that `okazu verify` holds out. Name the training records."
        )
    elif not file.exists() and (kept := _locked(adapter, version, context)):
        context.warn(f"{adapter.file}: {file} does not exist, so the drafts stay as they were.")
        return kept
    return _remembered(catalog, adapter, version, file, context)


def _is_data_of(version: Version, file: Path, context: Context) -> bool:
    return file.is_file() and version.recipe.get("data") == context.digest(file)


def _locked(adapter: Adapter, version: Version, context: Context) -> dict[str, int]:
    releases = filter(None, (m.adapters.get(adapter.name) for m in context.lock.models.values()))
    same = (each for release in releases for each in release.versions if each.id == version.id)
    return next(filter(None, ((each.behaviour or Behaviour()).phrases for each in same)), {})


def _remembered(
    catalog: Catalog, adapter: Adapter, version: Version, file: Path, context: Context
) -> dict[str, int]:
    columns, examples = columns_of(adapter), examples_of(catalog, adapter)
    is_trained = _is_data_of(version, file, context)
    options = json.loads(version.recipe["options"]) if is_trained else {}
    share, seed = options.get("held_out", 0), options.get("seed", 0)
    files = [context.digest(file), examples and examples.is_file() and context.digest(examples)]
    key = digest_of([_METHOD, files, columns.prompt, columns.answer, share, seed])
    with suppress(OSError, ValueError):
        return dict(json.loads((context.store.cache / "phrases" / key).read_bytes()))

    records, held_out = split(read_training_records(file, columns, quiet=True), share, seed)
    with suppress(OkazuError):  # `okazu verify` says what is wrong with them.
        held_out += read_records(examples, columns, quiet=True) if examples else ()
    asked = {_questions(record) for record in held_out}
    # However often one record is repeated, it is not common.
    answers = {_questions(record): _answers(record) for record in records}
    phrases = common_phrases([text for question, text in answers.items() if question not in asked])
    (context.store.cache / "phrases").mkdir(parents=True, exist_ok=True)
    write_atomically(context.store.cache / "phrases" / key, json.dumps(phrases))
    return phrases


def _questions(record: Record) -> tuple[str, ...]:
    return tuple(message.content for message in record.messages if message.role == "user")


def _answers(record: Record) -> str:
    """Only the last, because the records of one chat each repeat its earlier answers."""
    answer = record.messages[-1]
    calls = (part for call in answer.tool_calls for part in (call.name, call.arguments))
    return "\n".join(filter(None, [answer.reasoning, answer.content, *calls]))
