import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from okazu.engines import vllm
from okazu.errors import OkazuError
from okazu.host.child import OFFLINE
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from tests.engines.sizes import CPU, GPUS, SOCKET, model
from tests.harness.processes import run, serving
from tests.harness.projects import CRON, CRON_PROMPT, TICKET, TICKET_PROMPT

GOLDEN = Path(__file__).with_name("golden")
ON_GPUS = {
    "plain": model(),
    "adapters": model(
        ranks=[8, 48],
        template="<tool_call>",
        tensor_parallel=2,
        context_length=16384,
        trust_remote_code=True,
        engine_args="--kv-cache-dtype fp8",
    ),
}
PARSE = """
import json, sys
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = make_arg_parser(FlexibleArgumentParser())
parsed = [parser.parse_args(args) for args in json.load(sys.stdin)]
for args in parsed:
    validate_parsed_serve_args(args)
print(json.dumps([vars(args) for args in parsed], default=repr))
"""


def value(launch, flag):
    return launch.args[launch.args.index(flag) + 1]


@pytest.mark.parametrize("name", ON_GPUS)
def test_the_gpu_command_is_as_pinned(name):
    launch = vllm.launch(ON_GPUS[name], GPUS, SOCKET)
    env = {**launch.env, **launch.env_defaults}
    words = [*(f"{key}={text}" for key, text in env.items()), "python", *launch.args]
    assert words == shlex.split((GOLDEN / f"vllm-gpu-{name}.txt").read_text())


@pytest.mark.suite("engines")
def test_vllms_own_parser_accepts_the_gpu_commands():
    python = vllm.install(load_settings(), Hardware.detect())
    commands = [vllm.launch(each, GPUS, SOCKET).args[3:] for each in ON_GPUS.values()]
    env = OFFLINE | {"VLLM_NO_USAGE_STATS": 1}
    output = run(None, python, "-P", "-c", PARSE, stdin=json.dumps(commands), **env).stdout
    plain, adapters = json.loads(output.splitlines()[-1])
    assert (plain["max_model_len"], plain["enable_lora"]) == (-1, None)
    assert (adapters["tensor_parallel_size"], adapters["max_model_len"]) == (2, 16384)
    assert (adapters["max_lora_rank"], len(adapters["lora_modules"])) == (64, 2)
    assert adapters["lora_target_modules"] == ["down_proj", "gate_up_proj", "o_proj", "qkv_proj"]


@pytest.mark.suite("vllm")
def test_vllm_lacks_lora_for_the_architectures_that_okazu_keeps_from_it():
    python = vllm.install(load_settings(), Hardware.detect())
    names = ["LlamaForCausalLM", *vllm.WITHOUT_LORA]
    script = (
        "import sys; from vllm.model_executor.models import ModelRegistry as r, supports_lora\n"
        "print([n for n in sys.argv[1:] if supports_lora(r.models[n].load_model_cls())])"
    )
    output = run(None, python, "-P", "-c", script, *names, **OFFLINE, VLLM_NO_USAGE_STATS=1).stdout
    assert output.splitlines()[-1] == "['LlamaForCausalLM']"


def test_the_scheduler_is_told_how_many_adapters_a_gpu_batch_holds():
    assert vllm.launch(model(ranks=[8] * 20), GPUS, SOCKET).capacity.adapters == 20
    launch = vllm.launch(model(ranks=[8] * 20, engine_args="--max-loras=12"), GPUS, SOCKET)
    assert launch.capacity.adapters == 12


def test_a_cpu_always_keeps_an_empty_adapter_place_for_the_base():
    assert value(vllm.launch(model(ranks=[8] * 20), CPU, SOCKET), "--max-loras") == "21"


def test_a_cpu_uses_every_core_and_float32_unless_it_has_bf16():
    launch = vllm.launch(model(tensor_parallel=2), CPU, SOCKET)
    assert launch.env["VLLM_CPU_OMP_THREADS_BIND"] == "0,1|2,3"
    assert "glibc.malloc.trim_threshold=1073741824" in launch.env["GLIBC_TUNABLES"]
    assert value(launch, "--dtype") == "float32"
    with_bf16 = replace(CPU, cpu_flags=frozenset({"avx512_bf16"}))
    assert value(vllm.launch(model(), with_bf16, SOCKET), "--dtype") == "auto"


@pytest.mark.parametrize(
    ("options", "hardware", "message"),
    [
        ({"tensor_parallel": 4}, GPUS, r"2 GPU\(s\) are visible"),
        ({"context_length": 200_000}, GPUS, "trained for 131072 tokens"),
        ({"engine_args": "--max_model_len=5"}, GPUS, "Set context_length instead"),
        ({"engine_args": "--host 0.0.0.0"}, GPUS, "socket is private"),
        ({"engine_args": "--max-loras 1"}, CPU, "must stay loaded"),
        ({"engine_args": "--lora-target-modules o_proj"}, GPUS, "okazu names the modules"),
        ({"ranks": [64], "engine_args": "--max-lora-rank 16"}, GPUS, "Raise it or remove it"),
        ({"ranks": [1024]}, GPUS, "vLLM stops at 512"),
    ],
)
def test_what_vllm_could_not_do_is_refused_before_it_starts(options, hardware, message):
    with pytest.raises(OkazuError, match=message):
        vllm.launch(model(**options), hardware, SOCKET)


@pytest.mark.suite("gpu")
def test_a_gpu_is_used_unasked_and_serves_each_adapter(project):
    with serving(project) as server:
        assert "ready on vllm" in server.log
        assert server.answer("cron", CRON_PROMPT) == CRON
        assert json.loads(server.answer("support", TICKET_PROMPT)) == TICKET
        assert CRON not in server.answer("smollm2", CRON_PROMPT)
