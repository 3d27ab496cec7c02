"""What an adapter's small files say, before any job has started."""

import json
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from okazu.errors import OkazuError
from okazu.prepare.jobs import Refusal
from okazu.prepare.jobs.lora_config import Reach, is_mlx, read_options
from okazu.prepare.sources.listing import Listing, adapter_files, is_gguf_name
from okazu.store.manifest import AdapterFacts, Classifier

_MOST_BYTES = 2**24


def reach_of(listing: Listing) -> Reach:
    """It refuses an adapter that its own config rules out."""
    name = adapter_files(listing.names)[0]
    config = {} if is_gguf_name(name) else _read(listing, name)
    try:
        return read_options(config) if config and not is_mlx(config) else Reach()
    except Refusal as refusal:
        raise OkazuError(str(refusal)) from None


def notes_of(listing: Listing) -> dict[str, Any]:
    """ms-swift's system prompt, and what transformers says of a head's outputs."""
    notes, name = {}, adapter_files(listing.names)[0]
    if is_gguf_name(name):
        return {}
    if isinstance(system := _beside(listing, "args.json").get("system"), str) and system.strip():
        notes["system"] = system
    if _read(listing, name).get("task_type") == "SEQ_CLS":
        config = _beside(listing, "config.json")
        notes |= {
            key: config[key] for key in ("id2label", "problem_type", "okazu") if key in config
        }
    return notes


def with_notes(facts: AdapterFacts, listing: Listing) -> AdapterFacts:
    config = notes_of(listing)
    changes = {"system_prompt": config.get("system")}
    if head := facts.classifier:
        if config.get("problem_type") not in (None, "single_label_classification"):
            raise OkazuError(
                f"its head was trained for {config['problem_type']}, but okazu gives one label of "
                "several. Train a head for that."
            )
        named = config.get("id2label")
        names = (
            [named.get(str(i)) for i in range(len(head.labels))] if isinstance(named, dict) else []
        )
        if len({name for name in names if isinstance(name, str) and name}) == len(head.labels):
            try:
                given = {**config.get("okazu", {}), "labels": names, "is_head": True}
                changes["classifier"] = Classifier.model_validate(given)
            except (ValueError, TypeError):
                raise OkazuError("okazu in its config.json is damaged. Export it again.") from None
    return facts.model_copy(update=changes)


def _beside(listing: Listing, name: str) -> dict[str, Any]:
    """From the adapter's own folder, or the nearest above it."""
    folders = PurePosixPath(adapter_files(listing.names)[0]).parents
    found = (path for folder in folders if (path := str(folder / name)) in listing.names)
    return next((_read(listing, path) for path in found), {})


def _read(listing: Listing, name: str) -> dict[str, Any]:
    if listing.size(name) > _MOST_BYTES:
        raise OkazuError(f"its {name} is over 16 MB, so no trainer wrote it. Restore the file.")
    with tempfile.TemporaryDirectory() as folder:
        listing.place([name], Path(folder))
        try:
            return dict(json.loads(next(Path(folder).iterdir()).read_bytes()))
        except (ValueError, TypeError, RecursionError):
            raise OkazuError(f"its {name} is damaged: it is no JSON object. Restore it.") from None
