"""Build vLLM's whole engine config from a command, on cards that are not there.

It runs in the CUDA environment, with each case's card, count and arguments on standard input.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from vllm.third_party import pynvml

nvml = runpy.run_path(str(Path(__file__).with_name("nvml.py")))
case = json.load(sys.stdin)
for name, function in nvml["functions"](pynvml, [nvml[case["card"]]] * case["count"]).items():
    setattr(pynvml, name, function)
torch.cuda._device_count_nvml = lambda: case["count"]


def main():
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.selector import get_attn_backend

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(case["args"])
    validate_parsed_serve_args(args)
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(
        UsageContext.OPENAI_API_SERVER
    )
    model, cache = config.model_config, config.cache_config
    with set_current_vllm_config(config):
        attention = get_attn_backend(model.get_head_size(), model.dtype, cache.cache_dtype)
        # A worker imports these before it touches the GPU.
        import vllm.v1.worker.gpu_model_runner
        import vllm.v1.worker.gpu_worker  # noqa: F401
    return {
        "cuda": current_platform.is_cuda(),
        "dtype": str(model.dtype),
        "attention": attention.get_name(),
        "share": cache.gpu_memory_utilization,
        "slots": config.scheduler_config.max_num_seqs,
        "rank": config.lora_config.max_lora_rank,
        "gpus": config.parallel_config.world_size,
    }


print(json.dumps(main()))
