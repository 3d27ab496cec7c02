"""What a client of Anthropic's Messages API sends."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import to_json

from okazu.api.bodies import ANY, Fields
from okazu.api.chats import FEW_ENOUGH, MAX_MESSAGES, MAX_TOOLS, Text, as_turns, with_tools
from okazu.api.sampling import Count, SamplingFields
from okazu.api.schemas import Schema
from okazu.generation import Chat, Effort, GenerationRequest, Message, Tool, ToolCall


class _Part(Fields):
    # The engines cache prompts unasked. The rest comes back from earlier replies.
    neutral: ClassVar = dict.fromkeys(
        ("cache_control", "signature", "citations", "caller", "parsed_output"), ANY
    )


class _Text(_Part):
    type: Literal["text"]
    text: str


class _Thinking(_Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    data: Any = None


class _ToolUse(_Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(_Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: list[_Block] = Field(max_length=MAX_MESSAGES, fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _blocks(cls, value: object) -> object:
        for each in value if isinstance(value, list) else ():
            if isinstance(each, dict) and each.get("type") in ("image", "document"):
                raise ValueError("only text is supported. Leave out images and documents")
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    def translated(self) -> Iterator[Message]:
        texts = [block.text for block in self.content if isinstance(block, _Text)]
        for block in self.content:
            if isinstance(block, _ToolResult):
                text = "Error: " * block.is_error + block.content
                yield Message("tool", text, tool_call_id=block.tool_use_id)
            elif isinstance(block, _ToolUse):
                call = ToolCall(block.id, block.name, to_json(block.input).decode())
                yield Message("assistant", "", tool_calls=(call,))
            elif isinstance(block, _Thinking):
                yield Message("assistant", "", reasoning=block.thinking or None)
        if texts:
            yield Message(self.role, "\n".join(texts))


class _Tool(Fields):
    neutral: ClassVar = {"type": "custom", "defer_loading": False} | dict.fromkeys(
        ("cache_control", "eager_input_streaming"), ANY
    )

    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    input_schema: Schema
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, values: Any) -> Any:
        if isinstance(values, dict) and (kind := values.get("type") or "custom") != "custom":
            raise ValueError(f"the tool {str(kind)[:100]} is not supported. Send only your own")
        return values


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Fields):
    neutral: ClassVar = {"display": ANY}

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None


class _Format(Fields):
    type: Literal["json_schema"]
    content: Schema = Field(alias="schema")


class _Output(Fields):
    effort: Effort | None = None
    format: _Format | None = None


class AnthropicRequest(SamplingFields):
    synonyms: ClassVar = {"stop_sequences": "stop"}
    neutral: ClassVar = dict.fromkeys(("service_tier", "cache_control"), ANY)

    metadata: dict[str, object] = Field({})
    messages: list[_Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    model: str | None = None
    system: Text = ""
    stream: bool = False
    tools: Annotated[list[_Tool], FEW_ENOUGH] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _Output = _Output()

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.messages[-1].role == "assistant":
            raise ValueError("okazu cannot go on with a begun answer. End with a user's message")
        if not self.messages[-1].content:
            raise ValueError("the last message has no content. Give it a text or a tool's result")
        self._with_tools(Chat(()))
        return self

    def _with_tools(self, chat: Chat) -> Chat:
        tools = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        choice = self.tool_choice
        if choice.type == "any" or choice.type == "tool":
            return with_tools(
                chat, tools, "required", choice.name if choice.type == "tool" else None
            )
        return with_tools(chat, tools, choice.type, None)

    def chat(self) -> Chat:
        opening = [Message("system", self.system)] if self.system else []
        effort, thinking = self.output_config.effort, self.thinking
        if thinking:
            effort = "none" if thinking.type == "disabled" else effort or "high"
        chat = Chat(
            as_turns([*opening, *(part for turn in self.messages for part in turn.translated())]),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=effort,
            reasoning_tokens=thinking.budget_tokens if thinking else None,
        )
        return self._with_tools(chat)

    def generation(self) -> GenerationRequest:
        shape = self.output_config.format
        return GenerationRequest(self.chat(), self.sampling(), shape.content if shape else None)
