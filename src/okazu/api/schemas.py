"""Limits on the free-form JSON in a request: schemas, tools' parameters, template variables.

llama-server crashes on a deep one, and takes an invalid schema as leave to write anything.
"""

from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator
from pydantic_core import from_json, to_json

MAX_DEPTH, MAX_BYTES, MAX_PARTS = 64, 200_000, 5000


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
        level = [item for item in inner if isinstance(item, dict | list)]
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
        validator.check_schema(schema)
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


Bounded = Annotated[dict[str, Any], AfterValidator(_bounded)]
Schema = Annotated[Bounded, AfterValidator(_valid)]
