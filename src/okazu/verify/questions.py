"""The prompts that a model or an adapter is asked, and whether an answer is the expected one."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from okazu.catalog.project import Adapter, Catalog
from okazu.errors import about
from okazu.generation import Message
from okazu.records.reading import read_records, read_training_records
from okazu.verify.subjects import checked_file

MOST_EXAMPLES, COMPARED, SHOWN = 200, 6, 3

_THOUGHT = re.compile(r"\A.*?</think>", re.DOTALL)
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


def general_questions() -> list[Question]:
    return [Question((Message("user", text),)) for text in _GENERAL]


def adapter_questions(catalog: Catalog, adapter: Adapter) -> list[Question]:
    """Its declared examples; else prompts that it was trained on, which prove only its effect."""
    with about(adapter.file):
        if file := checked_file(catalog, adapter):
            records = read_records(file)
            spread = records[:: -(-len(records) // MOST_EXAMPLES)]
            return [Question(r.messages[:-1], r.messages[-1].content, r.place) for r in spread]
        if adapter.declared.train:
            records = read_training_records(Path(str(adapter.source)), quiet=True)[:COMPARED]
            return [Question(record.messages[:-1], None, record.place) for record in records]
    return general_questions()


def matches(answer: str, expected: str, how: str) -> bool:
    answer, expected = (_THOUGHT.sub("", text) for text in (answer, expected))
    if how == "contains":
        return expected.strip().casefold() in answer.casefold()
    try:
        return _as_json(answer) == _as_json(expected)
    except (ValueError, RecursionError):
        return answer.split() == expected.split()


def _as_json(text: str) -> str:
    return json.dumps(json.loads(text), sort_keys=True)
