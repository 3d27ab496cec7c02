"""A route, with what its OpenAPI description needs."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from okazu.api.ignored import naming_ignored
from okazu.api.spans import describing_span
from okazu.runner.runner import Runner


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    body: type[BaseModel] | None = None

    def route(self, prefix: str = "") -> Route:
        around = [Middleware(naming_ignored), Middleware(describing_span)] if self.body else []
        return Route(prefix + self.path, self.handler, methods=[self.method], middleware=around)


def runner_of(request: Request) -> Runner:
    runner: Runner = request.app.state.runner
    return runner


def openapi(endpoints: Iterable[Endpoint]) -> dict[str, Any]:
    endpoints = list(endpoints)
    references, definitions = models_json_schema(
        [(each.body, "validation") for each in endpoints if each.body],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, dict[str, object]] = {}
    for each in endpoints:
        route = each.route()
        operation: dict[str, object] = {
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in route.param_convertors
            ],
            "responses": {"default": {"description": "The answer, or an error in OpenAI's shape."}},
        }
        if each.body:
            content = {"application/json": {"schema": references[each.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(route.path_format, {})[each.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "okazu", "version": "1"},
        "paths": paths,
        "components": {"schemas": definitions["$defs"]},
    }
