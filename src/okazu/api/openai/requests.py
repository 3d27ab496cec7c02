"""What OpenAI's clients send, checked field by field and turned into generation requests."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    StrictInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from okazu.api.bodies import Fields
from okazu.api.openai.messages import ChatMessage, DeclaredTool, NamedTool
from okazu.api.schemas import Bounded, Schema
from okazu.generation import Chat, GenerationRequest, JsonObject, Sampling

MAX_SEQUENCES, MAX_STOPS, MAX_STOP_LENGTH, MAX_LOGPROBS = 128, 32, 1000, 20
MAX_MESSAGES, MAX_TOOLS, MAX_BIASES = 10_000, 512, 1024


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


# llama-server wraps its integers at 32 bits.
_Count = Annotated[int, Field(ge=1, lt=2**31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Biases = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_TOKENS: TypeAdapter[tuple[int, ...]] = TypeAdapter(
    Annotated[tuple[Annotated[StrictInt, Field(ge=0)], ...], Field(fail_fast=True)]
)


class _StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class _NamedSchema(Fields):
    content: Schema = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('"type": "json_schema" and json_schema go together. Give both')
        return self


class GenerationFields(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(1, ge=1, le=MAX_SEQUENCES)
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: _Biases = Field({}, max_length=MAX_BIASES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[_Stop], BeforeValidator(_listed)] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool | None = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    # These label a request for OpenAI's own records, and change no answer.
    user: Any = None
    metadata: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    service_tier: Any = None
    store: bool = False

    def _sampling(self, usual_length: int | None) -> Sampling:
        return Sampling(
            max_tokens=self.max_completion_tokens or self.max_tokens or usual_length,
            temperature=self.temperature,
            # OpenAI takes 0 as "the likeliest token alone"; vLLM refuses it.
            top_p=None if self.top_p is None else max(self.top_p, 1e-6),
            top_k=None if self.top_k is None else max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias or None,
            stop=tuple(filter(None, self.stop)) or None,
            ignore_eos=self.ignore_eos,
        )

    def _schema(self) -> JsonObject | None:
        if named := self.response_format.json_schema:
            return named.content
        return {"type": "object"} if self.response_format.type == "json_object" else None

    def _copies(self, request: GenerationRequest) -> list[GenerationRequest]:
        if self.seed in (None, -1):  # To llama.cpp's users, -1 means a random one.
            return [request] * self.n
        seeds = (((self.seed or 0) + index) % 2**63 for index in range(self.n))
        return [replace(request, sampling=replace(request.sampling, seed=seed)) for seed in seeds]


class ChatRequest(GenerationFields):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[DeclaredTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    chat_template_kwargs: Bounded | None = None
    modalities: list[Literal["text"]] = Field([], fail_fast=True)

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
        names = [tool.function.name for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.function.name not in names:
            raise ValueError("tool_choice names a function that is not in tools. Add it there")
        if self.tool_choice == "required" and not names:
            raise ValueError("tool_choice is required, but there are no tools. Add one")
        if names and self.tool_choice != "none" and self._schema() is not None:
            raise ValueError(
                "response_format leaves the model no way to call tools. Leave out one of the two"
            )
        return self

    def generations(self) -> list[GenerationRequest]:
        tools, choice = [tool.translated() for tool in self.tools], self.tool_choice
        parallel = self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            tools = [tool for tool in tools if tool.name == choice.function.name]
            choice, parallel = "required", False
        messages = tuple(message.translated() for message in self.messages)
        chat = Chat(messages, tuple(tools), choice, parallel, self.chat_template_kwargs)
        logprobs = self.top_logprobs if self.logprobs else None
        return self._copies(GenerationRequest(chat, self._sampling(None), self._schema(), logprobs))


class CompletionRequest(GenerationFields):
    prompt: list[str | tuple[int, ...]]
    logprobs: _Alternatives | None = None
    echo: bool = False
    best_of: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: object) -> object:
        return None if value is False else value

    @field_validator("prompt", mode="before")
    @classmethod
    def _prompts(cls, value: object) -> list[str | tuple[int, ...]]:
        several = isinstance(value, list) and value and not isinstance(value[0], int)
        prompts = value if isinstance(value, list) and several else [value]
        if len(prompts) > MAX_SEQUENCES:
            raise ValueError(f"it holds over {MAX_SEQUENCES} prompts. Split the request")
        try:
            read = [p if isinstance(p, str) else _TOKENS.validate_python(p) for p in prompts]
        except ValueError:
            raise ValueError("give a text, a list of token ids, or a list of either") from None
        if not all(read):
            raise ValueError("a prompt is empty. Give the model something to continue")
        return read

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if len(self.prompt) * self.n > MAX_SEQUENCES:
            raise ValueError(f"prompts times n is over {MAX_SEQUENCES}. Split the request")
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported. Ask for n answers with logprobs instead")
        has_ids = not all(isinstance(prompt, str) for prompt in self.prompt)
        if self.echo and (has_ids or self.logprobs is not None):
            raise ValueError("echo works on text prompts without logprobs only. Leave it out")
        return self

    def generations(self) -> list[GenerationRequest]:
        sampling, schema = self._sampling(16), self._schema()
        requests = [
            GenerationRequest(each, sampling, schema, self.logprobs) for each in self.prompt
        ]
        return [copy for request in requests for copy in self._copies(request)]
