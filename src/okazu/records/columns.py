"""The columns that a user names as the prompt and the answer."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError, did_you_mean
from okazu.records.shapes import ANSWER_NAMES, CHAT_NAMES, PROMPT_NAMES, holds_contents, is_header


@dataclass(frozen=True)
class Columns:
    prompt: str | None = None
    answer: str | None = None

    def fits(self, names: Set[str]) -> bool:
        named = set(self._named())
        is_named = (
            bool(named) and named <= names and is_header(self._renamed(dict.fromkeys(names)).keys())
        )
        return is_named or _is_usual(names) or ("contents" in names and not named)

    def are_in(self, names: Set[str]) -> bool:
        return self._named().keys() <= names

    def applied(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """The record, under names that `turns_of` reads."""
        names = set(map(key_spelling, record))
        if "contents" in names and not is_header(names) and holds_contents(record):
            record = {
                "messages" if key_spelling(k) == "contents" else k: v for k, v in record.items()
            }
            names = set(map(key_spelling, record))
        if not (missing := [name for name in self._named() if name not in names]) and self._named():
            return self._renamed(record)
        if missing:
            raise OkazuError(f"It has no column {missing[0]}. {did_you_mean(missing[0], names)}")
        return record if is_header(names) or not _is_usual(names) else _LABELLED._renamed(record)

    def _named(self) -> dict[str, str]:
        pairs = ((self.prompt, "prompt"), (self.answer, "completion"))
        return {key_spelling(given): usual for given, usual in pairs if given}

    def _renamed(self, record: Mapping[str, Any]) -> dict[str, Any]:
        named, cells = self._named(), {key_spelling(key): value for key, value in record.items()}
        unread = {*CHAT_NAMES, *named}
        unread |= {*(PROMPT_NAMES if self.prompt else ()), *(ANSWER_NAMES if self.answer else ())}
        kept = {name: value for name, value in cells.items() if name not in unread}
        return kept | {usual: cells[given] for given, usual in named.items()}


USUAL = Columns()
_LABELLED = Columns("text", "label")


def _is_usual(names: Set[str]) -> bool:
    return is_header(names) or {"text", "label"} <= names
