"""Errors in OpenAI's shape, or in Anthropic's on its routes."""

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from okazu.generation import JsonObject, RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> JsonObject:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(error),
            "type": _TYPES.get(error.status, usual),
            "param": error.param,
            "code": error.code,
        }
    }


def anthropic_error(error: RequestError) -> JsonObject:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ANTHROPIC_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class _Refusal(JSONResponse):
    def __init__(self, error: RequestError) -> None:
        super().__init__(error_body(error), error.status)
        # Not the error itself, whose traceback would keep the request's frames in a cycle.
        self._for_anthropic = anthropic_error(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "/v1/messages" in scope["path"]:
            self.body = self.render(self._for_anthropic)
            self.headers["Content-Length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def error_response(error: RequestError) -> JSONResponse:
    response = _Refusal(error)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after)
    elif error.status in (409, 500):  # OpenAI's and OpenLLM's clients would try these again.
        response.headers["X-Should-Retry"] = "false"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
