"""A whole file of records, or the places of the bad ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.generation import Message, Tool, with_system
from okazu.progress import warn
from okazu.records.columns import USUAL, Columns
from okazu.records.files import NOT_UTF8, read_text, small_file
from okazu.records.row import Row, is_empty
from okazu.records.rows import JSON_SUFFIXES, TABLE_SUFFIXES, Layout, read_rows
from okazu.records.shapes import Blank, is_header, messages_of, tools_of

_MOST_REPORTED = 10
_RECORDS = Layout(
    is_header,
    "No header names a prompt column and an answer column. Start the file with the line "
    "`prompt,completion` or `instruction,input,output`, or name its columns with --prompt-column "
    "and --answer-column.",
)
_TEXTS = replace(_RECORDS, fits=lambda names: "text" in names or is_header(names))


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    """Its file, and its line or its number."""
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()


def read_records(path: Path, columns: Columns = USUAL) -> list[Record]:
    """Every record must be whole: a score on fewer examples than were given would mislead."""
    return _read(path, columns, None)


def read_training_records(
    path: Path, columns: Columns = USUAL, *, quiet: bool = False
) -> list[Record]:
    """Records with a blank prompt or answer are skipped, as most large data sets have a few."""
    blanks: list[str] = []
    records = _read(path, columns, blanks)
    if blanks and not quiet:
        warn(
            f"Skipped {len(blanks)} of {len(blanks) + len(records)} records for a blank prompt or "
            f"answer. The first is at {blanks[0]}."
        )
    return records


def _read(path: Path, columns: Columns, blanks: list[str] | None) -> list[Record]:
    """The places of blank records go to `blanks`. Without that list, they are bad records."""
    records, problems = [], []
    layout = replace(_RECORDS, fits=columns.fits)
    if named := " and ".join(filter(None, (columns.prompt, columns.answer))):
        cause = f"No header has {named} among its prompt and answer columns. Check the names."
        layout = replace(layout, no_header=cause)
    try:
        for row in read_rows(small_file(path), layout):
            try:
                records.append(_record(row, path, columns))
            except OkazuError as error:
                if isinstance(error, Blank) and blanks is not None:
                    blanks.append(row.place(path))
                else:
                    problems.append(f"{row.place(path)}: {error}")
            if len(problems) == _MOST_REPORTED or row.problem == NOT_UTF8:
                break
    except OkazuError as error:
        problems.append(str(error))
    if problems:
        raise OkazuError("\n".join(problems))
    if blanks and not records:
        raise OkazuError(f"{path}: Every record has a blank prompt or answer. Fill them in.")
    if not records:
        raise OkazuError(f"{path} holds no records. Add some.")
    return records


def _record(row: Row, path: Path, columns: Columns) -> Record:
    if row.problem:
        raise OkazuError(row.problem)
    given = columns.applied(row.given)
    return Record(row.place(path), messages_of(given), tools_of(given))


def read_texts(path: Path) -> Sequence[str | Record]:
    """A plain text, the `text` of each row, or records."""
    is_plain = path.suffix.lower() not in (*JSON_SUFFIXES, *TABLE_SUFFIXES)
    texts = []
    for text in [read_text(path)] if is_plain else _text_cells(path):
        if not isinstance(text, str):
            return read_training_records(path)
        texts.append(text)
    if not any(text.strip() for text in texts):
        raise OkazuError(f"{path} holds no text. Add some.")
    return texts


def _text_cells(path: Path) -> Iterator[object]:
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    for row in read_rows(small_file(path), _TEXTS):
        if row.problem:
            raise OkazuError(f"{row.place(path)}: {row.problem}")
        cells = {key_spelling(name): cell for name, cell in row.given.items()}
        name = "prompt" if cells.keys() == {"prompt"} and not is_table else "text"
        if name not in cells or (is_table and is_header(cells.keys())):
            yield None
        elif is_empty(cells[name]):
            yield None if is_header(row.fields.keys()) else ""
        else:
            yield cells[name]


def as_served(messages: tuple[Message, ...], behaviour: Behaviour) -> tuple[Message, ...]:
    """A record's prompt with the declared system prompt, or as one text in the prompt template."""
    if not behaviour.template:
        return with_system(messages, behaviour.system)
    system = next((each.content for each in messages if each.role == "system"), None)
    prompt = "\n\n".join(each.content for each in messages if each.role != "system")
    return (Message("user", behaviour.filled(prompt, system)),)


def as_json(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [message.as_json() for message in messages]
