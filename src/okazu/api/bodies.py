"""Read a request's JSON within limits. Only what was checked here may reach an engine."""

import asyncio
import codecs
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails, from_json, to_json
from starlette.requests import ClientDisconnect, Request

from okazu.api.endpoints import runner_of
from okazu.api.ignored import SCOPE_KEY, Validation, ignore, log_once, names_of
from okazu.api.unsupported import SPELLINGS
from okazu.errors import did_you_mean
from okazu.generation import RequestError, client_left

MAX_BODY_BYTES = 8 * 2**20
_MOST_WITH_IMAGES, _MOST_MARKS = 96 * 2**20, 2**20
"""On a server that reads images. Beyond the usual size, a body is to be a few long strings."""
SLOW_CLIENT_SECONDS = 60
ANY = object()
"""As a neutral value: the field changes no answer, though its name is close to one that does."""
_MOST_ARRIVING, _SMALL_BODY = 128 * 2**20, 2**16
_arriving = 0
_QUICK_BODY, _CHECKER = 2**12, ThreadPoolExecutor(2)
Body = TypeVar("Body", bound=BaseModel)


class Fields(BaseModel):
    """A null stands for an absent field. An unknown one is ignored, and named in the reply.

    It is refused if it is known to change the answer, or if it is a near miss of a known field.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    synonyms: ClassVar[Mapping[str, str]] = {}
    """Other names for a field. Where both come, the other name counts."""
    neutral: ClassVar[Mapping[str, object]] = {}
    """Fields that count as absent at this value. An undeclared one is refused at any other."""
    unsupported: ClassVar[Mapping[str, object]] = {}
    """Fields that would change the answer, unless they are declared: see `unsupported.py`."""
    closed: ClassVar[bool] = False
    """Whether every unknown field is refused, as it is where okazu itself is the client."""

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        known = {field.alias or name for name, field in cls.model_fields.items()}
        known |= cls.synonyms.keys()
        present = {}
        for name, value in values.items():
            if value is None or cls.neutral.get(name) in (value, ANY):
                continue
            if name in known:
                present[name] = value
            else:
                cls._pass_over(name, value, known, info)
        for synonym, name in cls.synonyms.items():
            if synonym in present:
                present[name] = present.pop(synonym)
        return present

    @classmethod
    def _pass_over(
        cls, name: str, value: object, known: Collection[str], info: ValidationInfo
    ) -> None:
        if cls.closed:
            fix = f"Leave it out. {did_you_mean(name, known)}"
        elif name in cls.unsupported or name in cls.neutral:
            usual = cls.unsupported.get(name)
            if value == usual or (usual is False and not value):
                return
            ours = (n for names in SPELLINGS if name in names for n in names if n in known)
            fix = f"Use {other}" if (other := next(ours, None)) else "Leave it out"
        else:
            ignore(name, known, info, cls.unsupported)
            return
        raise ValueError(f"{name[:100]} is not supported. {fix}")


async def read_body(request: Request, kind: type[Body]) -> Body:
    """The content type is not read, because `curl -d` sends JSON as a form."""
    is_chat = {"messages", "input"} & kind.model_fields.keys()
    most = _MOST_WITH_IMAGES if is_chat and runner_of(request).reads_images else MAX_BODY_BYTES
    body, ignored = await _parsed_soon(await read_bytes(request, most), kind)
    request.scope[SCOPE_KEY] = ignored
    log_once(ignored)
    return body


async def _parsed_soon(text: bytearray, kind: type[Body]) -> tuple[Body, list[str]]:
    global _arriving
    if len(text) <= _QUICK_BODY:
        return _parsed(text, kind)
    # A large schema takes seconds to check. What waits for that still counts as arriving.
    if _arriving > _MOST_ARRIVING:
        raise _crowded()
    _arriving += (weight := max(len(text), _SMALL_BODY))
    try:
        return await asyncio.get_running_loop().run_in_executor(_CHECKER, _parsed, text, kind)
    finally:
        _arriving -= weight


def checked(values: object, kind: type[Body]) -> Body:
    """For values that came from a file or from Python, under the same limits."""
    try:
        body, ignored = _parsed(to_json(values), kind)
    except ValueError as error:
        raise RequestError(
            f"The values cannot be written as JSON ({error}). Use plain text and numbers."
        ) from None
    log_once(ignored)
    return body


def _parsed(text: bytes | bytearray, kind: type[Body]) -> tuple[Body, list[str]]:
    """With the names of the fields that it ignores."""
    if len(text) > MAX_BODY_BYTES and sum(map(text.count, b",[{")) > _MOST_MARKS:
        raise _too_large(MAX_BODY_BYTES)
    try:
        # This parser also refuses lone surrogates, and nesting past 200 levels.
        values = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON ({error}). Send it as UTF-8.") from None
    if not isinstance(values, dict):
        raise RequestError("The body is not a JSON object. Put its fields between { and }.")
    ignored = Validation()
    try:
        return kind.model_validate(values, context=ignored), names_of(ignored)
    except ValidationError as error:
        raise _explained(error.errors(include_url=False)[0]) from None


def _too_large(most: int) -> RequestError:
    message = f"The body is over {most // 2**20} MB. Split the request."
    return RequestError(message, status=413, code="request_too_large")


async def read_bytes(request: Request, most: int = MAX_BODY_BYTES) -> bytearray:
    global _arriving
    if int(request.headers.get("content-length", 0)) > most:
        raise _too_large(most)
    body = bytearray()
    try:
        async with asyncio.timeout(SLOW_CLIENT_SECONDS):
            async for part in request.stream():
                body += part
                _arriving += len(part)
                if len(body) > most:
                    raise _too_large(most)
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
    sentence = cause if cause.endswith("?") else f"{cause}."
    return RequestError(f"{param}: " * bool(param) + sentence, param=param or None)
