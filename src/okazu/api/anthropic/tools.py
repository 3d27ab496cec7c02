"""The tools of a Messages request."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from okazu.api.bodies import Fields
from okazu.api.chats import FEW_ENOUGH, MAX_TOOLS
from okazu.api.ignored import ignore
from okazu.engines.schemas.limits import Schema
from okazu.generation import Tool

# The client runs these, but only Anthropic's models know their parameters.
_CLIENTS = ("bash_", "browser_", "computer_", "memory_", "text_editor_", "function")


class DeclaredTool(Fields):
    unsupported: ClassVar = {"parameters": None}

    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    input_schema: Schema
    strict: bool = False
    defer_loading: bool = False

    def translated(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict)


def _without_hosted(tools: object, info: ValidationInfo) -> object:
    """Any other type is a tool that Anthropic's servers would run, such as web_search_20250305."""
    if not isinstance(tools, list):
        return tools
    kept, lost_search = [], False
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if not isinstance(kind, str) or kind == "custom":
            kept.append(tool)
        elif kind.startswith(_CLIENTS):
            raise ValueError(
                f"the tool {kind[:100]} is not supported. Declare it with a name and an "
                "input_schema, and no type"
            )
        else:
            ignore(kind, ["custom"], info)
            lost_search |= kind.startswith("tool_search_tool")
    if lost_search:  # Nothing could find a deferred tool now.
        return [{**t, "defer_loading": False} if isinstance(t, dict) else t for t in kept]
    return kept


Tools = Annotated[
    list[DeclaredTool],
    Field(max_length=MAX_TOOLS, fail_fast=True),
    BeforeValidator(_without_hosted),
    FEW_ENOUGH,
]
