"""Import a declared model or adapter into the store."""

import tempfile
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from okazu.catalog.project import Adapter, Model
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.prepare.encoders import has_encoder
from okazu.prepare.inputs import import_inputs, model_inputs
from okazu.prepare.sources.gguf_file import GgufFile
from okazu.prepare.sources.listing import (
    Listing,
    adapter_files,
    has_adapter,
    is_gguf_name,
    model_files,
    processor_files,
    stored_name,
)
from okazu.prepare.sources.side_files import always_needed, named_by
from okazu.prepare.trainers import reach_of, with_notes
from okazu.progress import note
from okazu.store import migrations
from okazu.store.entries import WEIGHT_SUFFIXES, Entry
from okazu.store.manifest import (
    AdapterFacts,
    AdapterImages,
    Description,
    Kind,
    ModelFacts,
    Recipe,
    inputs_of,
)

# Raise one of these when the same source would give another entry than before.
_MODEL_IMPORT, _ADAPTER_IMPORT = "import 2", "normalise 2"
_IN_GGUF = AdapterImages(
    refusal="a GGUF adapter lacks any LoRA that the encoder had. Declare its PEFT folder."
)


def import_model(model: Model, context: Context, root: Entry | None = None) -> Entry:
    """With a `root`, the source is a variant of it that was quantized elsewhere."""
    listing, trusted = context.listing(model.source), model.options.trust_remote_code
    choose = partial(model_files, with_code=trusted)

    def described(facts: ModelFacts) -> Description:
        if root:
            _check_variant(facts, root.model, model.root)
        return Description(origin=listing.origin, model=facts)

    def make(draft: Path) -> Description:
        names = choose(listing.names)
        if root and has_adapter(listing.names):
            context.warn(
                f"{model.file}: its source holds an adapter beside these weights, so they may be a "
                f"merge, and no variant of {model.root}. To serve the adapter, declare it in "
                "adapters/."
            )
        if is_gguf_name(names[0]):
            listing.place(names, draft)
            return described(GgufFile(draft / stored_name(names[0])).model_facts())
        # The small files come first, so that a model which cannot be served costs no download.
        weights = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
        beside = [name for name in names if name not in weights]
        _place_beside(listing, beside, _taken_before(model.name, recipe, context), draft)
        fix = "Check that the source is a language model that transformers can load."
        run = partial(context.jobs.run, fix=fix, folder=draft)
        found = run(f"Reading {model.name}", "checkpoints.describe", trust_remote_code=trusted)
        description = described(ModelFacts(**found))
        listing.place(weights, draft)
        run(f"Checking {model.name}", "checkpoints.check_weights")
        return description

    recipe = model_inputs(model, context) | {"tool": _MODEL_IMPORT}
    return _imported(model.name, "variant" if root else "model", recipe, make, root, context)


def _taken_before(name: str, recipe: Recipe, context: Context) -> Collection[str]:
    """An entry that `prune` has hollowed must come back with its digest, which evidence names."""
    for entry in context.store.versions(name):
        if entry.is_hollow and inputs_of(entry.manifest.recipe) == inputs_of(recipe):
            return entry.manifest.files
    return ()


def _place_beside(listing: Listing, names: list[str], also: Collection[str], draft: Path) -> None:
    left = set(names)
    new = sorted({*always_needed(names), *left.intersection(also)})
    while new:
        listing.place(new, draft)
        left -= set(new)
        new = named_by(new, draft, left)


def _imported(
    name: str,
    kind: Kind,
    recipe: Recipe,
    make: Callable[[Path], Description],
    parent: Entry | None,
    context: Context,
) -> Entry:
    entry = context.store.ensure(name, kind, recipe, make, parent)
    if migrations.is_misread(entry.manifest.model_dump()):
        return context.store.ensure(name, kind, recipe | {"again": "1"}, make, parent)
    return entry


def _check_variant(facts: ModelFacts, base: ModelFacts, base_name: str) -> None:
    for size in ("hidden_size", "layers", "vocab_size"):
        if getattr(facts, size) != getattr(base, size):
            raise OkazuError(
                f"its {size} is {getattr(facts, size)}, but that of {base_name} is "
                f"{getattr(base, size)}, so it is not a variant of it. Remove base."
            )


def import_adapter(adapter: Adapter, base: Model, root: Entry, context: Context) -> Entry:
    listing = context.listing(adapter.source)

    def make(draft: Path) -> Description:
        names = adapter_files(listing.names)
        if is_gguf_name(names[0]):
            listing.place(names, draft)
            facts = GgufFile(draft / stored_name(names[0])).adapter_facts(root.model, base.name)
            facts = facts.model_copy(update={"images": _IN_GGUF if adapter.with_images else None})
        else:
            reach_of(listing)
            if within := names[0].rpartition("/")[0]:
                note(f"Taking {adapter.name} from {within}.")
            with tempfile.TemporaryDirectory(dir=draft) as original:
                more = processor_files(listing.names) if adapter.with_images else []
                listing.place([*names, *more], Path(original))
                facts = normalise(adapter, Path(original), draft, base, root, context)
            facts = with_notes(facts, listing)
        return Description(origin=listing.origin, adapter=facts)

    recipe = import_inputs(adapter.source, context, adapter.with_images) | {"tool": _ADAPTER_IMPORT}
    return _imported(adapter.name, "adapter", recipe, make, root, context)


def normalise(
    adapter: Adapter, source: Path, draft: Path, base: Model, root: Entry, context: Context
) -> AdapterFacts:
    found = context.jobs.run(
        f"Importing {adapter.name}",
        "lora.normalise",
        fix="Check that PEFT itself can load this adapter on its base.",
        source=source,
        target=draft,
        base=context.config_folder(root),
        base_name=base.name,
        trusted=base.options.trust_remote_code,
        is_exact=root.model.format == "transformers" and not root.model.quantized,
        with_encoder=adapter.with_images and has_encoder(root),
    )
    return AdapterFacts(**found)
