"""What becomes of one request, told to the metrics, to the day's report and to its span."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from opentelemetry.trace import INVALID_SPAN, Span

from okazu.generation import Event, Finish, GenerationRequest, RequestError
from okazu.runner.ledger import Ledger
from okazu.runner.metrics import ModelTally
from okazu.runner.routing import Route
from okazu.runner.tracing import trace_answer, trace_error, trace_request
from okazu.store.reports import Subject, timed

_NOBODY = Subject(key="", model="")


class Meter:
    def __init__(
        self,
        route: Route,
        model: ModelTally,
        subject: Subject = _NOBODY,
        ledger: Ledger | None = None,
        span: Span = INVALID_SPAN,
    ) -> None:
        name = route.adapter_name
        self._route, self._ledger, self._span = route, ledger, span
        self._tally = model.adapters[name].versions[route.version if name else ""]
        self._usage = model.usage[subject.key, name]
        self._subject = subject
        self._arrived = time.monotonic()

    def asked(self, requests: Sequence[GenerationRequest], *, is_cold: bool) -> None:
        self._tally.requests += 1
        self._tally.cold_requests += is_cold
        self._count(requests=1)
        trace_request(self._span, self._route, requests)

    def had_turn(self, arrived: float) -> None:
        self._tally.queue_wait_seconds.observe(time.monotonic() - arrived)

    def began(self, arrived: float) -> None:
        self._tally.time_to_first_token_seconds.observe(time.monotonic() - arrived)

    async def paced(self, events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
        """For the engine's own events, since a filter may hold all of them back until the end."""
        first = None
        async with aclosing(events):
            async for event in events:
                if not isinstance(event, Finish):
                    first = first or time.monotonic()
                elif first and event.completion_tokens > 1:
                    seconds = (time.monotonic() - first) / (event.completion_tokens - 1)
                    self._tally.time_per_output_token_seconds.observe(seconds)
                yield event

    def finished(self, end: Finish) -> None:
        """One of its sequences."""
        self._tally.prompt_tokens += end.prompt_tokens
        self._tally.completion_tokens += end.completion_tokens
        self._tally.drafted_tokens += end.drafted_tokens
        self._tally.accepted_tokens += end.accepted_tokens
        self._count(prompt_tokens=end.prompt_tokens, completion_tokens=end.completion_tokens)

    def answered(self, answer_id: str, ends: Sequence[Finish]) -> None:
        """All of its sequences have ended well."""
        self._tally.request_duration_seconds.observe(seconds := time.monotonic() - self._arrived)
        self._count(**timed(seconds))
        trace_answer(self._span, self._route, answer_id, ends)

    def failed(self, error: Exception) -> None:
        self._tally.errors[code := error_code(error)] += 1
        status = error.status if isinstance(error, RequestError) else 500
        self._count(errors=1, faults=int(status >= 500 or code == "adapter_has_no_effect"))
        trace_error(self._span, self._route, code, status)

    def _count(self, **counts: int) -> None:
        self._usage.update(counts)
        if self._ledger:
            self._ledger.add(self._subject, counts)


def error_code(error: Exception) -> str:
    if not isinstance(error, RequestError):
        return "internal"
    return error.code or {499: "client_left"}.get(error.status, "invalid_request")
