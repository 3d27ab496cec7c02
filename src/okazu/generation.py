"""The one request type and the one event stream that dialects and engines translate to and from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

from okazu.errors import OkazuError
from okazu.images import IMAGE_MARK, Image, Pictures

JsonObject = Mapping[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning: str | None = None
    images: tuple[Image, ...] = ()
    """`content` has an IMAGE_MARK in the place of each."""

    @property
    def text(self) -> str:
        """For a reader who is not shown the images."""
        return self.content.replace(IMAGE_MARK, "[image]") if self.images else self.content

    def as_json(self) -> dict[str, Any]:
        """As OpenAI's API spells it."""
        return self._json(lambda image: {"type": "image_url", "image_url": {"url": image.url}})

    def for_template(self) -> dict[str, Any]:
        return self._json(lambda image: {"type": "image"})

    def as_plain_json(self) -> dict[str, Any]:
        return self.for_template() | {"content": self.text}

    def _json(self, spelt: Callable[[Image], object]) -> dict[str, Any]:
        parts: list[object] = []
        texts = self.content.split(IMAGE_MARK) if self.images else []
        for text, image in zip_longest(texts, self.images):
            parts += [{"type": "text", "text": text}] if text else []
            parts += [spelt(image)] if image else []
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        more = {"name": self.name, "tool_calls": calls or None, "tool_call_id": self.tool_call_id}
        more["reasoning_content"] = self.reasoning
        given = {name: value for name, value in more.items() if value is not None}
        return {"role": self.role, "content": parts or self.content, **given}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: JsonObject
    strict: bool = False
    """Whether the arguments must fit `parameters`."""

    def as_json(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description}
        more = {"parameters": self.parameters} | ({"strict": True} if self.strict else {})
        return {"type": "function", "function": function | more}


@dataclass(frozen=True, slots=True)
class Chat:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool | None = None
    template_variables: JsonObject | None = None
    reasoning_effort: Effort | None = None
    reasoning_tokens: int | None = None
    """The most that it may take. With the variables, it is what `reasoning_effort` comes to."""
    continued: bool = False
    """Whether the answer goes on with the last message, which is the assistant's."""

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(image for message in self.messages for image in message.images)


@dataclass(frozen=True, slots=True)
class Pooling:
    """Texts to embed, or with a query, to score against it. A Finish alone answers it."""

    texts: tuple[str, ...]
    query: str | None = None
    truncate: bool = False
    first: int = 0
    """The place of its first text in the request."""

    @property
    def task(self) -> Task:
        return "embed" if self.query is None else "rerank"


@dataclass(frozen=True, slots=True)
class Sampling:
    """None leaves a value to the model's own generation config."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: tuple[str, ...] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Beams:
    width: int
    length_penalty: float = 1.0


@dataclass(frozen=True, slots=True)
class Labels:
    """All that an answer may be."""

    names: tuple[str, ...]
    temperature: float = 1
    """It divides the logits, so that a probability is as often right as it says."""
    answers: Mapping[str, str] | None = None
    """Where a schema admits only some of them, the text of each."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """What the model reads for a request."""

    tokens: tuple[int, ...]
    text: str
    room: int
    """How many tokens of an answer fit after it."""
    pictures: Pictures | None = None


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One sequence to generate. `n` and a list of prompts each become several of these."""

    input: str | tuple[int, ...] | Chat | Pooling
    sampling: Sampling = Sampling()
    schema: JsonObject | None = None
    logprobs: int | None = None
    """How many alternatives to report beside each token's log-probability; None for no report."""
    usual_length: int | None = None
    """The dialect's own max_tokens, for when neither the request nor a declaration has one."""
    token_ids: bool = False
    """Whether to report the ids of the prompt and the answer. It goes with `logprobs`."""
    running_usage: bool = False
    beams: Beams | None = None
    verbatim: bool = False
    """Whether a text goes to the engine without the declared prompt template."""
    tenant: str = ""
    """Only requests of one tenant share a cached prompt, since a quick answer would betray it."""
    drafts: Mapping[str, int] | None = None
    """The phrases that an engine may guess from, besides the prompt; None for no guesses."""
    labels: Labels | None = None
    """With these, the answer is the likeliest of them, whatever the sampling."""
    echo: bool = False
    """Whether the first delta repeats the prompt, with its `logprobs`. max_tokens may then be 0."""
    prompt: Prompt | None = None
    """`Session.answer` makes it from the input."""


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: str
    logprob: float
    utf8: tuple[int, ...]
    alternatives: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(slots=True)  # Each token makes one, and a frozen one takes four times as long.
class Delta:
    text: str
    logprobs: tuple[TokenLogprob, ...] = ()
    tool_calls: tuple[ToolCallDelta, ...] = ()
    reasoning: str = ""
    token_ids: tuple[int, ...] = ()
    usage: tuple[int, int] | None = None
    """The tokens of the prompt and of the answer so far, with `running_usage`."""
    echoed: str = ""
    """The prompt, with `echo`. Its first token has NaN for a log-probability."""


@dataclass(frozen=True, slots=True)
class Finish:
    """The last event of every sequence that ends well."""

    reason: str
    prompt_tokens: int
    completion_tokens: int
    prompt_token_ids: tuple[int, ...] = ()
    beams: tuple[str, ...] = ()
    """A beam search has no deltas, only these answers, the best first."""
    reasoning_tokens: int = 0
    """The part of `completion_tokens` that the reasoning took."""
    vectors: tuple[bytes, ...] = ()
    """For each text of a Pooling, its embedding or its one score, as little-endian float32."""
    stop: str | None = None
    """The stop string that ended it."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """Of those drafted."""
    probabilities: Mapping[str, float] = field(default_factory=dict)
    """Of each of the request's `labels`."""
    probability: float | None = None
    """Of the one that is the answer."""


Event = Delta | Finish


def with_system(messages: tuple[Message, ...], system: str | None) -> tuple[Message, ...]:
    """Start with this system prompt, unless the messages have one of their own."""
    if not system or any(m.role == "system" and m.content for m in messages):
        return messages
    return (Message("system", system), *(m for m in messages if m.role != "system"))


def joined(deltas: Sequence[Delta]) -> Delta:
    """All of one sequence's deltas as one, with each tool call whole."""
    pieces: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        for piece in delta.tool_calls:
            pieces.setdefault(piece.index, []).append(piece)
    calls = (
        ToolCallDelta(
            index,
            next((piece.id for piece in parts if piece.id), None),
            "".join(piece.name or "" for piece in parts),
            "".join(piece.arguments for piece in parts),
        )
        for index, parts in pieces.items()
    )
    return Delta(
        "".join(delta.text for delta in deltas),
        tuple(token for delta in deltas for token in delta.logprobs),
        tuple(calls),
        "".join(delta.reasoning for delta in deltas),
        tuple(token for delta in deltas for token in delta.token_ids),
        echoed=deltas[0].echoed if deltas else "",
    )


class RequestError(OkazuError):
    """Why a request was refused or could not finish, with the HTTP status that says so."""

    def __init__(
        self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.retry_after = 1


def context_exceeded(cause: str) -> RequestError:
    return RequestError(
        f"{cause} Shorten the prompt, lower max_tokens, or raise context_length in the model's "
        "declaration.",
        code="context_length_exceeded",
    )


def check_fits(tokens: int, context: int) -> None:
    if tokens >= context:
        raise context_exceeded(f"The prompt has {tokens} tokens, but the context holds {context}.")


def client_left() -> RequestError:
    """Only the access log ever shows it. 499 is nginx's status for this."""
    return RequestError("The client closed the connection.", status=499)


def queue_full() -> RequestError:
    message = "The queue is full. Try again shortly, or raise OKAZU_MAX_QUEUE."
    return RequestError(message, status=429, code="queue_full")


def queue_timeout(seconds: float) -> RequestError:
    return RequestError(
        f"The request waited {seconds:g} s for its turn. Try again later, or raise "
        "OKAZU_QUEUE_TIMEOUT.",
        status=503,
        code="queue_timeout",
    )
