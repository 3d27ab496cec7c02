"""What a client of Anthropic's Messages API sends."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import to_json

from okazu.api.anthropic.tools import DeclaredTool, Tools
from okazu.api.bodies import ANY, Fields
from okazu.api.chats import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Text,
    as_turns,
    continued,
    quick_to_check,
    with_tools,
)
from okazu.api.images import ImageSource, check_role
from okazu.api.sampling import Count, SamplingFields
from okazu.api.unsupported import GENERATION
from okazu.engines.schemas.limits import Schema
from okazu.generation import Chat, Effort, GenerationRequest, JsonObject, Message, Tool, ToolCall
from okazu.images import Image, with_marks


class _Text(Fields):
    type: Literal["text"]
    text: str


class _Image(Fields):
    type: Literal["image"]
    source: ImageSource


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _Reference(Fields):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


def _as_blocks(content: object) -> object:
    for each in content if isinstance(content, list) else ():
        if isinstance(each, dict) and each.get("type") == "document":
            raise ValueError("only text and images are supported. Leave out documents")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[_Text | _Image | _Reference, Field(discriminator="type")]],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_blocks),
    ] = Field([])
    is_error: bool = False


class _Named(Fields):
    type: Literal["tool_reference"]
    name: str


class _Defined(Fields):
    type: Literal["tool_definition"]
    definition: DeclaredTool

    @property
    def name(self) -> str:
        return self.definition.name


class _ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: _Named | _Defined = Field(discriminator="type")


_Block = Annotated[
    _Text | _Image | _Thinking | _ToolUse | _ToolResult | _ToolChange, Field(discriminator="type")
]


def _joined(blocks: Sequence[_Text | _Image | _Reference]) -> tuple[str, tuple[Image, ...]]:
    return with_marks(each.source if isinstance(each, _Image) else each.text for each in blocks)


class _Turn(Fields):
    unsupported: ClassVar = {"tool_calls": False}

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[_Block], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_as_blocks)
    ] = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("content is missing. Add it")
        check_role(self.role, any(isinstance(block, _Image) for block in self.content))
        return self

    def translated(self) -> Iterator[Message]:
        for block in self.content:
            if isinstance(block, _ToolResult):
                text, images = _joined(block.content)
                text = "Error: " * block.is_error + text
                yield Message("tool", text, tool_call_id=block.tool_use_id, images=images)
            elif isinstance(block, _ToolUse):
                call = ToolCall(block.id, block.name, to_json(block.input).decode())
                yield Message("assistant", "", tool_calls=(call,))
            elif isinstance(block, _Thinking):
                yield Message("assistant", "", reasoning=block.thinking or None)
        if own := [block for block in self.content if isinstance(block, _Text | _Image)]:
            text, images = _joined(own)
            yield Message(self.role, text, images=images)


def _with_few_definitions(turns: object) -> object:
    """The tools that messages define take as long to check as those in `tools`."""
    dicts = [turn for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
    contents = (turn["content"] for turn in dicts if isinstance(turn.get("content"), list))
    quick_to_check([b["tool"] for c in contents for b in c if isinstance(b, dict) and "tool" in b])
    return turns


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Fields):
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
    neutral: ClassVar = {"speed": ANY}
    unsupported: ClassVar = GENERATION

    metadata: dict[str, object] = Field({})
    messages: Annotated[
        list[_Turn],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_with_few_definitions),
    ]
    model: str | None = None
    system: Text = ""
    stream: bool = False
    tools: Tools = Field([])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _Output = _Output()

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.messages[-1].role != "system" and not self.messages[-1].content:
            raise ValueError("the last message has no content. Give it a text or a tool's result")
        self.chat()
        return self

    @property
    def _schema(self) -> JsonObject | None:
        return self.output_config.format.content if self.output_config.format else None

    def _offered(self) -> list[Tool]:
        """A deferred tool is left out until a message or `tool_choice` brings it in."""
        declared = {tool.name: tool for tool in self.tools}
        names = {tool.name for tool in self.tools if not tool.defer_loading}
        for block in (block for turn in self.messages for block in turn.content):
            if isinstance(block, _ToolResult):
                names |= {part.tool_name for part in block.content if isinstance(part, _Reference)}
            elif isinstance(block, _ToolChange) and block.type == "tool_removal":
                names.discard(block.tool.name)
            elif isinstance(block, _ToolChange):
                names.add(block.tool.name)
                if isinstance(block.tool, _Defined):
                    declared[block.tool.name] = block.tool.definition
        if len(declared) > MAX_TOOLS:
            raise ValueError(f"there are over {MAX_TOOLS} tools in all. Send fewer")
        names.add(self.tool_choice.name)
        return [tool.translated() for name, tool in declared.items() if name in names]

    def _shown(self) -> Iterator[Message]:
        if self.system:
            yield Message("system", self.system)
        last_user = max((i for i, t in enumerate(self.messages) if t.role == "user"), default=0)
        for index, turn in enumerate(self.messages):
            if turn.clear_at == "never" or index >= last_user:
                yield from turn.translated()

    def _with_tools(self, chat: Chat) -> Chat:
        tools, choice = self._offered(), self.tool_choice
        if choice.type == "any" or choice.type == "tool":
            return with_tools(
                chat, tools, "required", choice.name if choice.type == "tool" else None
            )
        return with_tools(chat, tools, choice.type, None)

    def chat(self) -> Chat:
        effort, thinking = self.output_config.effort, self.thinking
        if thinking:
            effort = "none" if thinking.type == "disabled" else effort or "high"
        chat = Chat(
            as_turns(self._shown()),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=effort,
            reasoning_tokens=thinking.budget_tokens if thinking else None,
        )
        if not chat.messages:
            raise ValueError("the messages have no content. Give one a text")
        chat = self._with_tools(chat)
        return continued(chat, self._schema) if self.messages[-1].role == "assistant" else chat

    def generation(self) -> GenerationRequest:
        return GenerationRequest(self.chat(), self.sampling(), self._schema)
