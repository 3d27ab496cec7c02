"""Limits on the free-form JSON in a request: schemas, tools' parameters, template variables.

llama-server crashes on a deep one, and takes an invalid schema as leave to write anything.
"""

import math
import sys
from functools import lru_cache
from typing import Annotated, Any

import regex
from pydantic import AfterValidator
from pydantic_core import from_json, to_json
from referencing.exceptions import Unresolvable

from okazu.engines.schemas.rewriting import held
from okazu.engines.schemas.validation import compiled
from okazu.errors import OkazuError
from okazu.generation import GenerationRequest, RequestError

_MOST_REPEATS = 10**6
MAX_DEPTH, MAX_BYTES, MAX_PARTS = 64, 200_000, 5000
_RANGES = [
    ("minimum", "maximum"),
    *((f"min{what}", f"max{what}") for what in ("Length", "Items", "Properties")),
]


def _bounded(value: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(value)) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 1000} kB. Shorten it")
    level: list[Any] = [value]
    parts = 0
    for _ in range(MAX_DEPTH):
        for each in level:
            reference = each.get("$ref") if isinstance(each, dict) else None
            if isinstance(reference, str) and not reference.startswith("#"):
                raise ValueError("a $ref points outside the schema. Put its target in $defs")
        inner = (
            item for each in level for item in (each.values() if isinstance(each, dict) else each)
        )
        items = list(inner)
        if any(isinstance(item, int) and abs(item) > sys.float_info.max for item in items):
            raise ValueError("a number in it is too large. Write it as a text")
        level = [item for item in items if isinstance(item, dict | list)]
        if (parts := parts + len(level)) > MAX_PARTS:
            raise ValueError(f"it has over {MAX_PARTS} objects and lists. Shorten it")
    if level:
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep. Flatten it with $defs")
    return value


def _valid(schema: dict[str, Any]) -> dict[str, Any]:
    _check(to_json(schema))
    return schema


@lru_cache(maxsize=32)
def _check(text: bytes) -> None:
    import jsonschema  # It is slow to import, and most servers never need it.

    schema = from_json(text)
    newest = jsonschema.Draft202012Validator
    named = isinstance(schema.get("$schema"), str)
    validator = jsonschema.validators.validator_for(schema, newest) if named else newest
    try:
        formats = jsonschema.FormatChecker(())
        formats.checks("regex", regex.error)(
            lambda text: not isinstance(text, str) or _is_pattern(text)
        )
        validator.check_schema(schema, format_checker=formats)  # type: ignore[call-arg]
    except OverflowError:
        raise ValueError("a pattern repeats something too many times. Lower the count") from None
    except RecursionError:
        raise ValueError("it is nested too deeply. Flatten it") from None
    except jsonschema.SchemaError as error:
        where = error.json_path[:200]
        if error.validator == "format":
            raise ValueError(f"the value at {where} is not supported. Simplify it") from None
        raise ValueError(
            f"it is not a valid JSON Schema at {where}: {error.message[:200]}"
        ) from None
    _check_ranges(schema)


def _is_pattern(text: str) -> bool:
    """The regex module writes out a repeat's least count, so nested ones would fill the memory."""
    counts = (int(each[:9]) or 1 for each in regex.findall(r"\)[?*+]?\{(\d+)", text))
    plain = sum(int(each[:9]) for each in regex.findall(r"(?<!\\[pPu])\{(\d+)", text))
    if math.prod(counts) * max(plain, 1) > _MOST_REPEATS:
        raise OverflowError
    return bool(compiled(text))


def _check_ranges(value: object) -> None:
    """llama-server would build a grammar without end for a range that holds nothing."""
    if isinstance(value, dict):
        for least, most in _RANGES:
            low, high = value.get(least), value.get(most)
            if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
                raise ValueError(f"its {least} is above its {most}, so nothing fits. Correct it")
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_ranges(each)


Bounded = Annotated[dict[str, Any], AfterValidator(_bounded)]
Schema = Annotated[Bounded, AfterValidator(_valid)]


@lru_cache(maxsize=256)
def check_declared(text: str) -> None:
    """As a request's would be checked, but once, and before any request depends on it."""
    try:
        held(GenerationRequest("", schema=_valid(_bounded(dict(from_json(text))))), native=False)
    except (ValueError, TypeError, RequestError) as error:
        raise OkazuError(f"json_schema: {str(error).rstrip('.')}.") from None
    except (RecursionError, TimeoutError, Unresolvable):
        raise OkazuError("json_schema: a $ref or a pattern leads nowhere. Correct it.") from None
