"""A whole file of records, or the places of the bad ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from okazu.catalog.behaviour import Behaviour
from okazu.errors import OkazuError
from okazu.generation import Message, with_system
from okazu.records.files import read_text, rows
from okazu.records.shapes import messages_of

_MOST_REPORTED = 10
_RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    """Its file and line."""
    messages: tuple[Message, ...]


def read_records(path: Path) -> list[Record]:
    records, problems = [], []
    try:
        for line, row in rows(path, read_text(path)):
            try:
                records.append(Record(f"{path}:{line}", messages_of(row)))
            except OkazuError as error:
                problems.append(f"{path}:{line}: {error}")
            if len(problems) == _MOST_REPORTED:
                break
    except OkazuError as error:
        problems.append(str(error))
    if problems:
        raise OkazuError("\n".join(problems))
    if not records:
        raise OkazuError(f"{path} holds no records. Add some.")
    return records


def read_texts(path: Path) -> Sequence[str | Record]:
    """A plain text, the `text` of each row of a JSON file, or records."""
    text = read_text(path)
    if path.suffix.lower() not in _RECORD_SUFFIXES:
        found = [text]
    elif "json" in path.suffix.lower():
        found = [row.get("text") if isinstance(row, dict) else row for _, row in rows(path, text)]  # type: ignore[misc]
    else:
        return read_records(path)
    if not all(isinstance(each, str) for each in found):
        return read_records(path)
    if not "".join(found).strip():
        raise OkazuError(f"{path} holds no text. Add some.")
    return found


def as_served(messages: tuple[Message, ...], behaviour: Behaviour) -> tuple[Message, ...]:
    """A record's prompt with the declared system prompt, or as one text in the prompt template."""
    if not behaviour.template:
        return with_system(messages, behaviour.system)
    system = next((each.content for each in messages if each.role == "system"), None)
    prompt = "\n\n".join(each.content for each in messages if each.role != "system")
    return (Message("user", behaviour.filled(prompt, system)),)


def as_json(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.content} for message in messages]
