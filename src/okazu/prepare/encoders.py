"""The entry of a model's image encoder, which goes wherever the model is served with images."""

import json
from pathlib import Path

from okazu.engines.installs.llamacpp import llama_converters
from okazu.engines.llamacpp.images import ENCODER_FILE
from okazu.errors import OkazuError
from okazu.images import Tiling
from okazu.prepare.context import Context
from okazu.prepare.convert import LLAMA_TOOL
from okazu.store.entries import Entry, version_of
from okazu.store.manifest import ENCODER_FACTS, Description, EncoderFacts, ModelFacts, Ref

FAMILIES = {
    "Gemma3ForConditionalGeneration": "Gemma 3",
    "Idefics3ForConditionalGeneration": "SmolVLM",
    "Mistral3ForConditionalGeneration": "Mistral 3",
    "Qwen3VLForConditionalGeneration": "Qwen3-VL",
    "Qwen3VLMoeForConditionalGeneration": "Qwen3-VL",
}
_FIX = "Check that transformers can load the model's processor, or set `images: false`."


class UnknownProcessor(OkazuError):
    pass


def has_encoder(root: Entry) -> bool:
    return root.model.format != "gguf" and root.model.architecture in FAMILIES


def encoder_of(root: Entry, served: ModelFacts | None, trusted: bool, context: Context) -> Entry:
    """For GGUF weights that are `served`, it has the encoder's, which lose much below 8 bits."""
    if not has_encoder(root):
        raise OkazuError(
            "okazu reads images with the transformers checkpoints of "
            f"{', '.join(dict.fromkeys(FAMILIES.values()))}, and this is none. Remove images, or "
            "declare such a checkpoint, with this model as its variant."
        )
    recipe = {"encoder": "1"}
    if served and served.format == "gguf":
        recipe |= {
            "tool": LLAMA_TOOL,
            "convert": "q8_0" if served.quantized else served.weight_type,
        }
    name = f"{root.tag.partition(':')[0]}.encoder"

    def make(draft: Path) -> Description:
        run = context.jobs.run
        try:
            facts = run("", "processors.describe", fix=_FIX, base=root.path, trusted=trusted)
        except OkazuError as error:
            raise UnknownProcessor(str(error)) from None
        (draft / ENCODER_FACTS).write_text(json.dumps(facts))
        if kind := recipe.get("convert"):
            run(
                "Converting the image encoder to GGUF",
                "converters.convert",
                fix="Check the free memory and disk space, or set `images: false`.",
                llama=llama_converters(context.settings),
                script="convert_hf_to_gguf.py",
                arguments=[
                    root.path,
                    "--mmproj",
                    "--outtype",
                    kind,
                    "--outfile",
                    draft / ENCODER_FILE,
                ],
            )
        return Description()

    kept = context.store.find(Ref(tag=f"{name}:{version_of('form', recipe, root.version)}"))
    if kept and not kept.is_hollow and context.store.keeps(kept):
        return kept
    entry = context.store.ensure(
        name, "form", recipe, make, root, reads_weights="convert" in recipe
    )
    return context.store.whole(entry)


def tiling_of(root: Entry, trusted: bool, context: Context) -> Tiling:
    file = encoder_of(root, None, trusted, context).path / ENCODER_FACTS
    return EncoderFacts.model_validate_json(file.read_bytes()).tiling
