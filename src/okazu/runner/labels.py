"""A request to a route that has labels: whatever it asks, the answer is one of them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

from okazu.catalog.behaviour import CHAT
from okazu.engines.labels import labels_of
from okazu.generation import Chat, GenerationRequest, JsonObject, Labels, Message, RequestError
from okazu.runner.routing import Route

_NOTES = {"title", "description", "$schema"}


def route_labels(route: Route) -> Labels | None:
    return labels_of(route.behaviour.labels, route.adapter.classifier if route.adapter else None)


def for_label(
    request: GenerationRequest, route: Route, plain: Callable[[str], str] = str
) -> GenerationRequest:
    """A text that is echoed is only to be scored or continued, which a head cannot do.

    A head reads plain text, in which `plain` escapes control tokens.
    """
    labels, given = route_labels(route), request.input
    if not labels or (request.echo and not route.is_head):
        return request
    chat = given if isinstance(given, Chat) else Chat(())
    for param, is_asked in (
        ("echo", request.echo),
        ("images", chat.images and route.is_head),
        ("use_beam_search", request.beams),
        ("tool_choice", chat.tools and chat.tool_choice == "required"),
        ("continue_final_message", chat.continued),
    ):
        if is_asked:
            raise _only_labels(route, f"{param} has no meaning", param)
    if request.schema is not None:
        if not (answers := _as_json(labels, request.schema)):
            raise _only_labels(
                route, "a schema must be for one text that may be one of them", "response_format"
            )
        labels = replace(labels, answers=answers)
    request = replace(request, schema=None, labels=labels)
    if route.is_head and route.behaviour.prompt_template != CHAT:
        if isinstance(given, str) and not request.verbatim:
            given = Chat((Message("user", given),))
        if isinstance(given, Chat):
            text = route.behaviour.as_one_text(given.messages, plain)
            return replace(request, input=text or " ", verbatim=True)
    return replace(request, input=replace(given, tools=())) if isinstance(given, Chat) else request


def _as_json(labels: Labels, schema: JsonObject) -> Mapping[str, str]:
    """For the schema of a text, or of an object with one text, each label that it admits."""
    known = schema.get("$defs")
    schema = {key: value for key, value in schema.items() if key != "$defs"}
    properties, name = schema.get("properties"), None
    if isinstance(properties, dict) and len(properties) == 1 and schema.get("type") == "object":
        [(name, inner)] = properties.items()
        is_plain = schema.keys() <= {
            *_NOTES,
            "type",
            "properties",
            "required",
            "additionalProperties",
        }
        if not is_plain or set(schema.get("required", ())) - {name} or not isinstance(inner, dict):
            return {}
        schema = inner
        if isinstance(known, dict) and inner.keys() - _NOTES == {"$ref"}:  # As pydantic's enums are
            named = known.get(str(inner["$ref"]).removeprefix("#/$defs/"))
            schema = named if isinstance(named, dict) else inner
    if schema.keys() - {*_NOTES, "type", "enum"} or schema.get("type", "string") != "string":
        return {}
    return {
        label: json.dumps(label if name is None else {name: label}, ensure_ascii=False)
        for label in labels.names
        if label in schema.get("enum", [label])
    }


def _only_labels(route: Route, cause: str, param: str) -> RequestError:
    name = route.adapter_name or route.model
    return RequestError(
        f"{name} answers with one of its labels, so {cause}. Leave out {param}.", param=param
    )
