"""A route's declared behaviour, applied to a request and to the events of its answer."""

import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from pydantic_core import from_json

from okazu.catalog.behaviour import CHAT, OFF, Behaviour, Filter
from okazu.generation import (
    Chat,
    Delta,
    Event,
    Finish,
    GenerationRequest,
    JsonObject,
    Message,
    Pooling,
    RequestError,
    with_system,
)
from okazu.runner.filters import Filters
from okazu.threads import in_own_thread

_log = logging.getLogger("bentoml.okazu")
_MOST_SECONDS, _MOST_CALLS = 10, 256
_calls: dict[tuple[Filter, ...], set[object]] = defaultdict(set)
"""For each list of filters, its calls that have not returned. Python cannot end a stuck one."""


def shaped(
    request: GenerationRequest, behaviour: Behaviour, index: int, plain: Callable[[str], str] = str
) -> GenerationRequest:
    """`index` is its place among its request's sequences. `plain` escapes control tokens."""
    given = request.input
    if isinstance(given, str) and not request.verbatim:
        if behaviour.prompt_template == CHAT:
            given = Chat((Message("user", given),))
        elif behaviour.template:
            given = behaviour.filled(plain(given))
    usual = {key: value for key, value in behaviour.generation if value is not None}
    effort = usual.pop("reasoning_effort", None)
    if isinstance(given, Chat):
        messages, effort = (
            with_system(given.messages, behaviour.system),
            given.reasoning_effort or effort,
        )
        given = replace(given, messages=messages, reasoning_effort=effort)
    usual.setdefault("max_tokens", request.usual_length)
    if request.beams:
        usual.pop("stop", None)
    if "seed" in usual:
        usual["seed"] += index
    missing = {key: v for key, v in usual.items() if getattr(request.sampling, key) is None}
    hides = behaviour.hides
    if hides and request.logprobs is not None and not request.token_ids:
        raise RequestError(
            "logprobs would show what this model's output filters hide. Leave them out.",
            param="logprobs",
        )
    if behaviour.withholds and isinstance(given, Chat) and given.tools:
        raise RequestError(
            "A tool call would bypass this model's output filters. Leave out tools.", param="tools"
        )
    schema = _schema(request, behaviour)
    sampling, counted = replace(request.sampling, **missing), request.running_usage or hides
    drafts = None if behaviour.drafts == OFF else behaviour.phrases
    return replace(
        request, input=given, schema=schema, sampling=sampling, running_usage=counted, drafts=drafts
    )


def _schema(request: GenerationRequest, behaviour: Behaviour) -> JsonObject | None:
    """The declared one, for a request that has none, or that asks only for some JSON object."""
    chat = request.input if isinstance(request.input, Chat) else Chat(())
    goes_on = request.echo or request.beams or request.labels or chat.continued
    if not behaviour.answer_schema or goes_on or isinstance(request.input, Pooling):
        return request.schema
    declared: JsonObject = from_json(behaviour.answer_schema)
    if declared.get("type") == "object":
        return declared if request.schema in (None, {"type": "object"}) else request.schema
    return declared if request.schema is None and not chat.tools else request.schema


async def inlined(events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
    """The reasoning at the start of the text, between <think> and </think>."""
    is_open = False
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Delta):
                text = "<think>\n" * (bool(event.reasoning) and not is_open) + event.reasoning
                is_open |= bool(event.reasoning)
                if is_open and (event.text or event.tool_calls):
                    text, is_open = f"{text}\n</think>\n\n", False
                event = replace(event, text=text + event.text, reasoning="")
            yield event


async def _apart(feed: Callable[[], str], calls: set[object]) -> str:
    def counted() -> str:
        calls.add(feed)
        try:
            return feed()
        finally:
            calls.discard(feed)

    if len(calls) >= _MOST_CALLS:
        raise TimeoutError
    return await in_own_thread(counted, _MOST_SECONDS)


async def filtered(
    events: AsyncGenerator[Event],
    behaviour: Behaviour,
    tokenize: Callable[[str], Awaitable[tuple[int, ...]]] | None,
) -> AsyncGenerator[Event]:
    """With `tokenize`, the ids are those of the filtered text: the engine's would give it away."""
    filters, usage = Filters(behaviour), (0, 0)

    async def passed(stages: Filters, text: str, *, last: bool) -> str:
        try:
            if behaviour.code:  # The user's own function may be slow.
                return await _apart(partial(stages.feed, text, last=last), _calls[behaviour.output])
            return stages.feed(text, last=last)
        except Exception as error:
            # Not its message, which may quote the answer.
            _log.error("An output filter raised %s.", type(error).__name__)
            message = (
                f"An output filter failed ({type(error).__name__}), so the answer is withheld."
            )
            raise RequestError(message, status=500, code="filter_error") from None

    async def rewritten(delta: Delta, text: str) -> Delta:
        ids = await tokenize(text) if tokenize and text else ()
        reasoning = "" if behaviour.withholds else delta.reasoning
        return replace(delta, text=text, token_ids=ids, reasoning=reasoning)

    async with aclosing(events):
        async for event in events:
            if isinstance(event, Finish):
                if event.beams:
                    beams = [await passed(Filters(behaviour), b, last=True) for b in event.beams]
                    event = replace(event, beams=tuple(beams))
                elif text := await passed(filters, "", last=True):
                    yield await rewritten(Delta(""), text)
                yield replace(event, reason=filters.ended or event.reason)
                return
            usage = event.usage or usage
            text = await passed(filters, event.text, last=False)
            if text or event.logprobs or event.tool_calls or event.reasoning or event.echoed:
                yield await rewritten(event, text)
            if filters.ended:
                break
    yield Finish(filters.ended or "stop", *usage)
