"""An answer in a JSON schema: beside tools, and checked once it is whole."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from pydantic_core import from_json

from okazu.engines.schemas.validation import validator_for
from okazu.generation import (
    Chat,
    Delta,
    Event,
    GenerationRequest,
    JsonObject,
    RequestError,
    Tool,
    joined,
)

_ANSWER = "give_final_answer"


def has_both(request: GenerationRequest) -> bool:
    chat = request.input
    has_tools = isinstance(chat, Chat) and bool(chat.tools) and chat.tool_choice != "none"
    return has_tools and request.schema is not None


def as_one_more_tool(request: GenerationRequest) -> GenerationRequest:
    """No engine takes a schema beside tools, so the answer is the arguments of a tool of ours."""
    chat, schema = request.input, request.schema
    assert isinstance(chat, Chat) and schema is not None
    if chat.tool_choice == "auto":
        if schema.get("type") != "object":
            raise RequestError(
                'Beside tools, the schema must have "type": "object". Wrap it in one.',
                param="response_format",
            )
        tool = Tool(_ANSWER, "Give the final answer, when no other tool is needed.", schema, True)
        chat = replace(
            chat, tools=(*chat.tools, tool), tool_choice="required", parallel_tool_calls=False
        )
    return replace(request, input=chat, schema=None)


async def answer_as_text(events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
    """Undo `as_one_more_tool`."""
    ours = None
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Delta):
                ours = next((call.index for call in event.tool_calls if call.name == _ANSWER), ours)
                text = "".join(call.arguments for call in event.tool_calls if call.index == ours)
                calls = tuple(call for call in event.tool_calls if call.index != ours)
                yield replace(event, text=text, tool_calls=calls)
            else:
                is_answer = ours is not None and event.reason == "tool_calls"
                yield replace(event, reason="stop") if is_answer else event


def needs_check(request: GenerationRequest) -> bool:
    tools = request.input.tools if isinstance(request.input, Chat) else ()
    return request.schema is not None or any(tool.strict for tool in tools)


async def checked(
    events: AsyncGenerator[Event], request: GenerationRequest
) -> AsyncGenerator[Event]:
    """The engines' grammars skip keywords that they do not know, so the whole answer is checked."""
    deltas: list[Delta] = []
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Delta):
                deltas.append(event)
            elif event.reason in ("stop", "tool_calls") and not event.beams:
                await asyncio.to_thread(_check_answer, joined(deltas), request)
            yield event


def _check_answer(answer: Delta, request: GenerationRequest) -> None:
    tools = request.input.tools if isinstance(request.input, Chat) else ()
    strict = {tool.name: tool.parameters for tool in tools if tool.strict}
    for call in answer.tool_calls:
        if call.name in strict:
            _check(call.arguments or "{}", strict[call.name], f"The call of {call.name}")
    if request.schema is not None and not answer.tool_calls:
        _check(answer.text, request.schema, "The answer")


def _check(text: str, schema: JsonObject, what: str) -> None:
    import jsonschema  # It is slow to import, and most servers never need it.
    from referencing.exceptions import Unresolvable

    validator = validator_for(schema)
    try:
        if not (error := jsonschema.exceptions.best_match(validator.iter_errors(from_json(text)))):
            return
        # Not the value, which an output filter may be there to hide.
        cause = f"breaks the schema's keyword {error.validator}, which the engine could not hold"
    except ValueError:
        cause = "is not valid JSON"
    except (TimeoutError, RecursionError, Unresolvable):
        cause = "cannot be checked against its schema"
    raise RequestError(
        f"{what} {cause}. Try again, or simplify the schema.", status=500, code="invalid_answer"
    )
