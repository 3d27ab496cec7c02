"""A range of numbers, or of multiples, as a list of values or as a pattern of digits."""

import math
from fractions import Fraction
from typing import Any

from okazu.generation import JsonObject

MOST_VALUES = 1001
_DECIMALS, _LARGEST = 12, 10**15 - 1
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
KEYWORDS = (*_BOUNDS, "multipleOf")


def values(schema: JsonObject) -> list[Any] | None:
    """All that fit, if they are few."""
    if not (step := _step(schema)):
        return None
    low, high = _steps(schema, step)
    if high - low >= MOST_VALUES:
        return None
    found = (count * step for count in range(low, high + 1))
    return [int(each) if each.denominator == 1 else float(each) for each in found]


def digits(schema: JsonObject) -> str | None:
    """None where no pattern says it, as for the multiples of 7. Empty where nothing fits."""
    step = _step(schema) or Fraction(1, 10**_DECIMALS)
    places = next((n for n in range(_DECIMALS + 1) if (step * 10**n).denominator == 1), None)
    if places is None:
        return None
    unit = int(step * 10**places)
    block = next((10**n for n in range(4) if 10**n % unit == 0), None)
    if block is None or (places and unit > 1):
        return None
    low, high = (count * unit for count in _steps(schema, step))
    parts = [
        f"{sign}({'|'.join(_magnitudes(least, most, places, unit, block))})"
        for sign, least, most in (("", max(low, 0), high), ("-", max(-high, unit), -low))
        if least <= most
    ]
    return f"^({'|'.join(parts)})$" if parts else ""


def is_unbounded(schema: JsonObject) -> bool:
    """Zod gives every integer the bounds that JavaScript has."""
    return _steps(schema, Fraction(1)) == (-_LARGEST, _LARGEST)


def whole_bounds(schema: JsonObject) -> dict[str, int]:
    """An integer's bounds, each by one keyword: llama.cpp reads only one of two."""
    low, high = _steps(schema, Fraction(1))
    bounds = {"minimum": low, "maximum": high}
    return {key: bound for key, bound in bounds.items() if abs(bound) != _LARGEST}


def without_flags(schema: JsonObject) -> dict[str, Any]:
    """With draft 4's exclusive bounds as later drafts write them."""
    node = dict(schema)
    for key in ("minimum", "maximum"):
        flag = f"exclusive{key.title()}"
        if isinstance(node.get(flag), bool) and node.pop(flag) and key in node:
            node[flag] = node.pop(key)
    return node


def are_apart(a: JsonObject, b: JsonObject, kind: str) -> bool:
    """Whether two ranges share no number that a grammar can write."""
    step = Fraction(1) if kind == "integer" else Fraction(1, 10 ** (2 * _DECIMALS))
    lows, highs = zip(_steps(a, step), _steps(b, step), strict=True)
    return bool(max(lows) > min(highs))


def _step(schema: JsonObject) -> Fraction | None:
    step = Fraction(str(schema["multipleOf"])) if "multipleOf" in schema else None
    return Fraction((step or 1).numerator) if schema["type"] == "integer" else step


def _steps(schema: JsonObject, step: Fraction) -> tuple[int, int]:
    """The least and the greatest multiple of `step` that fit, counted in steps."""
    given = {
        key: Fraction(str(schema[key])) / step for key in _BOUNDS if _is_bound(schema.get(key))
    }
    lows, highs = [math.ceil(-_LARGEST / step)], [math.floor(_LARGEST / step)]
    for key, bound in given.items():
        # In draft 4, a flag beside the bound makes it exclusive.
        is_open = key.startswith("exclusive") or schema.get(f"exclusive{key.title()}") is True
        if key.lower().endswith("minimum"):
            lows.append(math.floor(bound) + 1 if is_open else math.ceil(bound))
        else:
            highs.append(math.ceil(bound) - 1 if is_open else math.floor(bound))
    return max(lows), min(highs)


def _is_bound(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _magnitudes(low: int, high: int, places: int, unit: int, block: int) -> list[str]:
    """`low` and `high` count in the last place. Multiples of `unit` end alike in every `block`."""
    if unit > 1:
        first, last = max(1, -(-low // block)), (high + 1) // block - 1
        if first > last:
            return [str(each) for each in range(low, high + 1, unit)]
        edges = [*range(low, first * block, unit), *range((last + 1) * block, high + 1, unit)]
        endings = "|".join(str(block + each)[1:] for each in range(0, block, unit))
        return [*map(str, edges), f"({'|'.join(_magnitudes(first, last, 0, 1, 1))})({endings})"]
    least, most = (str(each).zfill(places + 1) for each in (low, high))
    return [
        _between(
            least if length == len(least) else "1".ljust(length, "0"),
            most if length == len(most) else "9" * length,
            length - places,
        )
        for length in range(len(least), len(most) + 1)
    ]


def _between(low: str, high: str, whole: int) -> str:
    """Two rows of digits of one length, of which the first `whole` stand before the point."""
    if not low:
        return ""
    may_end, rest = not low.strip("0"), len(low) - 1
    if may_end and not high.strip("9") and whole >= 0:
        fraction = len(low) - whole
        return f"[0-9]{{{whole}}}" * bool(whole) + rf"(\.[0-9]{{1,{fraction}}})?" * bool(fraction)
    if may_end and not high.strip("9"):
        return f"[0-9]{{0,{len(low)}}}"
    zeros, nines, first, last = "0" * rest, "9" * rest, int(low[0]), int(high[0])
    spans = [(first, first, low[1:], high[1:])]
    if first < last:
        spans = [(first, first, low[1:], nines), (first + 1, last - 1, zeros, nines)]
        spans.append((last, last, zeros, high[1:]))
    ways = (f"[{a}-{b}]{_between(c, d, whole - 1)}" for a, b, c, d in spans if a <= b)
    pattern = r"\." * (whole == 0) + f"({'|'.join(ways)})"
    return f"({pattern})?" if may_end and whole <= 0 else pattern
