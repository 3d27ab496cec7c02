"""The playground: three static files, which are open, and its list of models, which is not."""

import asyncio
from functools import partial
from pathlib import Path

from markdown_it import MarkdownIt
from pydantic import Field
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, RedirectResponse, Response

from okazu.api.bodies import Fields, read_body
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
DOORS = {"/": "playground", "/playground/": "../playground"}
"""Relative, so that they hold under a path prefix and behind a proxy."""
MARKDOWN = "/playground/markdown"
# It escapes HTML and drops unsafe links. An image would ask another host.
_RENDERER = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable("image")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


async def _file(name: str, _: Request) -> Response:
    return FileResponse(Path(__file__).with_name(name), headers=_HEADERS)


class MarkdownRequest(Fields):
    text: str = Field(max_length=200_000)


async def _markdown(request: Request) -> Response:
    body = await read_body(request, MarkdownRequest)
    return JSONResponse({"html": await asyncio.to_thread(_RENDERER.render, body.text)})


async def _door(target: str, _: Request) -> Response:
    return RedirectResponse(target)


async def _models(request: Request) -> Response:
    runner = runner_of(request)
    cards = []
    for route in (each for each in runner.routes.listed if each.task == "generate"):
        name = runner.routes.name_of(route)
        cards.append(_card(runner, route, name))
        versions = runner.routes.versions(route.model, route.adapter.name) if route.adapter else ()
        for each in sorted(versions, key=lambda each: -each.number) * (len(versions) > 1):
            cards.append(_card(runner, each, f"{name}@{each.version.partition('@')[2]}"))
    return JSONResponse(cards)


def _card(runner: Runner, route: Route, name: str) -> JsonObject:
    supervisor, link = runner.supervisors[route.model], route.evidence
    evidence = None
    if link and runner.store.has(link.tag):
        found = read_evidence(runner.store.get(link.tag))
        evidence = found.model_dump(include={"engine", "checks"})
        evidence |= {"passed": found.passed, "as_served": link.as_served}
    return {
        "id": name,
        "takes_feedback": bool(runner.capture),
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
    *(Endpoint("GET", path, partial(_door, target)) for path, target in DOORS.items()),
    Endpoint("GET", "/playground/models", _models),
    Endpoint("POST", MARKDOWN, _markdown, MarkdownRequest),
]
