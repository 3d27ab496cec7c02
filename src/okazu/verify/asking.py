"""Ask an engine that serves nobody else a list of questions, greedily."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Self

from okazu.catalog.behaviour import CHAT, Behaviour
from okazu.catalog.project import Adapter, Catalog
from okazu.engines.contract import ServedAdapter
from okazu.engines.families import family_of
from okazu.engines.table import check_fields
from okazu.errors import about
from okazu.generation import Chat, GenerationRequest, Pooling, Sampling
from okazu.prepare.context import Context
from okazu.progress import step
from okazu.runner.labels import for_label
from okazu.runner.opening import open_runner
from okazu.runner.routing import Route
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences
from okazu.runner.shaping import shaped
from okazu.runner.supervisor import Supervisor
from okazu.store.lock import Lock, LockedModel
from okazu.verify.questions import (
    COMPARED,
    Question,
    adapter_questions,
    as_asked,
    calls_text,
)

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


@dataclass(frozen=True)
class Asking:
    """What to ask one adapter, or the model alone."""

    questions: Sequence[Question]
    as_chat: bool = True
    max_tokens: int | None = None
    """By default, room for the expected answer."""
    behaviour: Behaviour = field(default_factory=Behaviour)
    """For its labels or its schema. Its prompts are in the questions already."""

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
    catalog: Catalog, adapter: Adapter, behaviour: Behaviour, questions: Sequence[Question] = ()
) -> Asking:
    checks, train = adapter.declared.verify, adapter.declared.train
    as_chat = (not train or train.chat) if checks.chat is None else checks.chat
    length = checks.max_tokens or (_LONG_ANSWER if checks.match == "contains" else None)
    as_chat = as_chat and not behaviour.template
    asked = as_asked(questions or adapter_questions(catalog, adapter), behaviour)
    return Asking(asked, as_chat, length, behaviour)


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
            # No token is shorter than a byte, so this leaves room for any right answer.
            length = max(ANSWER_TOKENS, len((question.expected or "").encode()) + 16)
            if question.expected and family_of(as_chat).thought:
                length += _REASONING_TOKENS
            length += _CALL_TOKENS * bool(question.tools)
            length = min(asking.max_tokens or length, self._supervisor.context // 2)
            sampling = replace(GREEDY, max_tokens=length)
            text = "\n\n".join(message.content for message in question.messages)
            chat = Chat(question.messages, question.tools)
            request = GenerationRequest(chat if as_chat else text, sampling, verbatim=True)
            with about(question.place):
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

    async def _answer(self, adapter: ServedAdapter | None, request: GenerationRequest) -> Output:
        route = Route(self._model.name, "", Behaviour(), adapter)
        [(answer, end)] = await Sequences(self._supervisor, route, [request], owed=True).whole()
        text = calls_text((call.name, call.arguments) for call in answer.tool_calls) or answer.text
        given, session = request.input, self._supervisor.session
        assert not isinstance(given, Pooling)
        given = session.model.templated(adapter, given) if isinstance(given, Chat) else given
        prompt, _ = await session.read(adapter, given)
        output = Output(text, end.prompt_tokens, end.completion_tokens, answer.reasoning, prompt)
        return replace(output, probability=end.probability, probabilities=end.probabilities)

    def _template(self, adapter: ServedAdapter | None, asking: Asking) -> str | None:
        return self._model.chat_template(adapter) if asking.as_chat else None

    def _name(self, adapter: ServedAdapter | None) -> str:
        suffix = "" if adapter is None else f":{adapter.name}"
        return self._model.name + suffix
