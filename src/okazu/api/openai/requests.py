"""What OpenAI's clients send, checked field by field and turned into generation requests."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from okazu.api.bodies import Fields
from okazu.api.chats import FEW_ENOUGH, MAX_MESSAGES, MAX_TOOLS, continued, with_tools
from okazu.api.openai.messages import ChatMessage, DeclaredTool, NamedTool
from okazu.api.sampling import Alternatives, Prompt, SeveralFields, read_prompts
from okazu.api.unsupported import GENERATION
from okazu.engines.schemas.limits import Bounded, Schema
from okazu.generation import Chat, Effort, GenerationRequest, JsonObject


class _StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _NamedSchema(Fields):
    content: Schema = Field(alias="schema")
    strict: bool = True


class _ResponseFormat(Fields):
    unsupported: ClassVar = {"schema": None}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('"type": "json_schema" and json_schema go together. Give both')
        return self


class GenerationFields(SeveralFields):
    synonyms: ClassVar = {"max_completion_tokens": "max_tokens"}
    unsupported: ClassVar = GENERATION

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    user: Any = None
    safety_identifier: Any = None

    @property
    def counted(self) -> bool:
        return self.stream and self.stream_options.continuous_usage_stats

    def _schema(self) -> JsonObject | None:
        if named := self.response_format.json_schema:
            return named.content
        return {"type": "object"} if self.response_format.type == "json_object" else None


class ChatRequest(GenerationFields):
    neutral: ClassVar = {"add_special_tokens": False}

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: Annotated[list[DeclaredTool], FEW_ENOUGH] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: Bounded | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _named_tool(cls, value: object) -> object:
        if isinstance(value, dict) and not isinstance(value.get("function"), dict):
            raise ValueError('name a tool as {"type": "function", "function": {"name": "..."}}')
        return value

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs. Set logprobs to true")
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError(
                "add_generation_prompt must be the opposite of continue_final_message. Leave it out"
            )
        self._chat()
        return self

    def _with_tools(self, chat: Chat) -> Chat:
        tools = [tool.translated() for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            return with_tools(chat, tools, "required", self.tool_choice.function.name)
        return with_tools(chat, tools, self.tool_choice, None)

    def _chat(self) -> Chat:
        chat = Chat(
            tuple(message.translated() for message in self.messages),
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
        )
        chat = self._with_tools(chat)
        return continued(chat, self._schema()) if self.continue_final_message else chat

    def generations(self) -> list[GenerationRequest]:
        logprobs = self.top_logprobs if self.logprobs else None
        fields = self.sampling(), self._schema(), logprobs
        return self.copies(GenerationRequest(self._chat(), *fields, running_usage=self.counted))


class CompletionRequest(GenerationFields):
    neutral: ClassVar = {"add_special_tokens": True}

    prompt: Annotated[list[Prompt], BeforeValidator(read_prompts)]
    logprobs: Alternatives | None = None
    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    echo: bool = False
    best_of: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: object) -> object:
        return None if value is False else value

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        self.check_count(len(self.prompt))
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported. Ask for n answers with logprobs instead")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens is 0, which goes only with echo. Give 1 or more")
        return self

    @property
    def echoes_tokens(self) -> bool:
        """Those take the engine. A text alone is just put before its answer."""
        is_text = all(isinstance(prompt, str) for prompt in self.prompt)
        return self.echo and (self.logprobs is not None or not is_text or self.max_tokens == 0)

    def generations(self) -> list[GenerationRequest]:
        fields = self.sampling(), self._schema(), self.logprobs
        usual = GenerationRequest("", *fields, usual_length=16, running_usage=self.counted)
        usual = replace(usual, echo=self.echoes_tokens, verbatim=self.echoes_tokens)
        requests = (replace(usual, input=each) for each in self.prompt)
        return [copy for request in requests for copy in self.copies(request)]
