"""The playground: three static files, which are open, and its list of models, which is not."""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response

from okazu.api.endpoints import Endpoint, runner_of
from okazu.generation import JsonObject
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.store.evidence import read_evidence

FILES = {
    "/playground": "page.html",
    "/playground/page.css": "page.css",
    "/playground/page.js": "page.js",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


async def _file(name: str, _: Request) -> Response:
    return FileResponse(Path(__file__).with_name(name), headers=_HEADERS)


async def _models(request: Request) -> Response:
    runner = runner_of(request)
    return JSONResponse(
        [_card(runner, route) for route in runner.routes.listed if route.task == "generate"]
    )


def _card(runner: Runner, route: Route) -> JsonObject:
    supervisor, link = runner.supervisors[route.model], route.evidence
    evidence = None
    if link and runner.store.has(link.tag):
        found = read_evidence(runner.store.get(link.tag))
        evidence = found.model_dump(include={"engine", "checks"})
        evidence |= {"passed": found.passed, "as_served": link.as_served}
    return {
        "id": runner.routes.name_of(route),
        "model": route.model,
        "rank": route.adapter.rank if route.adapter else None,
        "weights": supervisor.model.facts.weight_type,
        "engine": supervisor.engine_name,
        "chat": bool(supervisor.model.chat_template(route.adapter))
        and not route.behaviour.template,
        "evidence": evidence,
    }


ENDPOINTS = [
    *(Endpoint("GET", path, partial(_file, name)) for path, name in FILES.items()),
    Endpoint("GET", "/playground/models", _models),
]
