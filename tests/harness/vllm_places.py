"""Have vLLM build models with room for adapters, and count the bytes of that room.

Standard input has, for each case, a folder with a config and vLLM's arguments.
"""

import json
import sys
import tempfile

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.lora.model_manager import LoRAModelManager
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype


def without_a_kernel(self, base_layer):
    """A CPU has none for adapters on experts. The tensors are made by the same code as on a GPU."""
    torch.nn.Module.__init__(self)
    self.base_layer, self.moe_config = base_layer, base_layer.moe_config
    self.tp_size, self.tp_rank, self.device, self._w13_slices = 1, 0, "cpu", 2
    self.enable_moe_shared_loras, self._shared_experts = False, base_layer._shared_experts


def held(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in held(each)]
    return [value.untyped_storage()] if isinstance(value, torch.Tensor) else []


def measured(arguments):
    config = EngineArgs(**arguments).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{tempfile.mktemp()}", 0, "gloo")
        destroy_model_parallel()
        initialize_model_parallel()
        model, size = initialize_model(config), config.model_config.get_vocab_size()
        manager = LoRAModelManager(model, 1, 64, size, config.lora_config, "cpu", config)
    stacks = {
        storage.data_ptr(): storage.nbytes()
        for module in manager.modules.values()
        for name, value in vars(module).items()
        if name.endswith(("lora_a_stacked", "lora_b_stacked"))
        for storage in held(value)
    }
    names = {name.rpartition(".")[2] for name in manager.modules}
    return {"bytes": sum(stacks.values()), "modules": sorted(names)}


FusedMoEWithLoRA.__init__ = without_a_kernel
FusedMoEWithLoRA.set_mapping = lambda self, wrapper: None
print(json.dumps({name: measured(each) for name, each in json.load(sys.stdin).items()}))
