"""A pattern's tokens, written again so that they match only the texts within a range of lengths."""

import math
from collections.abc import Iterator
from itertools import product

Tokens = list[tuple[str, str]]
_Span = tuple[Tokens, int, float]
"""An atom or a group, with the least and the greatest number of times that it comes."""

_MOST_WAYS = 128


class _TooComplex(Exception):
    pass


def alternatives(tokens: Tokens) -> Iterator[Tokens]:
    depth = start = 0
    for index, token in enumerate(tokens):
        depth += (token[0] == "open") - (token == ("plain", ")"))
        if token == ("plain", "|") and not depth:
            yield tokens[start:index]
            start = index + 1
    yield tokens[start:]


def within(way: Tokens, least: int, most: int | None) -> list[Tokens] | None:
    """Alternatives that match just those of its texts. None if they would be too many."""
    limit, spans = math.inf if most is None else most, _spans(way)
    shortest, longest = _widths(spans)
    if least <= shortest and longest <= limit:
        return [way]
    found: list[Tokens] = []
    try:
        for steps, flat in enumerate(todo := _flattened(spans)):
            if len(found) > _MOST_WAYS or steps > 4 * _MOST_WAYS:
                return None
            shortest, longest = _widths(flat)
            if least <= shortest and longest <= limit:
                found.append([token for span in flat for token in _written(span)])
            elif shortest <= limit and least <= longest:
                todo += _narrowed(flat, least, limit)
    except _TooComplex:
        return None
    return found


def _spans(way: Tokens) -> list[_Span]:
    spans: list[_Span] = []
    depth = 0
    for kind, text in way:
        if depth:
            spans[-1][0].append((kind, text))
        elif kind != "count":
            spans.append(([(kind, text)], 1, 1))
        elif spans:
            counts = {"*": "0,", "+": "1,", "?": "0,1"}.get(text, text[1:-1])
            low, comma, high = counts.partition(",")
            spans[-1] = spans[-1][0], int(low), int(high or low) if high or not comma else math.inf
        depth += (kind == "open") - ((kind, text) == ("plain", ")"))
    return spans


def _width(tokens: Tokens) -> tuple[float, float]:
    if len(tokens) == 1:
        return 1, 1
    widths = [_widths(_spans(way)) for way in alternatives(tokens[1:-1])]
    return min(low for low, _ in widths), max(high for _, high in widths)


def _widths(spans: list[_Span]) -> tuple[float, float]:
    sized = [(_width(tokens), low, high) for tokens, low, high in spans]
    return (
        sum(width[0] * low for width, low, _ in sized),
        sum(width[1] * high for width, _, high in sized if width[1] and high),
    )


def _flattened(spans: list[_Span]) -> list[list[_Span]]:
    """Alternatives in which every span has one width."""
    ways: list[list[_Span]] = [[]]
    for tokens, low, high in spans:
        shortest, longest = _width(tokens)
        if shortest == longest:
            choices = [[(tokens, low, high)] if longest else []]
        elif high <= 1:
            inner = [flat for way in alternatives(tokens[1:-1]) for flat in _flattened(_spans(way))]
            choices = inner * bool(high) + [[]] * (not low)
        else:
            raise _TooComplex
        if len(ways) * len(choices) > _MOST_WAYS:
            raise _TooComplex
        ways = [way + choice for way, choice in product(ways, choices)]
    return ways


def _narrowed(spans: list[_Span], least: int, most: float) -> list[list[_Span]]:
    """One open count takes what the bounds leave. Of several, the narrowest is split in two."""
    loose = [index for index, (_, low, high) in enumerate(spans) if low != high]
    index = min(loose, key=lambda each: spans[each][2] - spans[each][1])
    (tokens, low, high), before, after = spans[index], spans[:index], spans[index + 1 :]
    counts: list[tuple[int, float]] = [(low, low), (low + 1, high)]
    if len(loose) == 1:
        fixed, width = _widths(before + after)[0], _width(tokens)[0]
        room = most if most == math.inf else (most - fixed) // width
        counts = [(max(low, math.ceil((least - fixed) / width)), min(high, room))]
    return [[*before, (tokens, a, b), *after] for a, b in counts if a <= b]


def _written(span: _Span) -> Tokens:
    tokens, low, high = span
    count = f"{{{low},{'' if high == math.inf else int(high)}}}"
    return tokens if low == high == 1 else [*tokens, ("count", count)]
