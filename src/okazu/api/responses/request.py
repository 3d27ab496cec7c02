"""What a client of the Responses API sends."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from okazu.api.bodies import Fields
from okazu.api.chats import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    Text,
    as_turns,
    with_tools,
)
from okazu.api.ignored import MAX_IGNORED, ignore
from okazu.api.images import Mixed, check_role
from okazu.api.responses.tools import Tools, flat_name, functions
from okazu.api.sampling import SamplingFields
from okazu.api.unsupported import GENERATION
from okazu.engines.schemas.limits import Bounded, Schema
from okazu.generation import Chat, Effort, GenerationRequest, Message, ToolCall

_STATELESS = "okazu stores no responses. Send the whole conversation in input"


class _Message(Fields):
    unsupported: ClassVar = {"tool_calls": False}

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Mixed

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        check_role(self.role, bool(self.content.images))
        return self

    def translated(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return Message(role, self.content.text, images=self.content.images)


class _Call(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments = "{}"

    def translated(self) -> Message:
        call = ToolCall(self.call_id, flat_name(self.namespace, self.name), self.arguments)
        return Message("assistant", "", tool_calls=(call,))


class _Result(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Mixed

    def translated(self) -> Message:
        text, images = self.output
        return Message("tool", text, tool_call_id=self.call_id, images=images)


class _Reasoning(Fields):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def translated(self) -> Message:
        return Message("assistant", "", reasoning=self.content or self.summary or None)


class _NamedFunction(Fields):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    content: Schema | None = Field(None, alias="schema")
    strict: bool = True

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.content is not None):
            raise ValueError('"type": "json_schema" and schema go together. Give both')
        return self


class _TextOptions(Fields):
    format: _Format = _Format(type="text")


class _ReasoningOptions(Fields):
    unsupported: ClassVar = {"mode": "standard", "max_tokens": None}

    effort: Effort | None = None


_Input = Annotated[_Message | _Call | _Result | _Reasoning, Field(discriminator="type")]


def _reference(item: object) -> str | None:
    is_one = isinstance(item, dict) and item.get("type") == "item_reference"
    return str(item.get("id")) if isinstance(item, dict) and is_one else None


class ResponsesRequest(SamplingFields):
    synonyms: ClassVar = {"max_output_tokens": "max_tokens"}
    unsupported: ClassVar = GENERATION

    input: list[_Input] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    model: str | None = None
    instructions: str | None = None
    stream: bool = False
    tools: Tools = Field([])
    tool_choice: Literal["auto", "none", "required"] | _NamedFunction = "auto"
    parallel_tool_calls: bool | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: list[str] = Field([], max_length=MAX_IGNORED, fail_fast=True)
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, str] = Field({}, max_length=16)
    chat_template_kwargs: Bounded | None = None

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, values: Any) -> Any:
        for name in ("previous_response_id", "conversation", "prompt"):
            if isinstance(values, dict) and values.get(name):
                raise ValueError(f"{name} is not supported, because {_STATELESS}")
        return values

    @field_validator("input", mode="before")
    @classmethod
    def _items(cls, value: object) -> object:
        items = [{"role": "user", "content": value}] if isinstance(value, str) else value
        if not isinstance(items, list):
            return items
        # An answer can do without the reasoning of an earlier turn.
        items = [each for each in items if not (_reference(each) or "").startswith("rs_")]
        if any(_reference(each) is not None for each in items):
            raise ValueError(
                f"item_reference is not supported, because {_STATELESS}, as most clients do once "
                "you set store to false"
            )
        return [{"type": "message", **each} if isinstance(each, dict) else each for each in items]

    @field_validator("include")
    @classmethod
    def _nothing_to_include(cls, names: list[str], info: ValidationInfo) -> list[str]:
        for name in names:
            if name == "message.output_text.logprobs":
                raise ValueError(f"{name} is not supported. Ask /v1/chat/completions for logprobs")
            ignore(name, (), info)
        return names

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _forces_a_function(cls, value: object) -> object:
        if isinstance(value, dict) and (kind := value.get("type", "function")) != "function":
            raise ValueError(
                f"{str(kind)[:100]} is not supported, and okazu runs no hosted tool. Name a "
                "function, or choose auto"
            )
        return value

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        found = [(tool.name, namespace) for namespace, _, tool in functions(self.tools)]
        if len(found) > MAX_TOOLS:
            raise ValueError(f"there are over {MAX_TOOLS} tools in all. Send fewer")
        owners = dict(found)
        if twice := next((name for name, namespace in found if owners[name] != namespace), None):
            raise ValueError(f"two tools would both be called {twice}. Rename one")
        self._with_tools(Chat(()))
        return self

    def _with_tools(self, chat: Chat) -> Chat:
        tools = [tool for _, _, tool in functions(self.tools)]
        if isinstance(named := self.tool_choice, _NamedFunction):
            return with_tools(chat, tools, "required", flat_name(named.namespace, named.name))
        return with_tools(chat, tools, named, None)

    def generation(self) -> GenerationRequest:
        opening = [Message("system", self.instructions)] if self.instructions else []
        chat = Chat(
            as_turns([*opening, *(item.translated() for item in self.input)]),
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )
        shape = self.text.format
        schema = {"type": "object"} if shape.type == "json_object" else shape.content
        return GenerationRequest(self._with_tools(chat), self.sampling(), schema)
