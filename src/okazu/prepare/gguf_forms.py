"""GGUF forms of models and adapters, and quantized variants, made by llama.cpp's own tools."""

from pathlib import Path

from okazu.engines.child import run_tool
from okazu.engines.installs.llamacpp import VERSION, llama_quantize, llama_source
from okazu.errors import OkazuError
from okazu.prepare.workspace import Workspace
from okazu.store.entries import Entry
from okazu.store.manifest import Description

_TOOL = f"llama.cpp of llama-cpp-python {VERSION}"
_FLOATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def model_form(name: str, model: Entry, dtype: str, space: Workspace) -> Entry:
    """The model as unquantized GGUF, in its own floating-point type unless `dtype` is set."""
    if model.model.format == "gguf":
        if dtype != "auto" and _FLOATS[dtype] != model.model.weight_type:
            raise OkazuError(f"the GGUF file's type is {model.model.weight_type}. Remove dtype.")
        return model
    weight_type = _FLOATS.get(model.model.weight_type if dtype == "auto" else dtype, "f32")

    def make(draft: Path) -> Description:
        space.store.require_space(model.size)
        space.workshop.run(
            f"Converting {name} to GGUF",
            "converters.convert",
            fix="llama.cpp may not know this architecture or tokenizer. Use the engine vllm.",
            llama=llama_source(space.settings),
            script="convert_hf_to_gguf.py",
            arguments=[model.path, "--outtype", weight_type, "--outfile", draft / "model.gguf"],
        )
        changes = {"format": "gguf", "weight_type": weight_type}
        return Description(model=model.model.model_copy(update=changes))

    recipe = {"tool": _TOOL, "convert": weight_type}
    return space.store.ensure(f"{name}.gguf", "form", recipe, make, parent=model)


def adapter_form(name: str, adapter: Entry, root: Entry, space: Workspace) -> Entry:
    if adapter.adapter.format == "gguf":
        return adapter

    def make(draft: Path) -> Description:
        base, output = space.config_folder(root), draft / "adapter.gguf"
        space.workshop.run(
            f"Converting {name} to GGUF",
            "converters.convert",
            fix="llama.cpp cannot take this adapter. Use the engine vllm.",
            llama=llama_source(space.settings),
            script="convert_lora_to_gguf.py",
            arguments=[adapter.path, "--base", base, "--outtype", "f32", "--outfile", output],
        )
        return Description(adapter=adapter.adapter.model_copy(update={"format": "gguf"}))

    recipe = {"tool": _TOOL, "convert": "f32"}
    return space.store.ensure(f"{name}.gguf", "form", recipe, make, parent=adapter)


def quantized(name: str, form: Entry, weight_type: str, space: Workspace) -> Entry:
    if form.model.quantized:
        raise OkazuError(
            f"its source is already quantized ({form.model.weight_type}), and a second pass would "
            "lose more. Quantize the unquantized model instead."
        )

    def make(draft: Path) -> Description:
        program = llama_quantize(space.settings, space.hardware)
        threads = len(space.hardware.cores)
        run_tool(
            f"Quantizing {name} to {weight_type}",
            [program, form.weights, draft / "model.gguf", weight_type, threads],
            fix="Check the free disk space, or try another type, such as q8_0.",
        )
        changes = {"weight_type": weight_type, "quantized": weight_type not in _FLOATS.values()}
        return Description(model=form.model.model_copy(update=changes))

    recipe = {"tool": _TOOL, "quantize": weight_type}
    return space.store.ensure(name, "variant", recipe, make, parent=form)
