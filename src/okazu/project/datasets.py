"""Turn captured requests and their feedback into training records."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from okazu.catalog.declarations import split_version
from okazu.errors import OkazuError, did_you_mean
from okazu.settings import Settings
from okazu.store.captures import read_captured
from okazu.store.digests import digest_of
from okazu.store.private import write_private

_Answer = tuple[dict[str, Any], dict[str, Any]]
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
    best: dict[str, tuple[tuple[int, float], str | None]] = {}
    for record, said in _of_keys(_answers(settings.capture, name), name, keys):
        *asked, answer = record["messages"]
        kind = 2 if said.get("correction") else int(said.get("good") is not None)
        if kind == 2:
            answer = {"role": "assistant", "content": said["correction"]}
        is_whole = record["finish_reason"] in ("stop", "tool_calls")
        if not kind and (
            reviewed or not is_whole or not (answer["content"] or "tool_calls" in answer)
        ):
            continue
        tools = {"tools": record["tools"]} if record["tools"] else {}
        is_bad = kind == 1 and not said["good"]
        line = (
            None
            if is_bad
            else json.dumps({"messages": [*asked, answer], **tools}, ensure_ascii=False)
        )
        key, rank = digest_of([asked, tools]), (kind, (said or record)["time"])
        if key not in best or rank > best[key][0]:
            best[key] = rank, line
    if not (kept := [(rank[0], line) for rank, line in best.values() if line]):
        raise OkazuError(f"No captured answer of {name} is fit to train on. Send some feedback.")
    write_private(file, "".join(f"{line}\n" for _, line in kept))
    return Counter(_KINDS[kind] for kind, _ in kept)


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
    """Each with the latest feedback from the key that got it."""
    feedback: dict[object, dict[str, Any]] = {}
    for each in sorted(read_captured(folder, "feedback"), key=lambda each: each["time"]):
        feedback[each["id"], each["index"], each["key"]] = each
    model, _, wanted = name.lower().rpartition(":")
    (bare, number), seen = split_version(wanted), set()
    for record in read_captured(folder, "requests"):
        seen.add(own := record["version"].partition("@")[0])
        is_version = number is None or record["version"] == f"{bare}@{number}"
        if own == bare and is_version and model in ("", record["model"]):
            yield record, feedback.get((record["id"], record["index"], record["key"]), {})
    if bare not in seen:
        raise OkazuError(f"{folder} holds no request for {bare}. {did_you_mean(bare, seen)}")
