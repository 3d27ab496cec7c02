"""Whether a value fits a schema. Patterns are read as JavaScript reads them."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import regex

from okazu.generation import JsonObject

_PATTERN_SECONDS = 1
_JAVASCRIPT = regex.compile(r"\\u\{(\p{AHex}{1,6})\}|\\k<(\w+)>|\[\^\]|\\.", regex.DOTALL)


def in_python(pattern: str) -> str:
    """The few things that JavaScript spells otherwise than the regex module."""

    def spelt(found: regex.Match[str]) -> str:
        if found[1]:
            return f"\\U{found[1]:0>8}"
        return f"(?P={found[2]})" if found[2] else r"[\s\S]" if found[0] == "[^]" else found[0]

    return _JAVASCRIPT.sub(spelt, pattern)


@lru_cache(maxsize=256)
def compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(in_python(pattern))


def validator_for(schema: JsonObject) -> Any:
    import jsonschema  # It is slow to import, and most servers never need it.
    from referencing import Registry

    kind = jsonschema.validators.validator_for(dict(schema), jsonschema.Draft202012Validator)
    # A $ref to the root would read its $schema, and go on with the validator that is not ours.
    unnamed = {key: value for key, value in schema.items() if key != "$schema"}
    return _extended(kind)(unnamed, registry=Registry())  # With an empty one, it fetches no $ref.


@cache
def _extended(kind: Any) -> Any:
    import jsonschema

    def pattern(validator: Any, given: str, value: object, _: object) -> Iterator[Any]:
        if isinstance(value, str) and not compiled(given).search(value, timeout=_PATTERN_SECONDS):
            yield jsonschema.ValidationError("")

    def multiple(validator: Any, given: float, value: object, _: object) -> Iterator[Any]:
        """In decimals, because 0.07 is no multiple of 0.01 in binary."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(given)):
            yield jsonschema.ValidationError("")

    checks = {"pattern": pattern, "multipleOf": multiple}
    return jsonschema.validators.extend(kind, checks)  # type: ignore[no-untyped-call]
