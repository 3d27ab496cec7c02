"""Start a prepared model's engine as the service would, and record what it does."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from okazu.engines.contract import ServedAdapter, with_results_shown
from okazu.engines.families import in_family_terms
from okazu.engines.session import Passage, Scores
from okazu.errors import OkazuError
from okazu.generation import Chat, GenerationRequest
from okazu.progress import step
from okazu.runner.supervisor import Supervisor
from okazu.verify.asking import ANSWER_TOKENS, GREEDY, Asker, Asking, Output
from okazu.verify.measures import IMPOSSIBLE
from okazu.verify.questions import CAPTION, COMPARED, SHOWN, Question, as_asked, picture_question
from okazu.verify.reference import Reference, View
from okazu.verify.scoring import BY_TEXT, Scoring
from okazu.verify.subjects import DEFAULT_TEXT

_WINDOW, _MOST_WINDOWS, _TIMED_TOKENS = 256, 32, 64
_CLASSIFIED, _PROSE_CHARACTERS = 32, 500


@dataclass
class Observation:
    questions: Sequence[Question]
    scoring: Scoring
    answers: list[Output]
    prompts: list[list[int]]
    """The tokens of the first few, as transformers makes them."""
    passages: list[Passage] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    base_scores: list[Scores] = field(default_factory=list)
    base_answers: list[Output] = field(default_factory=list)
    tokens_per_second: float = 0
    losses: tuple[Sequence[float], Sequence[float]] = (), ()
    """The base's and the adapter's, on the expected answers."""
    prose: tuple[float, float] | None = None
    """The same on ordinary text, where there are no examples."""
    views: list[View | None] = field(default_factory=list)
    """For each of `prompts`, and so for an adapter's passages."""
    picture: "Observation | None" = None
    """Of a built-in one, where the encoder matters and no question has an image."""
    adapts_encoder: bool = False


class Observer(Asker):
    def __init__(
        self, supervisor: Supervisor, reference: Reference, imported: Mapping[str, Path]
    ) -> None:
        """`imported` has each adapter's folder as PEFT reads it."""
        super().__init__(supervisor)
        self._reference, self._imported = reference, imported

    async def observe(
        self, text: str | None, adapters: Mapping[str, Asking], general: Asking
    ) -> dict[str | None, Observation]:
        """With a `text`, the model itself is observed too, under the key None."""
        seen: dict[str | None, Observation] = {}
        if text is not None:
            seen[None] = await self._alone(text, general)
            seen[None].picture = await self._picture(None, general) if self._model.encoder else None
        for adapter in self._model.adapters:
            if adapter.name in adapters:
                own = seen[adapter.name] = await self._adapted(adapter, adapters[adapter.name])
                images = adapter.images if self._model.encoder else None
                matters = images and not images.refusal and (images.adapts_encoder or images.tiling)
                if matters and not any(own.views):
                    own.picture = await self._picture(adapter, adapters[adapter.name])
        return seen

    async def _picture(self, adapter: ServedAdapter | None, asking: Asking) -> Observation:
        questions = as_asked([picture_question()], asking.behaviour)
        seen, _ = await self._asked(adapter, Asking(questions))
        caption = await self._supervisor.session.encode(adapter, CAPTION, opened=False)
        await self._score_answers(adapter, seen, [list(caption)])
        return seen

    async def _score_answers(
        self, adapter: ServedAdapter | None, seen: Observation, continuations: list[list[int]]
    ) -> None:
        """With images, each side reads its own prompt, so that a difference in them shows."""
        for prompt, answer, output in zip(seen.prompts, continuations, seen.answers, strict=False):
            prompt = list(output.prompt) if output.pictures else prompt
            tokens = tuple((prompt + answer[:ANSWER_TOKENS])[: self._supervisor.context - 2])
            start = min(len(prompt), len(tokens) - 1)
            seen.passages.append(Passage(tokens, start, pictures=output.pictures))
        seen.scores = await self._scores(adapter, seen.passages)
        if adapter:
            size = self._model.facts.vocab_size  # The base has no tokens that the adapter adds.
            known = [
                replace(p, tokens=tuple(t if t < size else 0 for t in p.tokens))
                for p in seen.passages
            ]
            seen.base_scores = await self._scores(None, known)
            seen.adapts_encoder = adapter.adapts_encoder and any(seen.views)

    async def _alone(self, text: str, asking: Asking) -> Observation:
        length = min(_WINDOW, (self._supervisor.context - 2) // 2 * 2)
        windows = await asyncio.to_thread(
            self._reference.windows, text[: _MOST_WINDOWS * length * 16], length
        )
        if not windows:
            raise OkazuError(f"its verify.text is shorter than {length} tokens. Give a longer one.")
        seen, _ = await self._asked(None, replace(asking, questions=asking.questions[:SHOWN]))
        # As llama-perplexity does, score the second half, where each token has some context.
        seen.passages = [Passage(tuple(w), length // 2 + 1) for w in windows[:_MOST_WINDOWS]]
        seen.scores = await self._scores(None, seen.passages)
        count = min(_TIMED_TOKENS, length // 2)
        timed = replace(GREEDY, max_tokens=count, ignore_eos=True)
        began = time.perf_counter()
        answer = await self._answer(None, GenerationRequest(tuple(windows[0][:4]), timed))
        seen.tokens_per_second = answer.tokens / (time.perf_counter() - began)
        return seen

    async def _adapted(self, adapter: ServedAdapter, asking: Asking) -> Observation:
        seen, continuations = await self._asked(adapter, asking := asking.of(adapter))
        if adapter.is_head:
            await self.losses(adapter, asking)  # It refuses, if they are asked for.
            for prompt, output in zip(seen.prompts, seen.answers, strict=False):
                seen.passages.append(Passage((*prompt, 0), len(prompt)))
                shares = enumerate(output.probabilities.values())
                seen.scores.append([{i: math.log(p) if p else IMPOSSIBLE for i, p in shares}])
            return seen
        await self._score_answers(adapter, seen, continuations)
        has_examples = asking.questions[0].expected is not None
        is_rival = has_examples and asking.scoring.measures[0] not in (*BY_TEXT, "loss")
        if is_rival:
            try:
                seen.base_answers = await self.answers(None, asking)
            except OkazuError:
                seen.base_answers = [await self._of_base(q, asking) for q in asking.questions]
        else:
            shown, plain = asking.questions[:SHOWN], Asking((), asking.as_chat)
            seen.base_answers = [
                await self._of_base(replace(q, expected=None), plain) for q in shown
            ]
        if has_examples:
            seen.losses = await self.losses(None, asking), await self.losses(adapter, asking)
        elif not asking.behaviour.labels and not self._model.facts.encoder_decoder:
            seen.prose = await self._prose_loss(None), await self._prose_loss(adapter)
        return seen

    async def _of_base(self, question: Question, asking: Asking) -> Output:
        try:
            return (await self.answers(None, replace(asking, questions=[question])))[0]
        except OkazuError as error:  # The base may not write the adapter's syntax at all.
            return Output(f"({error})", 0, 0)

    async def _prose_loss(self, adapter: ServedAdapter | None) -> float:
        text = DEFAULT_TEXT.read_text("utf-8")[:_PROSE_CHARACTERS]
        tokens = (await self._supervisor.session.prompt(adapter, text)).tokens[
            : self._supervisor.context - 2
        ]
        steps = await self._supervisor.score(adapter, Passage(tokens, 1, 0))
        return -fmean(_number(found[id]) for found, id in zip(steps, tokens[1:], strict=True))

    async def _asked(
        self, adapter: ServedAdapter | None, asking: Asking
    ) -> tuple[Observation, list[Any]]:
        answers = await self.answers(adapter, asking)
        count = _CLASSIFIED if adapter and adapter.is_head else COMPARED
        count = SHOWN if any(answer.pictures for answer in answers[:count]) else count
        folder = self._imported[adapter.name] if adapter else None
        pairs, views = list[object](), dict[int, tuple[list[int], View]]()
        template = self._template(adapter, asking)
        for question, answer in zip(asking.questions[:count], answers, strict=False):
            chat = Chat(question.messages, question.tools)
            if own := self._model.chat_template(adapter) if answer.pictures else template:
                vocabulary = self._model.vocabulary_of(adapter)
                chat = vocabulary.plain_chat(in_family_terms(chat, own), own)
            tools, text = [t.as_json() for t in chat.tools] or None, answer.reasoning + answer.text
            messages = [message.as_plain_json() for message in chat.messages]
            if shown := answer.pictures:
                parts = [m.for_template() for m in with_results_shown(chat, shown.tiling).messages]
                size = shown.tiling.processor_size if self._model.options.image_size else None
                given = own, parts, tools, shown.images, folder, size
                views[len(pairs)] = await asyncio.to_thread(self._reference.pictured, *given)
                text = text.lstrip("\n")  # vLLM would read it as one token with the prompt's end.
            pairs.append((messages, tools, text))
        tokenizer = folder if adapter and adapter.adds_tokens else None
        tokens = await asyncio.to_thread(self._reference.dialogues, template, pairs, tokenizer)
        prompts = [views[i][0] if i in views else prompt for i, (prompt, _) in enumerate(tokens)]
        seen = Observation(asking.questions, asking.scoring, answers, prompts)
        seen.views = [views[index][1] if index in views else None for index in range(len(pairs))]
        return seen, [answer for _, answer in tokens]

    async def _scores(
        self, adapter: ServedAdapter | None, passages: Sequence[Passage]
    ) -> list[Scores]:
        scores: list[Scores] = []
        with step(f"Scoring {self._name(adapter)}") as report:
            for passage in passages:
                report(len(scores), len(passages))
                steps = await self._supervisor.score(adapter, passage)
                scores.append([{token: _number(v) for token, v in s.items()} for s in steps])
        return scores


def _number(logprob: float) -> float:
    return max(logprob, IMPOSSIBLE) if math.isfinite(logprob) else IMPOSSIBLE
