"""A record's tools and tool calls, as the APIs and ShareGPT's format write them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from okazu.errors import OkazuError
from okazu.generation import Message, Tool, ToolCall


def read_tools(given: object) -> tuple[Tool, ...]:
    listed = given if isinstance(given, list) else [given]
    functions = _functions(
        [function for each in listed for function in _unwrapped(each)],
        "The tools are not a JSON list of functions. Give each a name and parameters.",
    )
    no_parameters = {"type": "object", "properties": {}}
    return tuple(
        Tool(each["name"], each.get("description") or "", each.get("parameters") or no_parameters)
        for each in functions
    )


def _unwrapped(tool: Any) -> list[object]:
    """Bedrock's, Anthropic's and Vertex's, as OpenAI spells a function."""
    match tool:
        case {"toolSpec": {"inputSchema": {"json": schema}} as spec}:
            return [{**spec, "parameters": schema}]
        case {"cachePoint": dict()}:
            return []
        case {"input_schema": schema}:
            return [{**tool, "parameters": schema}]
        case {"functionDeclarations": list(found)} | {"function_declarations": list(found)}:
            return [_with_json_types(each) for each in found]
    return [tool]


def _with_json_types(value: object) -> object:
    """Vertex writes a schema's types in capitals."""
    if not isinstance(value, dict):
        return list(map(_with_json_types, value)) if isinstance(value, list) else value
    renamed = dict.fromkeys(("parametersJsonSchema", "parameters_json_schema"), "parameters")
    return {
        renamed.get(k, k): v.lower() if k == "type" and isinstance(v, str) else _with_json_types(v)
        for k, v in value.items()
    }


def read_calls(given: object, number: int) -> tuple[ToolCall, ...]:
    """`number` is their message's."""
    problem = (
        f'Message {number} has a bad tool call. Write it as {{"name": "...", "arguments": {{}}}}.'
    )
    calls = []
    for index, each in enumerate(_functions(given, problem)):
        arguments = each.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise OkazuError(problem) from None
        if not isinstance(arguments, dict):
            raise OkazuError(problem)
        name, text = (
            str(each.get("id") or f"call_{number}_{index}"),
            json.dumps(arguments, ensure_ascii=False),
        )
        calls.append(ToolCall(name, each["name"], text))
    return tuple(calls)


def answered_call(fields: Mapping[str, Any], earlier: Sequence[Message]) -> str:
    """The id in a tool's message, or else that of the first call that has no result yet."""
    if "tool_call_id" in fields:
        return str(fields["tool_call_id"])
    answered = {message.tool_call_id for message in earlier}
    calls = next((each.tool_calls for each in reversed(earlier) if each.role != "tool"), ())
    if not calls:
        raise OkazuError(
            f"Message {len(earlier) + 1} is a tool's result, but follows no call. Add the call."
        )
    return next((call.id for call in calls if call.id not in answered), calls[-1].id)


def _functions(given: object, problem: str) -> list[dict[str, Any]]:
    items: list[Any] = given if isinstance(given, list) else [given]
    if all(isinstance(each, dict) and isinstance(each.get("function", {}), dict) for each in items):
        functions = [each | each.get("function", {}) for each in items]
        if all(isinstance(each.get("name"), str) for each in functions):
            return functions
    raise OkazuError(problem)
