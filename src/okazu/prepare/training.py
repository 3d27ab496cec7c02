"""Train a declared adapter. Its checkpoints wait beside the store until its entry is made."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Model
from okazu.catalog.sections import Training
from okazu.catalog.sources import HubSource
from okazu.engines.contract import with_results_shown
from okazu.engines.families import family_of, in_family_terms
from okazu.engines.installs.environments import TRAINING
from okazu.engines.vocabulary import Vocabulary
from okazu.errors import OkazuError
from okazu.generation import Chat, Message
from okazu.images import Image, Tiling
from okazu.prepare.context import Context
from okazu.prepare.data import training_records
from okazu.prepare.encoders import has_encoder, tiling_of
from okazu.prepare.image_files import files_of
from okazu.prepare.importing import normalise
from okazu.prepare.inputs import adapter_inputs, training_setup
from okazu.prepare.training_job import run_training
from okazu.prepare.vocabulary import tokenizer_of
from okazu.progress import note, warn
from okazu.records.labels import labels_in, spelt_as_labels
from okazu.records.reading import Record, as_served
from okazu.store.documents import write_atomically
from okazu.store.entries import Entry
from okazu.store.locking import exclusive
from okazu.store.manifest import UNREPEATABLE, Classifier, Description, Origin, TrainingFacts

_RESULT = "result.json"


def train(adapter: Adapter, how: Training, base: Model, root: Entry, context: Context) -> Entry:
    if root.model.format == "gguf" or root.model.quantized or root.model.encoder_decoder:
        raise OkazuError(
            f"okazu trains on unquantized decoder-only models, which {base.name} is not. Set base "
            "to one; `qlora: true` quantizes it for the training."
        )
    area = context.store.state / "training"
    behaviour, template, options = training_setup(adapter, how, base, root)
    if how.head and not template and not behaviour.template:  # It reads one text, and no system.
        behaviour = behaviour.model_copy(update={"prompt_template": "{prompt}"})
    thought = family_of(template).thought
    from_hub = isinstance(base.source, HubSource) and not base.merged
    folder = area

    def run(version: str) -> None:
        nonlocal folder
        folder = area / version
        with exclusive(area / f"{version}.lock", f"training {adapter.name}"):
            if (folder / _RESULT).exists() or context.store.has(f"{adapter.name}:{version}"):
                return
            learnt, held_out = training_records(adapter, quiet=False)
            given = [*learnt, *held_out]
            labels = _labels(given, behaviour, how)
            given = spelt_as_labels(given, labels) if labels else given
            own = Vocabulary.of_entry(
                tokenizer_of(root, base.options.trust_remote_code, context).path
            )
            tiling = _tiling(given, adapter, base, root, template, context)
            records = [(r.place, *as_lesson(r, behaviour, template, own, tiling)) for r in given]
            images = (_images(record, template) for record in given)
            result = run_training(
                f"Training {adapter.name} on {len(records)} records",
                root,
                how,
                context,
                threads=base.options.threads,
                base=root.path,
                trusted=base.options.trust_remote_code,
                template=template,
                thought=thought and (thought.opens, thought.closes),
                records=records,
                held_out=len(held_out),
                labels=labels,
                options=options,
                folder=folder,
                images=tiling and [files_of(each, folder / "images") for each in images],
                size=tiling and how.image_size and tiling.within(how.image_size).processor_size,
                trained_on=base.source if from_hub else root.path,
            )
            if result["first_step"]:
                note(f"The training went on from its checkpoint at step {result['first_step']}.")
            if template and template != root.model.chat_template:
                (folder / "adapter/chat_template.jinja").write_text(template, "utf-8")
            write_atomically(folder / _RESULT, json.dumps(result["facts"] | {"labels": labels}))

    def make(draft: Path) -> Description:
        result = json.loads((folder / _RESULT).read_bytes())
        labels, temperature = result.pop("labels", ()), result.pop("temperature", 1)
        training = TrainingFacts(**result)
        facts = normalise(adapter, folder / "adapter", draft, base, root, context)
        if labels:
            classifier = Classifier(labels=labels, is_head=how.head, temperature=temperature)
            facts = facts.model_copy(update={"classifier": classifier})
        if not how.head and (training.held_out_loss or 0) > (training.base_held_out_loss or 0):
            warn(
                f"{adapter.file}: it does worse than {base.name} on the held-out records. Lower "
                "learning_rate or epochs, or give more records."
            )
        facts = facts.model_copy(update={"training": training})
        return Description(origin=Origin(source=str(adapter.source)), adapter=facts)

    recipe = adapter_inputs(adapter, base, root, context) | {"tool": TRAINING.version("trl")}
    recipe |= UNREPEATABLE
    entry = context.store.ensure(adapter.name, "adapter", recipe, make, parent=root, ahead=run)
    shutil.rmtree(area / entry.version, ignore_errors=True)
    return entry


def _tiling(
    records: Sequence[Record],
    adapter: Adapter,
    base: Model,
    root: Entry,
    template: str | None,
    context: Context,
) -> Tiling | None:
    """None if the records have no images."""
    if has_encoder(root) and not adapter.with_images:
        with suppress(OkazuError):  # Then its column holds something else.
            whole = list(chain(*training_records(replace(adapter, with_images=True))))
            # A log's calls with an image have been left out, with a warning.
            records = whole if len(whole) == len(records) else records
    if not (first := next((r for r in records if any(m.images for m in r.messages)), None)):
        return None
    if not adapter.with_images or not has_encoder(root):
        raise OkazuError(
            f"{first.place} has an image, but {base.name} reads none. Take the images out, or "
            "train on a model that has an image encoder, with `images: true`."
        )
    if not template or (adapter.declared.train and adapter.declared.train.head):
        raise OkazuError(
            f"{first.place} has an image, which only a chat template has a place for. Train it "
            "with no head, no prompt_template and no `chat: false`."
        )
    return tiling_of(root, base.options.trust_remote_code, context)


def _images(record: Record, template: str | None) -> tuple[Image, ...]:
    """In the order of the prompt, which may have moved tools' results."""
    return in_family_terms(Chat(record.messages, record.tools), template).images


def _labels(records: Sequence[Record], behaviour: Behaviour, how: Training) -> tuple[str, ...]:
    labels = behaviour.labels or (labels_in(records) if how.head else ())
    if how.head and not labels:
        raise OkazuError(
            "a head needs labels, and these answers are not a small set of short texts. Declare "
            "labels, or train it with --no-head."
        )
    return tuple(sorted(labels))


def as_lesson(
    record: Record,
    behaviour: Behaviour,
    template: str | None,
    vocabulary: Vocabulary,
    tiling: Tiling | None = None,
) -> tuple[list[dict[str, Any]], object, list[int]]:
    """Its messages and its tools as an engine would be given them, and the answers to learn."""
    chat = Chat(record.messages, record.tools)
    if around := behaviour.template or template:
        plain = vocabulary.plain_chat(chat, around)
        turns = zip(chat.messages, plain.messages, strict=True)
        # An answer may be taught a control token on purpose.
        chat = replace(plain, messages=tuple(a if a.role == "assistant" else b for a, b in turns))
    messages = (*as_served(chat.messages[:-1], behaviour), chat.messages[-1])
    chat = in_family_terms(replace(chat, messages=messages), template)
    # From the end, because a prompt template folds the earlier answers into the prompt.
    pairs = zip(_answers(chat.messages)[::-1], _answers(record.messages)[::-1], strict=False)
    learnt = sorted(index for index, own in pairs if own not in record.bad)
    shown = (with_results_shown(chat, tiling) if tiling else chat).messages
    return (
        [each.for_template() for each in shown],
        [tool.as_json() for tool in chat.tools] or None,
        learnt,
    )


def _answers(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "assistant"]
