"""Read a request's JSON within limits. Only what was checked here may reach an engine."""

import codecs
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.requests import ClientDisconnect, Request

from okazu.errors import did_you_mean
from okazu.generation import RequestError, client_left

MAX_BODY_BYTES = 8 * 2**20
Body = TypeVar("Body", bound=BaseModel)


class Fields(BaseModel):
    """A null stands for an absent field. An unknown one is refused, so none is quietly ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        known = {field.alias or name for name, field in cls.model_fields.items()}
        present = {name: value for name, value in values.items() if value is not None}
        if unknown := next((name for name in present if name not in known), None):
            raise ValueError(
                f"{unknown[:100]} is not supported. Leave it out. {did_you_mean(unknown, known)}"
            )
        return present


async def read_body(request: Request, kind: type[Body]) -> Body:
    """The content type is not read, because `curl -d` sends JSON as a form."""
    try:
        # This parser also refuses lone surrogates, and nesting past 200 levels.
        values = from_json(await _bytes(request), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON ({error}). Send it as UTF-8.") from None
    if not isinstance(values, dict):
        raise RequestError("The body is not a JSON object. Put its fields between { and }.")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise _explained(error.errors(include_url=False)[0]) from None


async def _bytes(request: Request) -> bytearray:
    too_large = RequestError(
        f"The body is over {MAX_BODY_BYTES // 2**20} MB. Split the request.",
        status=413,
        code="request_too_large",
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise client_left() from None
    return body.removeprefix(codecs.BOM_UTF8)


def _explained(problem: ErrorDetails) -> RequestError:
    param = ".".join(str(part)[:100] for part in problem["loc"])
    if problem["type"] == "missing":
        return RequestError(f"{param} is missing. Add it.", param=param)
    cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return RequestError(f"{param}: " * bool(param) + f"{cause}.", param=param or None)
