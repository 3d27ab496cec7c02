"""Ask a running server the questions, as its clients would."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import quote

from okazu.errors import OkazuError, about
from okazu.progress import step
from okazu.records.reading import as_json
from okazu.remote import Remote, first_choice
from okazu.runner.callers import TEST_HEADER
from okazu.threads import all_of
from okazu.verify.asking import answer_length
from okazu.verify.questions import Question, calls_text
from okazu.verify.scoring import Answers, Scoring

Form = Literal["chat", "text", "prompt"]
"""How a name is asked. A prompt is for a template, which has no system message in it."""


def served_answers(
    connect: Callable[[], Remote],
    names: Mapping[str, Form],
    questions: Sequence[Question],
    scoring: Scoring,
    most: int | None,
) -> dict[str, Answers]:
    """`most` is a declared length."""

    async def asked() -> dict[str, Answers]:
        async with connect() as remote:
            remote.headers[TEST_HEADER] = "1"
            pinned, found = {name: await _pinned(remote, name) for name in names}, {}
            for name, own in pinned.items():
                if own not in found:
                    found[own] = await _answers(remote, own, names[name], questions, scoring, most)
        return {name: found[own] for name, own in pinned.items()}

    return asyncio.run(asked())


async def _pinned(remote: Remote, name: str) -> str:
    """During a canary, a bare name would be answered by two versions."""
    with suppress(OkazuError, LookupError, TypeError):  # Any fault shows at the first question.
        stable = (await remote.call(f"models/{quote(name)}"))["versions"][0]
        return name if "@" in name else f"{name}@{stable.partition('@')[2]}"
    return name


async def _answers(
    remote: Remote,
    name: str,
    form: Form,
    questions: Sequence[Question],
    scoring: Scoring,
    most: int | None,
) -> Answers:
    done, as_chat = 0, form == "chat"

    async def ask(question: Question) -> tuple[str, float | None]:
        nonlocal done
        body: dict[str, Any] = {"model": name, "temperature": 0}
        if as_chat or question.has_images:
            body["messages"] = as_json(question.messages)
            body |= {"tools": [t.as_json() for t in question.tools]} if question.tools else {}
        else:
            turns = (m for m in question.messages if form == "text" or m.role != "system")
            body["prompt"] = "\n\n".join(each.content for each in turns)
        route = "chat/completions" if "messages" in body else "completions"
        with about(question.place):
            for thinks in (False, True):
                body["max_tokens"] = most or answer_length(question, scoring, reasons=thinks)
                message, reason = first_choice(reply := await remote.call(route, body))
                if most or reason != "length" or not message.get("reasoning_content"):
                    break
        report(done := done + 1, len(questions))
        calls = (each["function"] for each in message.get("tool_calls") or ())
        text = calls_text((c["name"], c["arguments"]) for c in calls) or message.get("content")
        return text or "", reply["choices"][0].get("probability")

    with step(f"Asking {name} at {remote.url}") as report:
        found = await all_of(map(ask, questions))
    sure = [probability for _, probability in found if probability is not None]
    return Answers(name, [text for text, _ in found], probabilities=sure)
