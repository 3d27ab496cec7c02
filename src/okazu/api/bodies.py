"""Read a request's JSON within limits. Only what was checked here may reach an engine."""

import asyncio
import codecs
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json, to_json
from starlette.requests import ClientDisconnect, Request

from okazu.errors import did_you_mean
from okazu.generation import RequestError, client_left

MAX_BODY_BYTES = 8 * 2**20
SLOW_CLIENT_SECONDS = 60
ANY = object()
"""As a neutral value: the field changes no answer, whatever it holds."""
_MOST_ARRIVING, _SMALL_BODY = 128 * 2**20, 2**16
_arriving = 0
_QUICK_BODY, _CHECKER = 2**12, ThreadPoolExecutor(2)
Body = TypeVar("Body", bound=BaseModel)


class Fields(BaseModel):
    """A null stands for an absent field. An unknown one is refused, so none is quietly ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    synonyms: ClassVar[Mapping[str, str]] = {}
    """Other names for a field. Where both come, the other name counts."""
    neutral: ClassVar[Mapping[str, object]] = {}
    """Fields that a client sends unasked, each with the value at which it changes nothing."""

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        known = {field.alias or name for name, field in cls.model_fields.items()}
        present = {
            name: value
            for name, value in values.items()
            if value is not None and cls.neutral.get(name) not in (value, ANY)
        }
        for synonym, name in cls.synonyms.items():
            if synonym in present:
                present[name] = present.pop(synonym)
        if (unknown := next((name for name in present if name not in known), None)) is not None:
            nearest = (
                "" if unknown in cls.neutral else did_you_mean(unknown, [*known, *cls.synonyms])
            )
            raise ValueError(f"{unknown[:100]} is not supported. Leave it out. {nearest}".strip())
        return present


async def read_body(request: Request, kind: type[Body]) -> Body:
    """The content type is not read, because `curl -d` sends JSON as a form."""
    global _arriving
    body = await read_bytes(request)
    if len(body) <= _QUICK_BODY:
        return parsed(body, kind)
    # A large schema takes seconds to check. What waits for that still counts as arriving.
    if _arriving > _MOST_ARRIVING:
        raise _crowded()
    _arriving += (weight := max(len(body), _SMALL_BODY))
    try:
        return await asyncio.get_running_loop().run_in_executor(_CHECKER, parsed, body, kind)
    finally:
        _arriving -= weight


def checked(values: object, kind: type[Body]) -> Body:
    """For values that came from a file or from Python, under the same limits."""
    try:
        return parsed(to_json(values), kind)
    except ValueError as error:
        raise RequestError(
            f"The values cannot be written as JSON ({error}). Use plain text and numbers."
        ) from None


def parsed(text: bytes | bytearray, kind: type[Body]) -> Body:
    try:
        # This parser also refuses lone surrogates, and nesting past 200 levels.
        values = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON ({error}). Send it as UTF-8.") from None
    if not isinstance(values, dict):
        raise RequestError("The body is not a JSON object. Put its fields between { and }.")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _explained(error.errors(include_url=False)[0]) from None


async def read_bytes(request: Request) -> bytearray:
    global _arriving
    too_large = RequestError(
        f"The body is over {MAX_BODY_BYTES // 2**20} MB. Split the request.",
        status=413,
        code="request_too_large",
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(SLOW_CLIENT_SECONDS):
            async for part in request.stream():
                body += part
                _arriving += len(part)
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
                if _arriving > _MOST_ARRIVING and len(body) > _SMALL_BODY:
                    raise _crowded()
    except ClientDisconnect:
        raise client_left() from None
    except TimeoutError:
        message = f"The body did not arrive within {SLOW_CLIENT_SECONDS} s. Send it again."
        raise RequestError(message, status=408) from None
    finally:
        _arriving -= len(body)
    return body.removeprefix(codecs.BOM_UTF8)


def _crowded() -> RequestError:
    message = "Too many large requests are arriving at once. Try again shortly."
    return RequestError(message, status=429, code="queue_full")


def _explained(problem: ErrorDetails) -> RequestError:
    param = ".".join(str(part)[:100] for part in problem["loc"])
    if problem["type"] == "missing":
        return RequestError(f"{param} is missing. Add it.", param=param)
    cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return RequestError(f"{param}: " * bool(param) + f"{cause}.", param=param or None)
