"""OpenTelemetry's `gen_ai.*` attributes. None holds a caller's text, so no stop strings either."""

from collections.abc import Sequence
from contextvars import ContextVar

from opentelemetry.trace import INVALID_SPAN, Span, StatusCode
from opentelemetry.util.types import AttributeValue

from okazu.generation import Chat, Finish, GenerationRequest, Pooling
from okazu.runner.routing import Route

SPAN: ContextVar[Span] = ContextVar("okazu_span", default=INVALID_SPAN)
"""That of an HTTP request which is one generation. A user's own method may make several."""

_SAMPLING: dict[str, type[int | float]] = {
    "max_tokens": int,
    "seed": int,
    "temperature": float,
    "top_p": float,
    "top_k": float,
    "frequency_penalty": float,
    "presence_penalty": float,
}


def trace_request(span: Span, route: Route, requests: Sequence[GenerationRequest]) -> None:
    if not (span.is_recording() and requests):
        return
    first = requests[0]
    attributes: dict[str, AttributeValue] = {
        "gen_ai.provider.name": "okazu",
        "gen_ai.operation.name": _operation(first),
        "gen_ai.request.model": route.full_name,
    }
    for name, kind in _SAMPLING.items():
        if (value := getattr(first.sampling, name)) is not None:
            attributes[f"gen_ai.request.{name}"] = kind(value)
    if first.schema is not None:
        attributes["gen_ai.output.type"] = "json"
    if len(requests) > 1 and route.task == "generate":
        attributes["gen_ai.request.choice.count"] = len(requests)
    span.set_attributes(attributes)


def trace_answer(span: Span, route: Route, answer_id: str, ends: Sequence[Finish]) -> None:
    if not span.is_recording():
        return
    attributes: dict[str, AttributeValue] = {
        "gen_ai.response.model": route.version,
        "gen_ai.response.id": answer_id,
        "gen_ai.usage.input_tokens": sum(end.prompt_tokens for end in ends),
    }
    if route.task == "generate":
        attributes["gen_ai.response.finish_reasons"] = [end.reason for end in ends]
        attributes["gen_ai.usage.output_tokens"] = sum(end.completion_tokens for end in ends)
    if reasoning := sum(end.reasoning_tokens for end in ends):
        attributes["gen_ai.usage.reasoning.output_tokens"] = reasoning
    span.set_attributes(attributes)


def trace_error(span: Span, route: Route, code: str, status: int) -> None:
    """It leaves out the message, which may quote a prompt or an answer."""
    if not span.is_recording():
        return
    span.set_attributes({"error.type": code, "gen_ai.response.model": route.version})
    if status >= 500:  # A stream has sent its 200 by then.
        span.set_status(StatusCode.ERROR)


def _operation(request: GenerationRequest) -> str:
    if isinstance(request.input, Pooling):
        return "embeddings" if request.input.task == "embed" else "rerank"
    return "chat" if isinstance(request.input, Chat) else "text_completion"
