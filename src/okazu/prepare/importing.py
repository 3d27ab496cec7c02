"""Import a declared model or adapter into the store."""

import tempfile
from functools import partial
from pathlib import Path

from okazu.catalog.project import Adapter, Model
from okazu.catalog.sources import HubSource
from okazu.prepare.gguf_file import GgufFile
from okazu.prepare.listing import adapter_files, is_gguf_name, model_files, stored_name
from okazu.prepare.workspace import Workspace
from okazu.progress import warn
from okazu.store.entries import WEIGHT_SUFFIXES, Entry
from okazu.store.manifest import AdapterFacts, Description, ModelFacts

# Raise one of these when the same source would give another entry than before.
_MODEL_IMPORT, _ADAPTER_IMPORT = "import 1", "normalise 1"


def import_model(model: Model, space: Workspace) -> Entry:
    listing, trusted = space.listing(model.source), model.options.trust_remote_code
    choose = partial(model_files, with_code=trusted)

    def make(draft: Path) -> Description:
        names = choose(listing.names)
        if is_gguf_name(names[0]):
            listing.place(names, draft)
            facts = GgufFile(draft / stored_name(names[0])).model_facts()
            return Description(origin=listing.origin, model=facts)
        # The small files come first, so that a model which cannot be served costs no download.
        weights = [name for name in names if name.endswith(WEIGHT_SUFFIXES)]
        listing.place([name for name in names if name not in weights], draft)
        fix = "Check that the source is a text-generation model that transformers can load."
        run = partial(space.workshop.run, fix=fix, folder=draft)
        found = run(f"Reading {model.name}", "checkpoints.describe", trust_remote_code=trusted)
        listing.place(weights, draft)
        run(f"Checking {model.name}", "checkpoints.check_weights")
        return Description(origin=listing.origin, model=ModelFacts(**found))

    recipe = listing.recipe(choose) | {"tool": _MODEL_IMPORT, "own_code": str(trusted).lower()}
    return space.store.ensure(model.name, "model", recipe, make)


def import_adapter(adapter: Adapter, base: Model, root: Entry, space: Workspace) -> Entry:
    listing = space.listing(adapter.source)

    def make(draft: Path) -> Description:
        names = adapter_files(listing.names)
        if is_gguf_name(names[0]):
            listing.place(names, draft)
            facts = GgufFile(draft / stored_name(names[0])).adapter_facts(root.model, base.name)
            return Description(origin=listing.origin, adapter=facts)
        with tempfile.TemporaryDirectory(dir=draft) as original:
            listing.place(names, Path(original))
            found = space.workshop.run(
                f"Importing {adapter.name}",
                "lora.normalise",
                fix="Check that PEFT itself can load this adapter on its base.",
                source=original,
                target=draft,
                base=space.config_folder(root),
                base_name=base.name,
                trusted=base.options.trust_remote_code,
            )
        return Description(origin=listing.origin, adapter=AdapterFacts(**found))

    recipe = listing.recipe(adapter_files) | {"tool": _ADAPTER_IMPORT}
    entry = space.store.ensure(adapter.name, "adapter", recipe, make, parent=root)
    trained_on = entry.adapter.trained_on
    if trained_on and isinstance(base.source, HubSource) and not _may_be(trained_on, base.source):
        warn(
            f"{adapter.file}: trained on {trained_on}, but {base.name} is {base.source}. The "
            "shapes agree, yet its answers may be poor. Set base to the model it was trained on."
        )
    return entry


def _may_be(trained_on: str, base: HubSource) -> bool:
    """A copy or a re-upload, quantized or not, keeps the model's name somewhere in its own."""
    name = base.repo.split("/")[-1].lower().removesuffix("-gguf")
    return name in trained_on.lower() or trained_on.startswith(("/", ".", "~"))
