"""What vLLM accepts at its command line, and then fails on, once it has a GPU."""

from collections.abc import Collection, Sequence

from okazu.catalog.declarations import EngineOptions
from okazu.engines.vllm.options import gpu_count
from okazu.errors import OkazuError
from okazu.host.gpus import Gpu
from okazu.store.manifest import ModelFacts

_WITHOUT_FLOAT16 = ("Gemma2For", "Gemma3For", "Gemma3Text", "Glm4For")
_IN_16_BITS = ("gptq", "awq", "w4a16", "w8a16", "fp8", "mxfp4")
_BFLOAT16 = (8, 0)


def float_type(facts: ModelFacts, options: EngineOptions, gpus: Sequence[Gpu]) -> str:
    """In which vLLM computes. "auto" is one of 16 bits."""
    is_widened = facts.architecture.startswith(_WITHOUT_FLOAT16) and _without_bfloat16(gpus)
    return "float32" if options.dtype == "auto" and is_widened else options.dtype


def model_obstacle(
    facts: ModelFacts, options: EngineOptions, gpus: Sequence[Gpu], modules: Collection[str]
) -> str | None:
    """`modules` are those that the model's adapters are on."""
    if not gpus:
        return None
    if facts.weight_type == "mxfp4" and (old := _without_bfloat16(gpus)):
        return f"mxfp4 weights need bfloat16, which the {old.name} lacks. Use a newer GPU."
    if facts.weight_type.startswith(_IN_16_BITS) and (cause := _in_float32(facts, options, gpus)):
        return f"its kernels for {facts.weight_type} take no float32, {cause}"
    return adapter_obstacle(facts, options, gpus, modules) if modules else None


def adapter_obstacle(
    facts: ModelFacts, options: EngineOptions, gpus: Sequence[Gpu], modules: Collection[str] | None
) -> str | None:
    """With None for `modules`, vLLM adapts all that there are."""
    if cause := _in_float32(facts, options, gpus):
        return f"its kernels for adapters take no float32, {cause}"
    is_on_experts = facts.experts and (modules is None or "experts" in modules)
    if is_on_experts and facts.weight_type.startswith("bnb"):
        return "it puts no adapter on experts in bitsandbytes. Quantize the model to gptq-4bit."
    return None


def check_options(facts: ModelFacts, options: EngineOptions, gpus: Sequence[Gpu]) -> None:
    count = gpu_count(options)
    if count > len(gpus):
        what = "tensor_parallel is" if count == options.tensor_parallel else "its GPU count is"
        raise OkazuError(f"{what} {count}, but {len(gpus)} GPU(s) are visible. Lower it.")
    if count > 1 and any(gpu.is_slice for gpu in gpus):
        raise OkazuError("MIG slices cannot work together on one model. Remove tensor_parallel.")
    if options.tensor_parallel > 1 and facts.weight_type.startswith("bnb"):
        raise OkazuError(
            "vLLM cannot split bitsandbytes weights by tensor. Replace tensor_parallel with "
            f"`engine_args: --pipeline-parallel-size {count}`, or quantize to gptq-4bit."
        )
    if options.dtype == "bfloat16" and (old := _without_bfloat16(gpus)):
        raise OkazuError(f"the {old.name} has no bfloat16. Remove dtype, and vLLM chooses another.")
    if options.dtype == "float16" and facts.architecture.startswith(_WITHOUT_FLOAT16):
        raise OkazuError("this family overflows in float16, so vLLM refuses it. Remove dtype.")


def _in_float32(facts: ModelFacts, options: EngineOptions, gpus: Sequence[Gpu]) -> str | None:
    """Why it would be, with the fix."""
    if options.dtype == "float32":
        return "which dtype asks for. Remove dtype."
    if float_type(facts, options, gpus) == "float32" and (old := _without_bfloat16(gpus)):
        return f"and this family has no other type on the {old.name}. Use a GPU with bfloat16."
    return None


def _without_bfloat16(gpus: Sequence[Gpu]) -> Gpu | None:
    return next((gpu for gpu in gpus if gpu.capability < _BFLOAT16), None)
