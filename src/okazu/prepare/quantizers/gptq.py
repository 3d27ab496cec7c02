"""GPTQ in 4 and 8 bits, and W8A8, by LLM Compressor."""

from pathlib import Path

from okazu.catalog.project import Model
from okazu.engines.installs.environments import TRAINING
from okazu.prepare.context import Context
from okazu.prepare.inputs import variant_inputs
from okazu.prepare.job_placement import place_job
from okazu.prepare.sources.checkpoint_files import add_side_files
from okazu.progress import note, warn
from okazu.records.reading import read_texts
from okazu.store.entries import Entry
from okazu.store.manifest import Description

# GPTQ estimates a square matrix over a layer's inputs. This gives the customary 128 rows of 512
# tokens at a hidden size of 4,096.
_TOKENS_PER_DIMENSION = 16


def quantize(model: Model, weight_type: str, weights: Entry, context: Context) -> Entry:
    file, enough = model.calibration, _TOKENS_PER_DIMENSION * weights.model.hidden_size

    def make(draft: Path) -> Description:
        context.store.require_space(weights.size // 2)
        texts = read_texts(file) if file else ()
        origin = file.name if file else "text that the model wrote itself"
        note(f"Calibrating on {origin}." + " Set calibration to use your own." * (not file))
        found = context.jobs.run(
            f"Quantizing {model.name} to {weight_type}",
            "gptq.quantize",
            tools="training",
            threads=model.options.threads,
            # It takes one layer at a time, but the whole model to write its own text.
            gpus=place_job(context, "training", 0 if texts else weights.size),
            fix="Check the free memory, or use bitsandbytes or a GGUF type.",
            source=weights.path,
            target=draft,
            trusted=model.options.trust_remote_code,
            weight_type=weight_type,
            calibration=[
                t if isinstance(t, str) else [m.as_plain_json() for m in t.messages] for t in texts
            ],
            enough=enough,
        )
        tokens = found.pop("calibration_tokens")
        if tokens < enough:
            warn(
                f"{model.file}: {origin} has {tokens} tokens, which is thin for calibration. Give "
                f"{enough} or more, or check the result with `okazu verify {model.name}`."
            )
        if weight_type == "gptq-4bit" and not found["group_size"]:
            warn(f"{model.file}: no group size divides its layers, so it loses more. Verify it.")
        add_side_files(weights, draft)
        found |= {"weight_type": weight_type, "calibration": f"{tokens} tokens of {origin}"}
        return Description(model=weights.model.model_copy(update=found | {"quantized": True}))

    recipe = {"tool": TRAINING.version("llmcompressor"), **variant_inputs(model, context)}
    return context.store.ensure(model.name, "variant", recipe, make, parent=weights)
