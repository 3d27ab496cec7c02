"""`POST /v1/feedback`: mark or correct a captured answer."""

import re
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from okazu.api.bodies import Fields, read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.sampling import MAX_SEQUENCES

_RATINGS = {
    "good": True,
    "1": True,
    "true": True,
    "bad": False,
    "-1": False,
    "0": False,
    "false": False,
}


def _answer_id(text: str) -> str:
    if not (found := re.fullmatch(r"(?:[a-z]+[-_])?([0-9a-f]{32})", text)):
        raise ValueError("it is no answer's id. Send the reply's id, or its X-Okazu-Answer header")
    return found[1]


def _is_good(rating: object) -> bool:
    if (found := _RATINGS.get(str(rating).lower())) is None:
        raise ValueError('give "good" or "bad"')
    return found


class FeedbackRequest(Fields):
    synonyms: ClassVar = {"good": "rating"}

    id: Annotated[str, AfterValidator(_answer_id)]
    index: int = Field(0, ge=0, lt=MAX_SEQUENCES)
    rating: Annotated[bool, BeforeValidator(_is_good, json_schema_input_type=str)] | None = None
    correction: str | None = Field(None, pattern=r"\S")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.rating is None and self.correction is None:
            raise ValueError('give a correction, or a rating of "good" or "bad"')
        return self


async def _feedback(request: Request) -> Response:
    runner, body = runner_of(request), await read_body(request, FeedbackRequest)
    await runner.feedback(body.id, body.index, body.rating, body.correction)
    return JSONResponse({"id": body.id, "object": "feedback"})


ENDPOINTS = [Endpoint("POST", "/v1/feedback", _feedback, FeedbackRequest)]
