"""Turn captured requests and their feedback into training records."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from okazu.catalog.declarations import split_version
from okazu.errors import OkazuError, did_you_mean
from okazu.settings import Settings
from okazu.store.captures import read_captured
from okazu.store.digests import digest_of
from okazu.store.documents import write_atomically

_KINDS = ("not reviewed", "marked good", "corrected")


def write_dataset(name: str, file: Path, settings: Settings, *, reviewed: bool) -> Counter[str]:
    """Each prompt appears once, with its best-attested answer. Return how many of each kind."""
    if not settings.capture:
        raise OkazuError("Set OKAZU_CAPTURE to the folder that the server captures to.")
    if file.suffix.lower() != ".jsonl" or file.exists():
        raise OkazuError(f"{file} exists, or does not end in .jsonl. Name a new .jsonl file.")
    best: dict[str, tuple[tuple[int, float], str | None]] = {}
    for record, said in _answers(settings.capture, name):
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
        key, rank = digest_of([asked, tools]), (kind, said.get("time", record["time"]))
        if key not in best or rank > best[key][0]:
            best[key] = rank, line
    if not (kept := [(rank[0], line) for rank, line in best.values() if line]):
        raise OkazuError(f"No captured answer of {name} is fit to train on. Send some feedback.")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, "".join(f"{line}\n" for _, line in kept))
    return Counter(_KINDS[kind] for kind, _ in kept)


def _answers(folder: Path, name: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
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
