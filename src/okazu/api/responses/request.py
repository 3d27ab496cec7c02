"""What a client of the Responses API sends."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from okazu.api.bodies import ANY, Fields
from okazu.api.chats import (
    FEW_ENOUGH,
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    Text,
    as_turns,
    with_tools,
)
from okazu.api.sampling import SamplingFields
from okazu.api.schemas import Bounded, Schema
from okazu.generation import Chat, Effort, GenerationRequest, Message, Tool, ToolCall

_STATELESS = "okazu stores no responses. Send the whole conversation in input"


class _Item(Fields):
    # A client sends earlier output back as it got it.
    neutral: ClassVar = dict.fromkeys(("id", "status", "phase", "parsed_arguments"), ANY)


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    def translated(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, self.content)


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments = "{}"

    def translated(self) -> Message:
        call = ToolCall(self.call_id, self.name, self.arguments)
        return Message("assistant", "", tool_calls=(call,))


class _Result(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Text

    def translated(self) -> Message:
        return Message("tool", self.output, tool_call_id=self.call_id)


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""
    encrypted_content: Any = None

    def translated(self) -> Message:
        return Message("assistant", "", reasoning=self.content or self.summary or None)


class _Function(Fields):
    type: Literal["function"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: Schema = Field({"type": "object", "properties": {}})
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, values: Any) -> Any:
        if isinstance(values, dict) and (kind := values.get("type", "function")) != "function":
            raise ValueError(f"the tool {str(kind)[:100]} is not supported. Send only functions")
        return values


class _NamedFunction(Fields):
    type: Literal["function"]
    name: str


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    content: Schema | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.content is not None):
            raise ValueError('"type": "json_schema" and schema go together. Give both')
        return self


class _TextOptions(Fields):
    neutral: ClassVar = {"verbosity": ANY}

    format: _Format = _Format(type="text")


class _ReasoningOptions(Fields):
    neutral: ClassVar = dict.fromkeys(("summary", "generate_summary"), ANY)

    effort: Effort | None = None


_Input = Annotated[_Message | _Call | _Result | _Reasoning, Field(discriminator="type")]


def _reference(item: object) -> str | None:
    is_one = isinstance(item, dict) and item.get("type") == "item_reference"
    return str(item.get("id")) if isinstance(item, dict) and is_one else None


class ResponsesRequest(SamplingFields):
    synonyms: ClassVar = {"max_output_tokens": "max_tokens"}
    neutral: ClassVar = {
        **dict.fromkeys(("store", "service_tier"), ANY),
        **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "stream_options"), ANY),
        **{"background": False, "truncation": "disabled", "top_logprobs": 0},
    }

    input: list[_Input] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    model: str | None = None
    instructions: str | None = None
    stream: bool = False
    tools: Annotated[list[_Function], FEW_ENOUGH] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | _NamedFunction = "auto"
    parallel_tool_calls: bool | None = None
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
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

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        self._with_tools(Chat(()))
        return self

    def _with_tools(self, chat: Chat) -> Chat:
        tools = [Tool(t.name, t.description, t.parameters, t.strict) for t in self.tools]
        if isinstance(self.tool_choice, _NamedFunction):
            return with_tools(chat, tools, "required", self.tool_choice.name)
        return with_tools(chat, tools, self.tool_choice, None)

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
