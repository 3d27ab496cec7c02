"""Ask an engine that serves nobody else a list of questions, greedily."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Self

from okazu.catalog.behaviour import CHAT, Behaviour
from okazu.catalog.project import Adapter
from okazu.catalog.sections import AdapterChecks
from okazu.engines.contract import ServedAdapter
from okazu.engines.families import family_of
from okazu.engines.session import Passage
from okazu.engines.table import check_fields
from okazu.errors import OkazuError, about
from okazu.generation import Chat, GenerationRequest, Pooling, Sampling
from okazu.images import Pictures
from okazu.prepare.context import Context
from okazu.progress import step
from okazu.runner.checks import check_images
from okazu.runner.labels import for_label
from okazu.runner.opening import open_runner
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences
from okazu.runner.shaping import shaped
from okazu.runner.supervisor import Supervisor
from okazu.store.lock import Lock, LockedModel
from okazu.verify.measures import IMPOSSIBLE
from okazu.verify.questions import COMPARED, Question, as_asked, calls_text, without_thought
from okazu.verify.scoring import Scoring

ANSWER_TOKENS, _LONG_ANSWER = 32, 512
_REASONING_TOKENS, _CALL_TOKENS = 1024, 64
GREEDY = Sampling(temperature=0, repetition_penalty=1)


@dataclass(frozen=True)
class Output:
    text: str
    prompt_tokens: int
    tokens: int
    reasoning: str = ""
    prompt: tuple[int, ...] = ()
    """The tokens that the engine was given. `prompt_tokens` is its own count of them."""
    probability: float | None = None
    probabilities: Mapping[str, float] = field(default_factory=dict)
    pictures: Pictures | None = None


@dataclass(frozen=True)
class Asking:
    """What to ask one adapter, or the model alone."""

    questions: Sequence[Question]
    as_chat: bool = True
    max_tokens: int | None = None
    """By default, room for the expected answer."""
    behaviour: Behaviour = field(default_factory=Behaviour)
    """For its labels or its schema. Its prompts are in the questions already."""
    scoring: Scoring = field(default_factory=Scoring)

    def of(self, adapter: ServedAdapter | None) -> Self:
        """A head reads plain text, and no system prompt, unless it is declared to read chats."""
        if not adapter or not adapter.is_head or self.behaviour.prompt_template == CHAT:
            return self
        questions = [
            replace(each, messages=tuple(m for m in each.messages if m.role != "system"))
            for each in self.questions
        ]
        return replace(self, questions=questions, as_chat=False)


def asking_of(
    adapter: Adapter, behaviour: Behaviour, questions: Sequence[Question], scoring: Scoring
) -> Asking:
    length = answer_limit(adapter.declared.verify, scoring)
    asked = as_asked(questions, behaviour)
    return Asking(asked, takes_chats(adapter, behaviour), length, behaviour, scoring)


def takes_chats(adapter: Adapter, behaviour: Behaviour) -> bool:
    checks, train = adapter.declared.verify, adapter.declared.train
    as_chat = (not train or train.chat) if checks.chat is None else checks.chat
    return as_chat and not behaviour.template


def answer_limit(checks: AdapterChecks, scoring: Scoring) -> int | None:
    return checks.max_tokens or (_LONG_ANSWER if "contains" in scoring.measures else None)


def answer_length(question: Question, scoring: Scoring, *, reasons: bool) -> int:
    """No token is shorter than a byte, so this leaves room for the expected answer."""
    least = _LONG_ANSWER if scoring.judge or scoring.function else ANSWER_TOKENS
    length = max(least, len((question.expected or "").encode()) + 16)
    length += _REASONING_TOKENS * bool(question.expected and reasons)
    return length + _CALL_TOKENS * bool(question.tools)


def lone_runner(name: str, locked: LockedModel, context: Context) -> Runner:
    return open_runner(Lock(models={name: locked}), context.settings, "check", context.hardware)


@asynccontextmanager
async def started(runner: Runner) -> AsyncIterator[Supervisor]:
    [supervisor] = runner.supervisors.values()
    async with AsyncExitStack() as stack:
        with step(f"Starting {supervisor.model.name} on {supervisor.engine_name}"):
            await stack.enter_async_context(runner.running())
        yield supervisor


class Asker:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._model = supervisor, supervisor.model

    async def answers(self, adapter: ServedAdapter | None, asking: Asking) -> list[Output]:
        answers: list[Output] = []
        asking, declared = asking.of(adapter), asking.behaviour
        # With this template, `for_label` and `shaped` leave a prompt as it is given.
        own = Behaviour(
            prompt_template=CHAT, labels=declared.labels, answer_schema=declared.answer_schema
        )
        route = Route(self._model.name, "", own, adapter)
        slots, as_chat = self._supervisor.capacity.slots, self._template(adapter, asking)

        async def ask(question: Question) -> Output:
            length = answer_length(
                question, asking.scoring, reasons=bool(family_of(as_chat).thought)
            )
            length = min(asking.max_tokens or length, self._supervisor.context // 2)
            sampling = replace(GREEDY, max_tokens=length)
            text = "\n\n".join(message.content for message in question.messages)
            chat = Chat(question.messages, question.tools)
            given = chat if as_chat or chat.images else text
            request = GenerationRequest(given, sampling, verbatim=True)
            with about(question.place):
                check_images(chat, self._model, adapter, self._supervisor.context)
                request = replace(shaped(for_label(request, route), own, 0), drafts=None)
                check_fields(self._supervisor.engine_name, request)
                return await self._answer(adapter, request)

        with step(
            f"Asking {self._name(adapter)}", shown=len(asking.questions) > COMPARED
        ) as report:
            for start in range(0, len(asking.questions), slots):
                report(start, len(asking.questions))
                answers += await asyncio.gather(*map(ask, asking.questions[start : start + slots]))
        return answers

    async def losses(self, adapter: ServedAdapter | None, asking: Asking) -> list[float]:
        """On each expected answer, in bits for each byte, so that any two tokenizers compare."""
        if not asking.scoring.needs_losses:
            return []
        if adapter and adapter.is_head:
            raise OkazuError(f"{adapter.name} has a head, and so no loss on a text. Use `exact`.")
        losses: list[float] = []
        with step(f"Measuring the loss of {self._name(adapter)}") as report:
            for question in asking.questions:
                report(len(losses), len(asking.questions))
                with about(question.place):
                    losses.append(await self._loss(adapter, asking, question))
        return losses

    async def _loss(
        self, adapter: ServedAdapter | None, asking: Asking, question: Question
    ) -> float:
        session, room = self._supervisor.session, self._supervisor.context - 2
        given: str | Chat = "\n\n".join(message.content for message in question.messages)
        opening, expected = "", without_thought(question.expected or "")
        if self._template(adapter, asking) or question.has_images:
            given = session.model.templated(adapter, Chat(question.messages, question.tools))
            opening, expected = session.model.around_answer(adapter, given)[0], expected.strip()
        read = await session.prompt(adapter, given)
        prompt = read.tokens
        if opening.strip():
            prompt, opening = prompt + await session.encode(adapter, opening, opened=False), ""
        answer = await session.encode(adapter, opening + expected, opened=False)
        if not (kept := answer[: max(0, room - len(prompt))]):
            raise OkazuError("the context has no room for its answer. Shorten the example.")
        passage = Passage(prompt + kept, len(prompt), 0, pictures=read.pictures)
        steps = await self._supervisor.score(adapter, passage)
        logprobs = (found[token] for found, token in zip(steps, kept, strict=True))
        nats = -sum(each if each > IMPOSSIBLE else IMPOSSIBLE for each in logprobs)
        return nats / math.log(2) / (len((opening + expected).encode()) * len(kept) / len(answer))

    async def _answer(self, adapter: ServedAdapter | None, request: GenerationRequest) -> Output:
        route = Route(self._model.name, "", Behaviour(), adapter)
        [(answer, end)] = await Sequences(self._supervisor, route, [request], owed=True).whole()
        text = calls_text((call.name, call.arguments) for call in answer.tool_calls) or answer.text
        given, session = request.input, self._supervisor.session
        assert not isinstance(given, Pooling)
        given = session.model.templated(adapter, given) if isinstance(given, Chat) else given
        prompt, counts = (
            await session.prompt(adapter, given),
            (end.prompt_tokens, end.completion_tokens),
        )
        labels = end.probability, end.probabilities
        return Output(text, *counts, answer.reasoning, prompt.tokens, *labels, prompt.pictures)

    def _template(self, adapter: ServedAdapter | None, asking: Asking) -> str | None:
        return self._model.chat_template(adapter) if asking.as_chat else None

    def _name(self, adapter: ServedAdapter | None) -> str:
        suffix = "" if adapter is None else f":{adapter.name}"
        return self._model.name + suffix
