"""Every dialect's routes as one ASGI app. Its lifespan must put a Runner in `app.state.runner`."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Lifespan

from okazu.api import (
    admin,
    anthropic,
    classify,
    feedback,
    generate,
    llama_server,
    openllm,
    playground,
    pooling,
    prompt,
    responses,
    tokens,
    usage,
)
from okazu.api.endpoints import Endpoint, openapi
from okazu.api.errors import error_response
from okazu.api.holding import within_memory
from okazu.api.openai import routes as openai
from okazu.generation import RequestError


async def _description(request: Request) -> Response:
    return JSONResponse(openapi(request.app.state.endpoints))


# To add a dialect, write a module that defines ENDPOINTS, and list it here.
DIALECTS = (
    openai,
    responses,
    anthropic,
    pooling,
    classify,
    openllm,
    generate,
    llama_server,
    tokens,
    feedback,
)
ENDPOINTS = [
    *(each for dialect in DIALECTS for each in dialect.ENDPOINTS),
    prompt.ENDPOINT,
    *usage.ENDPOINTS,
    *playground.ENDPOINTS,
    Endpoint("GET", "/openapi.json", _description),
]
HEALTH_PATHS = ("/livez", "/readyz", "/healthz", "/health")
OPEN_PATHS = (*HEALTH_PATHS, *playground.FILES, *playground.DOORS)
UNRATED_PATHS = (playground.MARKDOWN,)


def create_app(lifespan: Lifespan[Starlette] | None) -> Starlette:
    handlers = {RequestError: _refused, 404: no_such_route, 405: _wrong_method}
    routes = [each.route() for each in ENDPOINTS]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(within_memory)],
        lifespan=lifespan,
        exception_handlers=handlers,
    )
    app.state.endpoints = list(ENDPOINTS)
    return app


def add_admin_routes(app: Starlette) -> None:
    app.router.routes += [each.route() for each in admin.ENDPOINTS]
    app.state.endpoints += admin.ENDPOINTS


async def no_such_route(request: Request, _: Exception) -> Response:
    path = request.scope["path"][:200]
    if "/admin/" in path:
        fix = "The admin routes exist only where the server has an OKAZU_ADMIN_KEY."
    else:
        fix = "OpenAI's clients need a base URL that ends in /v1; /openapi.json lists the routes."
    return error_response(RequestError(f"There is no {path!a} here. {fix}", status=404))


async def _refused(_: Request, error: Exception) -> Response:
    assert isinstance(error, RequestError)
    return error_response(error)


async def _wrong_method(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException) and error.headers
    message = f"This route does not take {request.method}. Use {error.headers['Allow']}."
    response = error_response(RequestError(message, status=405))
    response.headers.update(error.headers)
    return response
