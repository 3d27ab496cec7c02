"""Turn captured requests and their feedback into training records."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from okazu.catalog.declarations import split_version
from okazu.errors import OkazuError, did_you_mean
from okazu.settings import Settings
from okazu.store.captures import read_captured
from okazu.store.digests import digest_of
from okazu.store.private import write_private
from okazu.store.reviews import Review, review_of

_Answer = tuple[dict[str, Any], Review]
"""A captured request, and its feedback."""
_KINDS = ("not reviewed", "marked good", "corrected")
_NO_KEY = "-"


def write_dataset(
    name: str, file: Path, keys: Collection[str], settings: Settings, *, reviewed: bool
) -> Counter[str]:
    """Each prompt appears once, with its best-attested answer. Return how many of each kind."""
    if not settings.capture:
        raise OkazuError("Set OKAZU_CAPTURE to the folder that the server captures to.")
    if file.suffix.lower() != ".jsonl" or file.exists():
        raise OkazuError(f"{file} exists, or does not end in .jsonl. Name a new .jsonl file.")
    by_prompt: dict[str, _Prompt] = defaultdict(_Prompt)
    for record, review in _of_keys(_answers(settings.capture, name), name, keys):
        by_prompt[digest_of([record["messages"][:-1], record["tools"]])].add(record, review)
    best = filter(None, (each.best() for each in by_prompt.values()))
    if not (kept := [(kind, line) for kind, line in best if kind or not reviewed]):
        raise OkazuError(f"No captured answer of {name} is fit to train on. Send some feedback.")
    write_private(file, "".join(f"{line}\n" for _, line in kept))
    return Counter(_KINDS[kind] for kind, _ in kept)


class _Prompt:
    """A correction goes before a good answer, and that before one that nobody has looked at."""

    def __init__(self) -> None:
        self._reviewed: dict[str, tuple[int, float]] = {}
        self._bad: dict[str, float] = {}
        self._latest: tuple[float, str] | None = None

    def add(self, record: dict[str, Any], review: Review) -> None:
        *asked, answer = record["messages"]

        def line(message: object) -> str:
            tools = {"tools": record["tools"]} if record["tools"] else {}
            return json.dumps({"messages": [*asked, message], **tools}, ensure_ascii=False)

        if review.rating == "bad":
            self._bad[line(answer)] = max(self._bad.get(line(answer), 0), review.time)
        if review.correction or review.rating == "good":
            right = {"role": "assistant", "content": review.correction}
            text = line(right if review.correction else answer)
            rank = 1 + bool(review.correction), review.time
            self._reviewed[text] = max(self._reviewed.get(text, rank), rank)
        is_whole = record["finish_reason"] in ("stop", "tool_calls")
        if is_whole and (answer["content"] or "tool_calls" in answer):
            self._latest = max(self._latest or (0, ""), (record["time"], line(answer)))

    def best(self) -> tuple[int, str] | None:
        """A bad rating takes back only an earlier good one of the very same answer."""
        standing = [
            (kind, time, text)
            for text, (kind, time) in self._reviewed.items()
            if kind == 2 or time > self._bad.get(text, 0)
        ]
        if standing:
            return max(standing)[::2]
        return (0, self._latest[1]) if self._latest and not self._bad else None


def _of_keys(answers: Iterator[_Answer], name: str, keys: Collection[str]) -> Iterator[_Answer]:
    """An adapter may repeat what it has learnt, so no key's prompts join another's unasked."""
    wanted, counts = {key.strip().lower() for key in keys}, Counter[str]()
    for record, said in answers:
        counts[key := record["key"] or _NO_KEY] += 1
        if not wanted or key in wanted:
            yield record, said
    known = ", ".join(f"{key} ({count})" for key, count in sorted(counts.items()))
    if counts and wanted - counts.keys():
        # The message leaves out what was given, since it may be the secret itself.
        raise OkazuError(
            f"--key names a key with no captured request for {name}. Give one of these, by its "
            f"name or its position in OKAZU_API_KEY: {known}."
        )
    if not wanted and len(counts) > 1:
        raise OkazuError(
            f"Several keys have sent requests to {name}: {known}. Whose do you want? Give --key "
            "with one of them, or repeat it to join several."
        )


def _answers(folder: Path, name: str) -> Iterator[_Answer]:
    """Each with what its feedback comes to."""
    feedback: dict[tuple[str, int], list[dict[str, Any]]] = defaultdict(list)
    for each in chain(read_captured(folder, "feedback"), read_captured(folder, "corrections")):
        feedback[each["id"], each["index"]].append(each)
    copies = {
        at: each["request"] for at, said in feedback.items() for each in said if "request" in each
    }
    others = (r for r in read_captured(folder, "requests") if (r["id"], r["index"]) not in copies)
    model, _, wanted = name.lower().rpartition(":")
    (bare, number), seen = split_version(wanted), set()
    for record in chain(copies.values(), others):
        seen.add(own := record["version"].partition("@")[0])
        is_version = number is None or record["version"] == f"{bare}@{number}"
        if own == bare and is_version and model in ("", record["model"]):
            said = feedback.get((record["id"], record["index"]), ())
            # With no copy, an earlier okazu took it without asking whether its key may use this.
            counted = (each for each in said if "request" in each or each["key"] == record["key"])
            yield record, review_of(record, counted)
    if bare not in seen:
        raise OkazuError(f"{folder} holds no request for {bare}. {did_you_mean(bare, seen)}")
