"""The messages and tools of a chat request."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from okazu.api.bodies import Fields
from okazu.api.chats import Arguments
from okazu.api.images import Content, Mixed, check_role
from okazu.engines.schemas.limits import Schema
from okazu.generation import Message, Tool, ToolCall


class _Name(Fields):
    name: str = Field(min_length=1, max_length=256)


class _Function(_Name):
    unsupported: ClassVar = {"input_schema": None}

    description: str = ""
    parameters: Schema = Field({"type": "object", "properties": {}})
    strict: bool = False


class DeclaredTool(Fields):
    # These belong in `function`.
    unsupported: ClassVar = {"parameters": None, "strict": False}

    type: Literal["function"] = "function"
    function: _Function

    def translated(self) -> Tool:
        return Tool(**dict(self.function))


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: _Name


class _Arguments(_Name):
    arguments: Arguments = "{}"


class _Call(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Arguments


class ChatMessage(Fields):
    unsupported: ClassVar = dict.fromkeys(
        ("audio", "function_call", "images", "prefix", "tools"), False
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Mixed = Content()
    name: str | None = None
    tool_calls: list[_Call] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing. Add it")
        check_role(self.role, bool(self.content.images))
        return self

    def translated(self) -> Message:
        calls = (ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls)
        role = "system" if self.role == "developer" else self.role
        thought = self.reasoning_content or self.reasoning
        thought = thought if isinstance(thought, str) and role == "assistant" else None
        text, images = self.content
        return Message(role, text, self.name, tuple(calls), self.tool_call_id, thought, images)
