"""What the dialects share in making a chat."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ValidationInfo
from pydantic_core import from_json, to_json

from okazu.api.images import text_in
from okazu.engines.schemas.limits import MAX_PARTS
from okazu.generation import Chat, JsonObject, Message, Tool

MAX_MESSAGES, MAX_TOOLS = 10_000, 512


def _joined_parts(content: object, info: ValidationInfo) -> object:
    if not isinstance(content, list):
        return content
    texts = [text_in(part, info) for part in content]
    if None in texts:
        raise ValueError("only text is supported here. Leave out images, audio and files")
    return "\n".join(map(str, texts))


def _an_object(text: str) -> str:
    """A model's own broken call comes back in the history, and templates take only an object."""
    try:
        if isinstance(from_json(text or "{}", allow_inf_nan=False), dict):
            return text or "{}"
    except ValueError:
        pass
    return to_json({"invalid_arguments": text}).decode()


def quick_to_check(tools: object) -> object:
    if to_json(tools).count(b"{") > 4 * MAX_PARTS:
        raise ValueError(f"they have over {4 * MAX_PARTS} objects in all. Send fewer")
    return tools


Text = Annotated[str, BeforeValidator(_joined_parts)]
"""A text, or a list of parts that are all text."""
Arguments = Annotated[str, AfterValidator(_an_object)]
FEW_ENOUGH = BeforeValidator(quick_to_check)


def with_tools(
    chat: Chat, tools: Sequence[Tool], choice: Literal["auto", "none", "required"], name: str | None
) -> Chat:
    """With a `name`, that tool must be called, once."""
    if name is not None:
        if not (tools := [tool for tool in tools if tool.name == name]):
            raise ValueError(
                "tool_choice names a function that is not in tools, and okazu runs no hosted tool. "
                "Add the function there"
            )
        return replace(chat, tools=tuple(tools), tool_choice="required", parallel_tool_calls=False)
    if choice == "required" and not tools:
        raise ValueError(
            "tool_choice is required, but there are no tools, and okazu runs no hosted tool. "
            "Add a function"
        )
    return replace(chat, tools=tuple(tools), tool_choice=choice)


def continued(chat: Chat, schema: JsonObject | None = None) -> Chat:
    """Have the answer go on with the last message."""
    if not chat.messages or chat.messages[-1].role != "assistant":
        raise ValueError(
            "only the assistant's message can be continued. End with one, or leave out "
            "continue_final_message"
        )
    if chat.messages[-1].tool_calls:
        raise ValueError("a message with tool calls cannot be continued. Add the calls' results")
    if schema is not None or chat.tool_choice == "required":
        raise ValueError(
            "a begun answer cannot be held to a schema or a forced call. Leave out one of the two"
        )
    return replace(chat, continued=True)


def as_turns(parts: Iterable[Message]) -> tuple[Message, ...]:
    """Join an assistant's reasoning, text and calls into one turn, and the opening system texts."""
    turns: list[Message] = []
    for part in parts:
        is_opening = len(turns) == 1 and turns[0].role == part.role == "system"
        if not is_opening and not (turns and turns[-1].role == part.role == "assistant"):
            turns.append(part)
            continue
        last = turns[-1]
        turns[-1] = replace(
            last,
            content="\n\n".join(filter(None, (last.content, part.content))),
            tool_calls=last.tool_calls + part.tool_calls,
            reasoning="\n\n".join(filter(None, (last.reasoning, part.reasoning))) or None,
        )
    return tuple(turns)
