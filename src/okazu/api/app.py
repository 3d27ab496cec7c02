"""Every dialect's routes as one ASGI app. Its lifespan must put a Runner in `app.state.runner`."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Lifespan

from okazu.api.errors import error_response
from okazu.api.openai import routes as openai
from okazu.generation import RequestError

_ROUTES = [*openai.ROUTES]


def create_app(lifespan: Lifespan[Starlette]) -> Starlette:
    handlers = {RequestError: _refused, 405: _wrong_method}
    return Starlette(routes=_ROUTES, lifespan=lifespan, exception_handlers=handlers)


async def no_such_route(request: Request, _: Exception) -> Response:
    message = (
        f"There is no {request.url.path[:200]} here. OpenAI's clients need a base URL that ends in "
        f"/v1; the routes are {', '.join(route.path_format for route in _ROUTES)}."
    )
    return error_response(RequestError(message, status=404))


async def _refused(_: Request, error: Exception) -> Response:
    assert isinstance(error, RequestError)
    return error_response(error)


async def _wrong_method(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException) and error.headers
    message = f"This route does not take {request.method}. Use {error.headers['Allow']}."
    response = error_response(RequestError(message, status=405))
    response.headers.update(error.headers)
    return response
