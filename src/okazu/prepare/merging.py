"""A model with an adapter merged in. It is a new base, which can be quantized in turn."""

from pathlib import Path

from okazu.catalog.project import Model
from okazu.engines.installs.environments import TOOLS
from okazu.errors import OkazuError
from okazu.prepare.context import Context, exact_dtype
from okazu.prepare.sources.checkpoint_files import TOKENIZER_FILES, add_side_files
from okazu.store.entries import Entry
from okazu.store.manifest import Description, ModelFacts, Recipe


def merge(model: Model, base: Entry, adapter: Entry, inputs: Recipe, context: Context) -> Entry:
    if base.model.quantized or base.model.format == "gguf" or adapter.adapter.format == "gguf":
        raise OkazuError(
            "a merge takes a PEFT adapter and an unquantized transformers model. Declare those as "
            "the sources, and quantize the result."
        )
    if adapter.adapter.classifier and adapter.adapter.classifier.is_head:
        raise OkazuError(
            "an adapter with a head cannot be merged into a model that generates. Serve it as an "
            "adapter, or train it again with `okazu train --no-head`."
        )
    if model.options.images and not (adapter.adapter.images or adapter.adapter.training):
        raise OkazuError(
            "this version was imported without its LoRA on the image encoder, if it had one. Merge "
            "the newest version, or set `images: false`."
        )
    trusted = model.options.trust_remote_code

    def make(draft: Path) -> Description:
        context.store.require_space(base.size)
        if template := inputs["template"]:
            (draft / "chat_template.jinja").write_text(template, "utf-8")
        add_side_files(adapter, draft)
        has_tokenizer = any((draft / name).exists() for name in ("tokenizer.json", "vocab.json"))
        add_side_files(base, draft, but=TOKENIZER_FILES if has_tokenizer else ())
        fix = "Check the free memory, and that PEFT itself can merge this adapter."
        context.jobs.run(
            f"Merging {model.name}",
            "merging.merge",
            threads=model.options.threads,
            fix=fix,
            base=base.path,
            adapter=adapter.path,
            target=draft,
            trusted=trusted,
            dtype=exact_dtype(base, context.hardware.memory),
            saved_as=base.model.weight_type,
        )
        facts = context.jobs.run(
            "", "checkpoints.describe", fix=fix, folder=draft, trust_remote_code=trusted
        )
        return Description(model=ModelFacts(**facts))

    recipe = {"tool": TOOLS.version("peft"), **inputs}
    return context.store.ensure(model.name, "model", recipe, make, parent=base)
