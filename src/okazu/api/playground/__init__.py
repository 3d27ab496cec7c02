"""The playground: its static files, which are open, and its list of models, which is not."""

import asyncio
from functools import partial
from pathlib import Path

from pydantic import Field
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, RedirectResponse, Response

from okazu.api.bodies import Fields, read_body
from okazu.api.endpoints import Endpoint, runner_of
from okazu.api.playground.markdown import as_html
from okazu.generation import JsonObject
from okazu.runner.routing import Route
from okazu.runner.runner import Runner

FILES = {
    "/playground": "page.html",
    "/playground/page.css": "page.css",
    **{
        f"/playground/{file.name}": file.name for file in sorted(Path(__file__).parent.glob("*.js"))
    },
}
DOORS = {"/": "playground", "/playground/": "../playground"}
"""Relative, so that they hold under a path prefix and behind a proxy."""
MARKDOWN = "/playground/markdown"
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
    return JSONResponse({"html": await asyncio.to_thread(as_html, body.text)})


async def _door(target: str, _: Request) -> Response:
    return RedirectResponse(target)


async def _models(request: Request) -> Response:
    runner = runner_of(request)
    cards = []
    for route in (each for each in runner.routes.listed if each.task == "generate"):
        name = runner.routes.name_of(route)
        cards.append(_card(runner, route, name))
        versions = runner.routes.versions(route.model, route.adapter.name) if route.adapter else ()
        for each in sorted(versions, key=lambda each: -(each.number or 0)) * (len(versions) > 1):
            cards.append(_card(runner, each, f"{name}@{each.version.partition('@')[2]}"))
    return JSONResponse(cards)


def _card(runner: Runner, route: Route, name: str) -> JsonObject:
    model, proof = runner.model(route), route.evidence
    evidence = proof and proof.model_dump(exclude={"tag"}) | {"result": proof.result}
    return {
        "id": name,
        "version": route.version,
        "takes_feedback": bool(runner.capture),
        "model": route.model,
        "rank": route.adapter.rank if route.adapter else None,
        "weights": model.facts.weight_type,
        "engine": runner.locked[route.model].engine,
        "chat": bool(model.chat_template(route.adapter)) and not route.behaviour.template,
        "defaults": route.behaviour.generation.model_dump(include={"temperature", "max_tokens"}),
        "reads_images": bool(model.encoder),
        "is_filtered": route.behaviour.hides,
        "evidence": evidence,
    }


ENDPOINTS = [
    *(Endpoint("GET", path, partial(_file, name)) for path, name in FILES.items()),
    *(Endpoint("GET", path, partial(_door, target)) for path, target in DOORS.items()),
    Endpoint("GET", "/playground/models", _models),
    Endpoint("POST", MARKDOWN, _markdown, MarkdownRequest),
]
