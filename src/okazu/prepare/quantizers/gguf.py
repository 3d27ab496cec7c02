"""GGUF types, by llama-quantize."""

from pathlib import Path

from okazu.catalog.project import Model
from okazu.engines.installs.llamacpp import llama_quantize
from okazu.host.child import run_tool
from okazu.prepare.context import Context
from okazu.prepare.convert import FLOATS, LLAMA_TOOL, model_form
from okazu.store.entries import Entry
from okazu.store.manifest import Description


def quantize(model: Model, weight_type: str, weights: Entry, context: Context) -> Entry:
    form = model_form(model.origin, weights, model.options.dtype, context)

    def make(draft: Path) -> Description:
        program = llama_quantize(context.settings, context.hardware)
        threads = context.jobs.threads(model.options.threads)
        run_tool(
            f"Quantizing {model.name} to {weight_type}",
            [program, form.weights, draft / "model.gguf", weight_type, threads],
            fix="Check the free disk space, or try another type, such as q8_0.",
        )
        changes = {"weight_type": weight_type, "quantized": weight_type not in FLOATS.values()}
        return Description(model=form.model.model_copy(update=changes))

    recipe = {"tool": LLAMA_TOOL, "quantize": weight_type}
    return context.store.ensure(model.name, "variant", recipe, make, parent=form)
