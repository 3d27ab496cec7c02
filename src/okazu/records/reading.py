"""A whole file of records, or the places of the bad ones."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.generation import Message, Tool, with_system
from okazu.progress import warn
from okazu.records.columns import USUAL, Columns
from okazu.records.files import NOT_UTF8, read_text, small_file
from okazu.records.images import IMAGE_NAMES, ImageGone, column_images, with_images
from okazu.records.logs import NoAnswer, check_reply, is_log_header, log_in
from okazu.records.marks import UNCLEAR_LABEL, MarkedBad, value_of
from okazu.records.row import Row, is_empty
from okazu.records.rows import JSON_SUFFIXES, TABLE_SUFFIXES, Layout, read_rows
from okazu.records.shapes import CHAT_NAMES, PROMPT_NAMES, Blank, is_header, tools_of, turns_of

_CAPTIONS = {"caption", "text"}
_MOST_REPORTED, _FIRST_ROWS = 10, 200
_RECORDS = Layout(
    is_header,
    "No header names a prompt column and an answer column. Start the file with the line "
    "`prompt,completion` or `instruction,input,output`, or name its columns with --prompt-column "
    "and --answer-column, which `okazu train` and `okazu compare` take.",
)
_TEXTS = replace(_RECORDS, fits=lambda names: "text" in names or is_header(names))


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    """Its file, and its line or its number."""
    messages: tuple[Message, ...]
    """The last one is a good answer."""
    tools: tuple[Tool, ...] = ()
    bad: frozenset[int] = frozenset()
    """The indexes of earlier answers that are marked as bad. They are context, and no more."""


@dataclass
class _LeftOut:
    """The places of what is not learnt."""

    blanks: list[str] = field(default_factory=list)
    records: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    calls: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Of a log, by why they have no answer."""

    def report(self, kept: int) -> None:
        total = kept + len(self.blanks) + len(self.records) + sum(map(len, self.calls.values()))
        for cause, places in self.calls.items():
            warn(
                f"Left out {len(places)} of {total} calls, which {cause}. "
                f"The first is at {places[0]}."
            )
        for places, what in (
            (self.blanks, f"Skipped {{}} of {total} records for a blank prompt or answer"),
            (self.records, f"Skipped {{}} of {total} records that are marked as bad"),
            (self.answers, "Left out {} of the answers within chats, which are marked as bad"),
        ):
            if places:
                warn(f"{what.format(len(places))}. The first is at {places[0]}.")


def read_records(
    path: Path, columns: Columns = USUAL, *, quiet: bool = False, images: bool = False
) -> list[Record]:
    """Every record must be whole: a score on fewer examples than were given would mislead.

    With `images`, a column such as `image` holds some. Otherwise it is one like any other.
    """
    return _read(path, columns, quiet=quiet, images=images, skips_blanks=False)


def read_training_records(
    path: Path, columns: Columns = USUAL, *, quiet: bool = False, images: bool = False
) -> list[Record]:
    """Records with a blank prompt or answer are skipped, as most large data sets have a few."""
    return _read(path, columns, quiet=quiet, images=images, skips_blanks=True)


def columns_in(path: Path, candidates: Sequence[Columns], *, images: bool = False) -> Columns:
    """The first of them that the file has, or else the usual ones. It reads only the start."""
    if named := [each for each in candidates if each != USUAL]:
        layout = replace(
            _RECORDS, fits=lambda names: any(_fits(each, images, names) for each in (*named, USUAL))
        )
        names = {key_spelling(name) for row in _first_rows(path, layout) for name in row.given}
        return next((each for each in named if each.are_in(names)), USUAL)
    return USUAL


def _first_rows(path: Path, layout: Layout) -> Iterator[Row]:
    with suppress(OkazuError):  # Reading the whole of it says what is wrong.
        yield from islice(read_rows(small_file(path), layout), _FIRST_ROWS)


def _fits(columns: Columns, images: bool, names: Set[str]) -> bool:
    is_prompt = images and not names.isdisjoint(IMAGE_NAMES)
    more = [names | {"prompt"}, names | {"text"}] if is_prompt else []
    more += [names | {"prompt", "completion"}] if is_prompt and names & _CAPTIONS else []
    return any(map(columns.fits, [names, *more])) or is_log_header(names)


def _with_prompt(given: Mapping[str, Any], columns: Columns, count: int) -> Mapping[str, Any]:
    """Images alone are a prompt too, with an answer or with a label."""
    if not count or columns.prompt:
        return given
    cells = {key_spelling(name): cell for name, cell in given.items() if not is_empty(cell)}
    names = cells.keys() - {key_spelling(columns.answer or "")}
    if names & {*CHAT_NAMES, *PROMPT_NAMES, "contents"}:
        return given
    has_answer = columns.answer or is_header({"prompt", *names})
    if not has_answer and "label" not in names and (own := sorted(names & _CAPTIONS)):
        return {"prompt": "<image>" * count, "completion": cells[own[0]]}
    return {"prompt" if has_answer or "label" not in names else "text": "<image>" * count} | cells


def _read(
    path: Path, columns: Columns, *, quiet: bool, images: bool, skips_blanks: bool
) -> list[Record]:
    records, problems, left_out = [], [], _LeftOut()
    labels: dict[object, str] = {}
    gone: Path | None = None
    layout = replace(_RECORDS, fits=partial(_fits, columns, images))
    if named := " and ".join(filter(None, (columns.prompt, columns.answer))):
        cause = f"No header has {named} among its prompt and answer columns. Check the names."
        layout = replace(layout, no_header=cause)
    log = log_in((row.given for row in _first_rows(path, layout)), columns)
    try:
        for row in read_rows(small_file(path), layout):
            try:
                if row.problem:
                    raise OkazuError(row.problem)
                if chat := log and log.chat(row.given):
                    records.append(_logged(chat, row.place(path), images))
                    continue
                check_reply(row.given, columns)
                shown = column_images(row.given) if images else []
                given = columns.applied(_with_prompt(row.given, columns, len(shown)))
                _note_label(given, row.place(path), labels)
                record = _record(given, row.place(path), left_out)
                messages = with_images(record.messages, shown, path.parent)
                records.append(replace(record, messages=messages))
            except NoAnswer as error:
                left_out.calls[str(error)].append(row.place(path))
            except MarkedBad:
                left_out.records.append(row.place(path))
            except OkazuError as error:
                if isinstance(error, Blank) and skips_blanks:
                    left_out.blanks.append(row.place(path))
                else:
                    problems.append(f"{row.place(path)}: {error}")
                    gone = gone or (error.path if isinstance(error, ImageGone) else None)
            if len(problems) == _MOST_REPORTED or row.problem == NOT_UTF8:
                break
    except OkazuError as error:
        problems.append(str(error))
    if problems:
        raise ImageGone("\n".join(problems), gone) if gone else OkazuError("\n".join(problems))
    if 0 in labels and labels.keys() <= {0, 1}:
        raise OkazuError(f"{labels[0]}: {UNCLEAR_LABEL}")
    if left_out.records and not records:
        raise OkazuError(
            f"{path}: Every record is marked as bad, as by a false label or train, or a weight of "
            "0. Add good ones, or rename that field."
        )
    if left_out.calls and not records:
        cause, [first, *_] = max(left_out.calls.items(), key=lambda each: len(each[1]))
        raise OkazuError(f"{path}: No call has a whole answer. Most {cause}, as at {first}.")
    if left_out.blanks and not records:
        raise OkazuError(f"{path}: Every record has a blank prompt or answer. Fill them in.")
    if not records:
        raise OkazuError(f"{path} holds no records. Add some.")
    if not quiet:
        left_out.report(len(records))
    return records


def _note_label(given: Mapping[str, Any], place: str, labels: dict[object, str]) -> None:
    """Keep the first place of each label that is neither true nor false."""
    for cell in (cell for name, cell in given.items() if key_spelling(name) == "label"):
        if not is_empty(cell) and not isinstance(label := value_of(cell), bool):
            labels.setdefault(label, place)


def _logged(chat: Mapping[str, Any], place: str, images: bool) -> Record:
    """Earlier answers are only context, since each has a call of its own in the log."""
    try:
        messages = with_images([turn.message for turn in turns_of(chat)], [], None)
        tools = tools_of(chat)
        if not images and any(message.images for message in messages):
            raise OkazuError("This call has an image, and the model reads none.")
    except Blank:
        raise NoAnswer("have a blank prompt or answer") from None
    except OkazuError as error:
        cause = re.sub(r"^Message \d+|^This record", "one", str(error).partition(". ")[0])
        raise NoAnswer(f"cannot be read ({cause})") from None
    earlier = (index for index, each in enumerate(messages[:-1]) if each.role == "assistant")
    return Record(place, messages, tools, frozenset(earlier))


def _record(given: Mapping[str, Any], place: str, left_out: _LeftOut) -> Record:
    """It ends at its last good answer."""
    turns, tools = turns_of(given), tools_of(given)
    bad = [index for index, turn in enumerate(turns) if turn.is_bad]
    while turns and (turns[-1].is_bad or turns[-1].message.role != "assistant"):
        turns.pop()
    if not any(turn.message.role == "user" for turn in turns):
        raise MarkedBad("Its answers are marked as bad.")
    left_out.answers += [place] * len(bad)
    messages = tuple(turn.message for turn in turns)
    return Record(place, messages, tools, frozenset(index for index in bad if index < len(turns)))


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
    if not behaviour.template or any(message.images for message in messages):
        return with_system(messages, behaviour.system)
    return (Message("user", behaviour.as_one_text(messages)),)


def as_json(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [message.as_json() for message in messages]
