"""The messages and tools of a chat request."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from okazu.api.bodies import Fields
from okazu.api.schemas import Schema
from okazu.generation import Message, Tool, ToolCall


class _Name(Fields):
    name: str = Field(min_length=1, max_length=256)


class _Function(_Name):
    description: str = ""
    parameters: Schema = Field({"type": "object", "properties": {}})
    strict: bool = False


class DeclaredTool(Fields):
    type: Literal["function"] = "function"
    function: _Function

    def translated(self) -> Tool:
        return Tool(**dict(self.function))


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: _Name


class _Arguments(_Name):
    arguments: str = "{}"
    parsed_arguments: Any = None

    @field_validator("arguments")
    @classmethod
    def _shallow_json(cls, text: str) -> str:
        # The engines parse this text in turn, so it needs the limit on nesting too.
        try:
            from_json(text or "{}")
        except ValueError as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        return text or "{}"


class _Call(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Arguments
    index: Any = None


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: list[_Call] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    # Clients send an earlier answer back as they got it. These parts are no input to a model.
    annotations: Any = None
    parsed: Any = None
    refusal: Any = None

    @field_validator("content", mode="before")
    @classmethod
    def _text_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise ValueError("only text is supported. Leave out images, audio and files")
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing. Add it")
        return self

    def translated(self) -> Message:
        calls = (ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls)
        role = "system" if self.role == "developer" else self.role
        thought = self.reasoning_content or self.reasoning
        thought = thought if isinstance(thought, str) and role == "assistant" else None
        return Message(role, self.content, self.name, tuple(calls), self.tool_call_id, thought)
