"""NF4 and int8, by bitsandbytes."""

from pathlib import Path

from okazu.catalog.project import Model
from okazu.engines.installs.environments import TRAINING
from okazu.prepare.context import Context
from okazu.prepare.job_placement import place_job
from okazu.prepare.sources.checkpoint_files import add_side_files
from okazu.store.entries import Entry
from okazu.store.manifest import Description


def quantize(model: Model, weight_type: str, weights: Entry, context: Context) -> Entry:
    def make(draft: Path) -> Description:
        context.store.require_space(weights.size // 2)
        # transformers refuses a result that is partly on the CPU. The embeddings stay as they are.
        least = int(weights.size * (0.7 if weight_type == "bnb-int8" else 0.5))
        context.jobs.run(
            f"Quantizing {model.name} to {weight_type}",
            "bnb.quantize",
            tools="training",
            threads=model.options.threads,
            gpus=place_job(context, "training", weights.size, least),
            fix="Check the free memory, or use a GGUF type.",
            source=weights.path,
            target=draft,
            trusted=model.options.trust_remote_code,
            weight_type=weight_type,
            dtype=weights.model.weight_type,
        )
        add_side_files(weights, draft)
        changes = {"weight_type": weight_type, "quantized": True}
        return Description(model=weights.model.model_copy(update=changes))

    recipe = {"tool": TRAINING.version("bitsandbytes"), "quantize": weight_type}
    return context.store.ensure(model.name, "variant", recipe, make, parent=weights)
