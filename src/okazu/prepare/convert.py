"""The forms of models and adapters that engines load. llama.cpp's own tools make the GGUF ones."""

import tempfile
from pathlib import Path

from okazu.engines.installs.llamacpp import llama_converters
from okazu.engines.installs.llamacpp_build import VERSION
from okazu.engines.vllm.images import WITH_ENCODER_LORA
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.prepare.rescaling import Rescaling
from okazu.store.documents import write_atomically
from okazu.store.entries import Entry
from okazu.store.manifest import (
    RESCALED_FOR,
    WHOLLY_RESCALED,
    AdapterFacts,
    AdapterImages,
    Description,
)

LLAMA_TOOL = f"llama.cpp of llama-cpp-python {VERSION}"
FLOATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_PLAIN = {"plain": "1"}


class Unconvertible(OkazuError):
    """Another engine may still run the model."""


def model_form(name: str, model: Entry, dtype: str, context: Context) -> Entry:
    """The model as unquantized GGUF, in its own floating-point type unless `dtype` is set."""
    if model.model.format == "gguf":
        if dtype != "auto" and FLOATS[dtype] != model.model.weight_type:
            raise OkazuError(f"the GGUF file's type is {model.model.weight_type}. Remove dtype.")
        return model
    weight_type = FLOATS.get(model.model.weight_type if dtype == "auto" else dtype, "f32")

    # That llama.cpp does not know the model is noted. Any other failure gets another try.
    failure = context.store.cache / "unsupported" / f"{model.version}-{VERSION}"

    def make(draft: Path) -> Description:
        if failure.exists():
            raise Unconvertible(failure.read_text("utf-8"))
        context.store.require_space(model.size)
        if cause := context.jobs.run(
            f"Converting {name} to GGUF",
            "converters.convert_model",
            fix="Check the free memory and disk space, or use the engine transformers.",
            llama=llama_converters(context.settings),
            arguments=[model.path, "--outtype", weight_type, "--outfile", draft / "model.gguf"],
        ):
            message = f"llama.cpp cannot convert {name} ({cause['text']})"
            if cause["lasting"]:
                failure.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(failure, message)
            raise Unconvertible(message)
        changes = {"format": "gguf", "weight_type": weight_type}
        return Description(model=model.model.model_copy(update=changes))

    recipe = {"tool": LLAMA_TOOL, "convert": weight_type}
    return context.store.ensure(f"{name}.gguf", "form", recipe, make, parent=model)


def adapter_form(
    name: str,
    adapter: Entry,
    root: Entry,
    loads: str,
    trusted: bool,
    context: Context,
    rescaling: Rescaling | None = None,
    *,
    for_images: bool = False,
) -> Entry:
    """`loads` is the form that the engine takes, and `rescaling` that of the variant it runs."""
    if loads in ("peft", adapter.adapter.format) and not rescaling:
        return adapter

    images = _images_of(adapter.adapter, root, loads) if for_images else None
    is_whole = images and images.adapts_encoder and not images.refusal

    def write_peft(folder: Path) -> Description:
        assert rescaling
        rescaling.write(adapter, folder, context)
        return Description(adapter=adapter.adapter)

    def write_plain(folder: Path, encoder_folder: Path | None = None) -> Description:
        with tempfile.TemporaryDirectory(dir=folder) as rescaled:
            if rescaling:
                write_peft(Path(rescaled))
            rank = context.jobs.run(
                "",
                "lora_plain.plain",
                fix="Use the engine transformers.",
                source=rescaled if rescaling else adapter.path,
                target=folder,
                base=context.config_folder(root),
                trusted=trusted,
                for_gguf=loads == "gguf",
                facts=adapter.adapter.model_dump(),
                encoder_folder=(encoder_folder or folder) if is_whole else None,
            )
        changes = {"images": images} | ({"rank": rank} if adapter.adapter.ends else {})
        return Description(adapter=adapter.adapter.model_copy(update=changes))

    def write_gguf(draft: Path) -> Description:
        base, output = context.config_folder(root), draft / "adapter.gguf"
        with tempfile.TemporaryDirectory(dir=draft) as plain:
            write_plain(Path(plain), draft)
            context.jobs.run(
                f"Converting {name} to GGUF",
                "converters.convert",
                fix="llama.cpp cannot take this adapter. Use the engine transformers.",
                llama=llama_converters(context.settings),
                script="convert_lora_to_gguf.py",
                arguments=[plain, "--base", base, "--outtype", "f32", "--outfile", output],
            )
            fix = "Use the engine transformers."
            context.jobs.run("", "adapter_gguf.complete", fix=fix, plain=plain, file=output)
        changes = {"format": "gguf", "images": images}
        return Description(adapter=adapter.adapter.model_copy(update=changes))

    own = {RESCALED_FOR: rescaling.variant.version, WHOLLY_RESCALED: "yes"} if rescaling else {}
    own |= {"images": "1"} if images else {}
    if loads == "peft":
        return context.store.ensure(f"{name}.peft", "form", own, write_peft, parent=adapter)
    if loads == "plain":
        # Under the first recipe, vLLM did not find these models' tensors.
        is_composite = root.model.architecture.endswith("ForConditionalGeneration")
        recipe = own | ({"plain": "2"} if is_composite else _PLAIN)
        return context.store.ensure(f"{name}.plain", "form", recipe, write_plain, parent=adapter)
    recipe = own | _PLAIN | {"tool": LLAMA_TOOL, "convert": "f32"}
    return context.store.ensure(f"{name}.gguf", "form", recipe, write_gguf, parent=adapter)


def _images_of(facts: AdapterFacts, root: Entry, loads: str) -> AdapterImages | None:
    """None for an import that may have left out a LoRA on the encoder. No training did."""
    images = facts.images or (AdapterImages() if facts.training else None)
    is_able = loads == "gguf" or root.model.architecture in WITH_ENCODER_LORA
    if images and images.adapts_encoder and not images.refusal and not is_able:
        refusal = (
            "vLLM puts no LoRA on this family's encoder. Serve it on llama.cpp, or make a model of "
            "its own from it with `okazu merge`."
        )
        return images.model_copy(update={"refusal": refusal})
    return images
