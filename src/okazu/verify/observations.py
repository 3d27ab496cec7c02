"""Start a prepared model's engine as the service would, and record what it does."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from okazu.catalog.behaviour import Behaviour
from okazu.engines.contract import Passage, Scores, ServedAdapter
from okazu.engines.families import family_of, in_family_terms
from okazu.engines.table import check_fields
from okazu.errors import OkazuError, about
from okazu.generation import Chat, GenerationRequest, Sampling
from okazu.progress import step
from okazu.records.reading import as_json
from okazu.runner.routing import Route
from okazu.runner.sequences import Sequences
from okazu.runner.supervisor import Supervisor
from okazu.verify.measures import IMPOSSIBLE
from okazu.verify.questions import COMPARED, SHOWN, Question, calls_text
from okazu.verify.reference import Reference

ANSWER_TOKENS = 32
_WINDOW, _MOST_WINDOWS, _TIMED_TOKENS = 256, 32, 64
_REASONING_TOKENS, _CALL_TOKENS = 1024, 64
_GREEDY = Sampling(temperature=0, repetition_penalty=1)


@dataclass(frozen=True)
class Output:
    text: str
    prompt_tokens: int
    tokens: int
    reasoning: str = ""


@dataclass(frozen=True)
class Asking:
    """What to ask one adapter, or the model alone."""

    questions: Sequence[Question]
    as_chat: bool = True
    max_tokens: int | None = None
    """By default, room for the expected answer."""


@dataclass
class Observation:
    questions: Sequence[Question]
    answers: list[Output]
    prompts: list[list[int]]
    """The tokens of the first few, as transformers makes them."""
    passages: list[Passage] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    base_scores: list[Scores] = field(default_factory=list)
    base_answers: list[Output] = field(default_factory=list)
    tokens_per_second: float = 0


class Observer:
    def __init__(self, supervisor: Supervisor, reference: Reference) -> None:
        self._supervisor, self._reference = supervisor, reference
        self._model = supervisor.model

    def observe(
        self, text: str | None, adapters: Mapping[str, Asking], general: Asking
    ) -> dict[str | None, Observation]:
        """With a `text`, the model itself is observed too, under the key None."""

        async def run() -> dict[str | None, Observation]:
            seen: dict[str | None, Observation] = {}
            try:
                with step(f"Starting {self._model.name} on {self._supervisor.engine_name}"):
                    await self._supervisor.start()
                if text is not None:
                    seen[None] = await self._alone(text, general)
                for adapter in self._model.adapters:
                    if adapter.name in adapters:
                        seen[adapter.name] = await self._adapted(adapter, adapters[adapter.name])
            finally:
                await self._supervisor.stop()
            return seen

        return asyncio.run(run())

    async def _alone(self, text: str, asking: Asking) -> Observation:
        length = min(_WINDOW, (self._supervisor.context - 2) // 2 * 2)
        windows = self._reference.windows(text[: _MOST_WINDOWS * length * 16], length)
        if not windows:
            raise OkazuError(f"its verify.text is shorter than {length} tokens. Give a longer one.")
        seen, _ = await self._asked(None, replace(asking, questions=asking.questions[:SHOWN]))
        # As llama-perplexity does, score the second half, where each token has some context.
        seen.passages = [Passage(tuple(w), length // 2 + 1) for w in windows[:_MOST_WINDOWS]]
        seen.scores = await self._scores(None, seen.passages)
        count = min(_TIMED_TOKENS, length // 2)
        timed = replace(_GREEDY, max_tokens=count, ignore_eos=True)
        began = time.perf_counter()
        answer = await self._answer(None, GenerationRequest(tuple(windows[0][:4]), timed))
        seen.tokens_per_second = answer.tokens / (time.perf_counter() - began)
        return seen

    async def _adapted(self, adapter: ServedAdapter, asking: Asking) -> Observation:
        seen, continuations = await self._asked(adapter, asking)
        for prompt, answer in zip(seen.prompts, continuations, strict=True):
            tokens = (prompt + answer[:ANSWER_TOKENS])[: self._supervisor.context - 2]
            seen.passages.append(Passage(tuple(tokens), min(len(prompt), len(tokens) - 1)))
        seen.scores = await self._scores(adapter, seen.passages)
        seen.base_scores = await self._scores(None, seen.passages)
        shown = [Question(each.messages, tools=each.tools) for each in asking.questions[:SHOWN]]
        for question in shown:
            try:
                seen.base_answers += await self._answers(None, Asking([question], asking.as_chat))
            except OkazuError as error:  # The base may not write the adapter's syntax at all.
                seen.base_answers.append(Output(f"({error})", 0, 0))
        return seen

    async def _asked(
        self, adapter: ServedAdapter | None, asking: Asking
    ) -> tuple[Observation, list[Any]]:
        answers = await self._answers(adapter, asking)
        template, pairs = self._template(adapter, asking), []
        for question, answer in zip(asking.questions[:COMPARED], answers, strict=False):
            messages = as_json(in_family_terms(Chat(question.messages), template).messages)
            tools = [tool.as_json() for tool in question.tools] or None
            pairs.append((messages, tools, answer.reasoning + answer.text))
        tokens = self._reference.dialogues(template, pairs)
        seen = Observation(asking.questions, answers, [prompt for prompt, _ in tokens])
        return seen, [answer for _, answer in tokens]

    async def _answers(self, adapter: ServedAdapter | None, asking: Asking) -> list[Output]:
        answers: list[Output] = []
        slots, as_chat = self._supervisor.capacity.slots, self._template(adapter, asking)

        async def ask(question: Question) -> Output:
            # No token is shorter than a byte, so this leaves room for any right answer.
            length = max(ANSWER_TOKENS, len((question.expected or "").encode()) + 16)
            if question.expected and family_of(as_chat).thought:
                length += _REASONING_TOKENS
            length += _CALL_TOKENS * bool(question.tools)
            length = min(asking.max_tokens or length, self._supervisor.context // 2)
            sampling = replace(_GREEDY, max_tokens=length)
            text = "\n\n".join(message.content for message in question.messages)
            chat = Chat(question.messages, question.tools)
            request = GenerationRequest(chat if as_chat else text, sampling)
            with about(question.place):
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
        return Output(text, end.prompt_tokens, end.completion_tokens, answer.reasoning)

    async def _scores(
        self, adapter: ServedAdapter | None, passages: Sequence[Passage]
    ) -> list[Scores]:
        scores: list[Scores] = []
        with step(f"Scoring {self._name(adapter)}") as report:
            for passage in passages:
                report(len(scores), len(passages))
                steps = await self._supervisor.session.score(adapter, passage)
                scores.append([{token: _number(v) for token, v in s.items()} for s in steps])
        return scores

    def _template(self, adapter: ServedAdapter | None, asking: Asking) -> str | None:
        return self._model.chat_template(adapter) if asking.as_chat else None

    def _name(self, adapter: ServedAdapter | None) -> str:
        suffix = "" if adapter is None else f":{adapter.name}"
        return self._model.name + suffix


def _number(logprob: float) -> float:
    return max(logprob, IMPOSSIBLE) if math.isfinite(logprob) else IMPOSSIBLE
