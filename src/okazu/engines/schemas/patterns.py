"""A string's pattern, spelt with plain ranges alone, for the text between the JSON's quotes.

llama.cpp skips a pattern that has \\d or lacks its anchors, and lets `.` match the closing quote.
xgrammar takes every pattern as anchored, and knows no \\p.
"""

from collections.abc import Collection
from functools import cache, lru_cache

import regex

from okazu.engines.schemas.lengths import Tokens, alternatives, within
from okazu.engines.schemas.validation import in_python

_TOKEN = regex.compile(
    r"(?P<open>\((?:\?:|\?P?<\w+>|(?!\?)))|(?P<plain>[|)^$])"
    r"|(?P<count>[*+?]|\{\d+(?:,\d*)?\})\??"
    r"|(?P<atom>\[\^?(?:\\.|[^]\\])+\]|\\[pP]\{[^}]+\}|\\x..|\\u....|\\U.{8}|\\[dDwWsSnrtfv\W_]|[^\\(])",
    regex.DOTALL,
)
_ESCAPED = {'"': r"\\\"", "\\": r"\\\\", "\n": r"\\n", "\t": r"\\t"}
_ANY = r"[\s\S]"
_MOST_ATOMS = 300


@lru_cache(maxsize=256)
def spelt_out(pattern: str, least: int = 0, most: int | None = None) -> str | None:
    """None if it looks around or refers back, or if its length cannot be kept within the bounds."""
    text, at, tokens = in_python(pattern), 0, []
    while found := _TOKEN.match(text, at):
        kind = str(found.lastgroup)
        tokens.append((kind, "(" if kind == "open" else found[kind]))
        at = found.end()
    if at < len(text) or len({each for kind, each in tokens if kind == "atom"}) > _MOST_ATOMS:
        return None
    bounded = [within(_anchored(way), least, most) for way in alternatives(tokens)]
    if None in bounded or not any(bounded):
        return None
    spelt = [[_spelt(*token) for token in way] for ways in bounded for way in ways or ()]
    if any(None in way for way in spelt):
        return None
    return "^(" + "|".join("".join(map(str, way)) for way in spelt) + ")$"


def none_of(words: Collection[str]) -> str:
    """A pattern for every text but these."""

    def after(start: str) -> str:
        nexts = sorted({w[len(start)] for w in words if w.startswith(start) and w != start})
        codes = [f"\\U{ord(each):08x}" for each in nexts]
        ways = [code + after(start + each) for code, each in zip(codes, nexts, strict=True)]
        ways.append(f"[^{''.join(codes)}]{_ANY}*" if codes else f"{_ANY}+")
        return f"({'|'.join(ways)})" + "?" * (start not in words)

    return f"^{after('')}$"


def _anchored(way: Tokens) -> Tokens:
    anything = [("atom", _ANY), ("count", "*")]
    way = way[1:] if way[:1] == [("plain", "^")] else anything + way
    way = way[:-1] if way[-1:] == [("plain", "$")] else way + anything
    return way or [("atom", "a"), ("count", "{0}")]


def _spelt(kind: str, text: str) -> str | None:
    if kind == "atom":
        return _ranges(text)
    return None if text in ("^", "$") else text


@lru_cache(maxsize=1024)
def _ranges(atom: str) -> str | None:
    """\\d and \\w are ASCII's in JavaScript and Unicode's in Python. A character must fit both."""
    matcher = regex.compile(
        f"(?:(?={atom})(?a:{atom}))+" if r"\p" not in atom.lower() else f"(?:{atom})+"
    )
    spans = (each.span() for each in matcher.finditer(_characters()))
    runs = "".join(
        f"{_code(max(start, low))}-{_code(min(end - 1, high))}"
        for start, end in spans
        for low, high in (
            (0x20, 0x21),
            (0x23, 0x5B),
            (0x5D, 0x7E),
            (0xA0, 0xD7FF),
            (0xE000, 0x1FFFF),
        )
        if max(start, low) <= min(end - 1, high)
    )
    ways = [f"[{runs}]"] * bool(runs) + [v for k, v in _ESCAPED.items() if matcher.match(k)]
    return f"({'|'.join(ways)})" if ways else None


def _code(point: int) -> str:
    """In a spelling that llama.cpp and xgrammar both read."""
    return f"\\u{point:04X}" if point <= 0xFFFF else chr(point)


@cache
def _characters() -> str:
    return "".join(map(chr, range(0x20000)))
