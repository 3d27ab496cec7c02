"""Output filters that give the same text however the answer is cut into pieces."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Protocol

import regex

from okazu.catalog.behaviour import Behaviour, Filter
from okazu.errors import OkazuError
from okazu.store.digests import digest_of

_NEVER = r"[^\s\S]"
"""It matches nothing, but in a partial search it tells that the end of the text was reached."""
_PIECE = regex.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^]])*\]|\$", regex.DOTALL)
_LOOKS_AHEAD = (r"\b", r"\B", r"\m", r"\M", r"\Z", r"\z", "$")
_MOST_SECONDS = 0.5


class Stage(Protocol):
    ended: str | None
    """The finish reason, once it has ended the answer."""

    def feed(self, piece: str, last: bool) -> str: ...


class Filters:
    """One answer's filters, in their order."""

    def __init__(self, behaviour: Behaviour) -> None:
        self._stages = [_stage(each, behaviour) for each in behaviour.output]
        self.ended: str | None = None

    def feed(self, piece: str, *, last: bool) -> str:
        """What is certain now. The rest is held until more text, or the end, decides it."""
        for stage in self._stages:
            piece = stage.feed(piece, last)
            if stage.ended:
                self.ended, last = stage.ended, True
        return piece


def _stage(declared: Filter, behaviour: Behaviour) -> Stage:
    if declared.function:
        function = _function(declared.function, behaviour.code[declared.function])
        return _Function(function, by_line=declared.by == "line")
    return _Pattern(declared) if declared.pattern else _Trim(bool(declared.trim))


class _Trim:
    ended: str | None = None

    def __init__(self, active: bool) -> None:
        self._active, self._begun, self._held = active, False, ""

    def feed(self, piece: str, last: bool) -> str:
        if not self._active:
            return piece
        text = self._held + piece if self._begun else piece.lstrip()
        certain = text.rstrip()
        self._begun, self._held = self._begun or bool(text), text[len(certain) :]
        return certain


class _Pattern:
    def __init__(self, declared: Filter) -> None:
        self._pattern, self._probe = _compiled(declared.pattern or "")
        self._reason = "stop" if declared.cut else "content_filter" if declared.block else None
        given = declared.replacement
        self._replacement = "[redacted]" if given is None else given
        self._text, self._at = "", 0
        self.ended: str | None = None

    def feed(self, piece: str, last: bool) -> str:
        text = self._text = self._text + piece
        certain, parts = len(text) if last else self._undecided(), []
        for match in self._pattern.finditer(text, self._at, timeout=_MOST_SECONDS):
            if match.start() >= certain:
                break
            if match[0]:
                parts.append(text[self._at : match.start()])
                if self._reason:
                    self.ended = self._reason
                    return "".join(parts)
                parts.append(self._replacement)
                self._at = match.end()
        parts.append(text[self._at : certain])
        self._at = max(self._at, certain)
        return "".join(parts)

    def _undecided(self) -> int:
        """The first place from which some way of matching runs into the end of the text."""
        if self._probe:
            try:
                found = self._probe.search(self._text, self._at, partial=True, timeout=0.05)
                return found.start() if found else len(self._text)
            except TimeoutError:
                self._probe = None  # There are too many ways. Hold the rest of the answer.
        return self._at


@cache
def _compiled(pattern: str) -> tuple[regex.Pattern[str], regex.Pattern[str] | None]:
    probe = _PIECE.sub(lambda m: f"(?:{_NEVER}|{m[0]})" if m[0] in _LOOKS_AHEAD else m[0], pattern)
    whole = regex.compile(pattern, regex.MULTILINE)
    try:
        return whole, regex.compile(f"(?:{probe}){_NEVER}", whole.flags)
    except regex.error:  # as for a verbose pattern that ends in a comment
        return whole, None


class _Function:
    ended: str | None = None

    def __init__(self, function: Callable[[str], object], *, by_line: bool) -> None:
        self._function, self._by_line, self._held = function, by_line, ""

    def feed(self, piece: str, last: bool) -> str:
        self._held += piece
        lines: Sequence[str] = ()
        if self._by_line:
            *lines, self._held = self._held.split("\n")
        rest = self._called(self._held) if last and (self._held or not self._by_line) else ""
        return "".join(self._called(line) + "\n" for line in lines) + rest

    def _called(self, text: str) -> str:
        if not isinstance(result := self._function(text), str):
            raise TypeError(f"it returned {type(result).__name__}, not text")
        return result


@cache
def _function(reference: str, code: str) -> Callable[[str], object]:
    file, _, name = reference.rpartition(":")
    module = ModuleType(f"okazu_filter_{digest_of(code)[:8]}")
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    try:
        exec(compile(code, file, "exec"), vars(module))
    except Exception as error:
        raise OkazuError(
            f"the filter {reference} does not load ({error!r}). Correct its code."
        ) from None
    if not callable(function := getattr(module, name, None)):
        raise OkazuError(f"{file} has no function {name}. Correct the filter's name.")
    return function  # type: ignore[no-any-return]
