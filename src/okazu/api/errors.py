"""Errors in OpenAI's shape."""

from starlette.responses import JSONResponse

from okazu.generation import JsonObject, RequestError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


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


def error_response(error: RequestError) -> JSONResponse:
    response = JSONResponse(error_body(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after)
    elif error.status in (409, 500):  # OpenAI's and OpenLLM's clients would try these again.
        response.headers["X-Should-Retry"] = "false"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
