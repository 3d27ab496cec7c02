"""What a declaration contributes to its entry's recipe. None of it depends on okazu's tools."""

import json
from functools import partial
from pathlib import Path

from okazu.catalog.behaviour import CHAT, Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.catalog.sections import Training
from okazu.catalog.sources import Source
from okazu.prepare.context import Context
from okazu.prepare.data import data_digest, data_images, named_columns
from okazu.prepare.sources.listing import adapter_files, model_files, processor_files
from okazu.prepare.trainers import notes_of
from okazu.registry import CALIBRATED_TYPES
from okazu.store.digests import digest_of
from okazu.store.entries import Entry
from okazu.store.manifest import Recipe


def model_inputs(model: Model, context: Context) -> Recipe:
    trusted = model.options.trust_remote_code
    recipe = context.listing(model.source).recipe(partial(model_files, with_code=trusted))
    return recipe | {"own_code": str(trusted).lower()}


def merge_inputs(catalog: Catalog, merged: Adapter, adapter: Entry, base: Entry) -> Recipe:
    parent = catalog.models[merged.root]
    template = own_template(merged, adapter, parent, base) or parent.options.chat_template
    return {"merge": adapter.identity, "template": template or ""}


def variant_inputs(model: Model, context: Context) -> Recipe:
    recipe, file = {"quantize": model.quantize or ""}, model.calibration
    if model.quantize in CALIBRATED_TYPES:
        recipe["calibration"] = context.digest(file) if file else "sampled 1"
    return recipe


def import_inputs(source: Source, context: Context, with_images: bool) -> Recipe:
    recipe = (listing := context.listing(source)).recipe(adapter_files)
    if isinstance(source, Path) and (notes := notes_of(listing)):  # A commit names them already.
        recipe["notes"] = digest_of(notes)
    if with_images:
        recipe["images"] = digest_of(listing.recipe(processor_files))
    return recipe


def training_setup(
    adapter: Adapter, how: Training, base: Model, root: Entry
) -> tuple[Behaviour, str | None, dict[str, object]]:
    """Its prompts, its chat template and its options."""
    template = adapter.chat_template or base.options.chat_template or root.model.chat_template
    behaviour = adapter.behaviour.over(base.behaviour)
    options = how.model_dump(
        exclude={"data", "prompt_column", "answer_column", "head", "image_size"}
    )
    options |= {"image_size": how.image_size} if how.image_size else {}
    options["max_length"] = min(how.max_length, root.model.context_length)
    is_chat = how.chat and not behaviour.template
    if how.head:
        options["head"], is_chat = True, behaviour.prompt_template == CHAT
    return behaviour, template if is_chat else None, options


def adapter_inputs(adapter: Adapter, base: Model, root: Entry, context: Context) -> Recipe:
    if not (how := adapter.declared.train):
        return import_inputs(adapter.source, context, adapter.with_images)
    behaviour, template, options = training_setup(adapter, how, base, root)
    recipe = {"data": data_digest(adapter.data, context), "options": json.dumps(options)}
    recipe["template"] = digest_of(template)
    if behaviour.system or behaviour.template:
        recipe["prompts"] = digest_of([behaviour.system, behaviour.template])
    if images := data_images(adapter, context):
        recipe["images"] = digest_of(list(map(context.digest, images)))
    if behaviour.labels:
        recipe["labels"] = digest_of(sorted(behaviour.labels))
    if named_columns(how):
        own = [[each.prompt_column, each.answer_column] for each in how.files]
        recipe["columns"] = digest_of(
            [how.prompt_column, how.answer_column, *own * any(map(any, own))]
        )
    return recipe


def examples_of(catalog: Catalog, adapter: Adapter) -> Path | None:
    examples = adapter.declared.verify.examples
    return catalog.path(adapter.file, examples) if examples else None


def own_template(adapter: Adapter, entry: Entry, model: Model, root: Entry) -> str | None:
    """The chat template to ask an adapter with, or None where that is its model's.

    Trainers save a copy of the base's template, which gives way to a declared one as that does.
    """
    saved = entry.adapter.chat_template or ""
    usual = ("", root.model.chat_template or "", model.options.chat_template or "")
    return adapter.chat_template or (None if saved.strip() in map(str.strip, usual) else saved)
