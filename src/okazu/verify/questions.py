"""The prompts that a model or an adapter is asked, and whether an answer is the expected one."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import PIL.Image
import PIL.ImageDraw

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog
from okazu.errors import about
from okazu.generation import Message, Tool
from okazu.images import Image, with_marks
from okazu.prepare.data import read_beside, training_records
from okazu.records.images import ImageGone
from okazu.records.labels import label_for
from okazu.records.reading import Record, as_served
from okazu.verify.subjects import checked_file

MOST_EXAMPLES, COMPARED, SHOWN = 200, 6, 3

_THOUGHT = re.compile(r"\A.*?</think>", re.DOTALL)
_WORD, _LEAST_WORDS, _MOST_BYTES = re.compile(r"(?<!\S)[^\W\d_]{2,}[.,!?]?(?!\S)"), 4, 60
_GENERAL = (
    "What is the capital of France?",
    "Write one sentence about the sea.",
    "My order has not arrived. What should I do?",
    "Translate to German: the weather is good today.",
    "Write a Python function that adds two numbers.",
    "List three things to do every Monday morning.",
)


@dataclass(frozen=True)
class Question:
    messages: tuple[Message, ...]
    expected: str | None = None
    place: str = "a built-in prompt"
    tools: tuple[Tool, ...] = ()

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)


def general_questions() -> list[Question]:
    return [Question((Message("user", text),)) for text in _GENERAL]


CAPTION = (
    "A red circle lies left of a blue square, on a background that fades from black to white. "
    "Yellow letters at the top say OPEN 24."
)
"""It is scored after the picture. A model's own answer may be too few tokens for a steady mean."""


@cache
def picture_question() -> Question:
    """With edges, colours and writing, on sides that no encoder takes as they are."""
    picture = PIL.Image.linear_gradient("L").resize((500, 210)).convert("RGB")
    pen = PIL.ImageDraw.Draw(picture)
    pen.ellipse((30, 40, 170, 180), "red")
    pen.rectangle((350, 90, 470, 190), "blue")
    pen.text((190, 20), "OPEN 24", "yellow", font_size=48)
    picture.save(file := io.BytesIO(), "PNG")
    text, images = with_marks([Image.of(file.getvalue()), "What is in this picture?"])
    return Question((Message("user", text, images=images),), place="a built-in picture")


def adapter_questions(catalog: Catalog, adapter: Adapter) -> list[Question]:
    """Its declared examples; else prompts that it was trained on, which prove only its effect."""
    with about(adapter.file):
        if file := checked_file(catalog, adapter):
            records = read_beside(adapter, file)
            return as_questions(records[:: -(-len(records) // MOST_EXAMPLES)])
        if adapter.data and all(file.exists() for file in adapter.data):
            with suppress(ImageGone):
                records, _ = training_records(adapter)
                # With no answer to check, the tools add nothing, and not every engine takes them.
                return [Question(r.messages[:-1], None, r.place) for r in records[:COMPARED]]
    return general_questions()


def as_questions(records: Iterable[Record]) -> list[Question]:
    return [Question(r.messages[:-1], _expected(r), r.place, r.tools) for r in records]


def as_asked(questions: Iterable[Question], behaviour: Behaviour) -> list[Question]:
    spelt = with_labels(questions, behaviour)
    return [replace(each, messages=as_served(each.messages, behaviour)) for each in spelt]


def with_labels(questions: Iterable[Question], behaviour: Behaviour) -> list[Question]:
    """With each expected label as it is declared."""
    return [
        replace(
            each, expected=label_for(each.expected or "", behaviour.labels or ()) or each.expected
        )
        for each in questions
    ]


def _expected(record: Record) -> str:
    answer = record.messages[-1]
    return calls_text((c.name, c.arguments) for c in answer.tool_calls) or answer.content


def calls_text(calls: Iterable[tuple[str | None, str]]) -> str:
    """Tool calls as one JSON text, by which they are compared and shown."""
    items = [f'{{"name": {json.dumps(name)}, "arguments": {text or "{}"}}}' for name, text in calls]
    return f"[{', '.join(items)}]" if items else ""


def without_thought(text: str) -> str:
    return _THOUGHT.sub("", text)


def is_free_text(questions: Sequence[Question]) -> bool:
    """Whether most expected answers are prose, which a good answer need not repeat."""
    texts = [without_thought(each.expected or "").strip() for each in questions]
    counts = Counter(texts)

    def is_prose(text: str) -> bool:
        with suppress(ValueError, RecursionError):
            _as_json(text)
            return False
        is_long = len(_WORD.findall(text)) >= _LEAST_WORDS or len(text.encode()) > _MOST_BYTES
        return is_long and counts[text] == 1

    return sum(map(is_prose, texts)) > len(texts) / 2


def matches(answer: str, expected: str, how: str) -> bool:
    answer, expected = map(without_thought, (answer, expected))
    if how == "contains":
        return expected.strip().casefold() in answer.casefold()
    try:
        return _as_json(answer) == _as_json(expected)
    except (ValueError, RecursionError):
        return answer.split() == expected.split()


def _as_json(text: str) -> str:
    return json.dumps(json.loads(text), sort_keys=True)
