"""okazu, and the CUDA environment that it installs, under each Python."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from okazu.engines import vllm
from okazu.host.hardware import Hardware
from okazu.host.placement import usable
from tests.engines.sizes import SOCKET, model
from tests.harness import nvml
from tests.harness.processes import run, serving
from tests.harness.projects import CRON, CRON_PROMPT, ROOT
from tests.harness.pythons import VERSIONS, python
from tests.harness.tools import uv

pytestmark = pytest.mark.suite("pythons")
INSTALL_CUDA = (
    "from okazu.engines.installs.environments import VLLM_CUDA;"
    "from okazu.settings import load_settings; print(VLLM_CUDA.python(load_settings()))"
)
# Each Python gets another machine.
MACHINES = {
    "3.11": ("T4", 1, ""),
    "3.12": ("L4", 1, "--kv-cache-dtype fp8"),
    "3.13": ("A100", 2, ""),
    "3.14": ("B200", 1, ""),
}


@pytest.fixture(scope="module", params=VERSIONS)
def installed(request, tmp_path_factory):
    """The version, and the bin folder of an okazu that runs on it."""
    folder = tmp_path_factory.mktemp("python")
    uv(folder, "venv", "--python", python(request.param), "env")
    uv(folder, "pip", "install", "-p", "env", "-c", ROOT / "scripts/pins.txt", ROOT)
    return request.param, folder / "env/bin"


def test_okazu_serves(installed, project):
    with serving(project, "--engine", "llamacpp", program=installed[1] / "okazu") as server:
        assert server.answer("cron", CRON_PROMPT) == CRON


def driver_without_a_gpu(environment, folder):
    """A libcuda that vLLM's kernels can link to. Each call says that there is no device."""
    libraries = environment.glob("lib/*/site-packages/vllm/**/*.so")
    needed = run(folder, "objdump", "-T", *libraries).stdout
    names = set(re.findall(r"\*UND\*.* (cu[A-Z]\w+)$", needed, re.MULTILINE))
    source = "".join(f"int {name}() {{ return 100; }}\n" for name in names)
    run(folder, "cc", "-shared", "-fPIC", "-xc", "-", "-o", "libcuda.so.1", stdin=source)
    return folder


@pytest.mark.suite("cuda")
def test_the_cuda_environment_installs_and_its_vllm_takes_our_flags(
    installed, entries, tmp_path, monkeypatch
):
    version, programs = installed
    engine = Path(run(tmp_path, programs / "python", "-c", INSTALL_CUDA).stdout.strip())
    assert version in run(tmp_path, engine, "--version").stdout
    card, count, extra = MACHINES[version]
    nvml.plug_in(monkeypatch, *[getattr(nvml, card)] * count)
    hardware = Hardware.detect()
    placed = replace(hardware, gpus=tuple(replace(g, free=usable(g)) for g in hardware.gpus))
    served = model(ranks=[8, 48], tensor_parallel=count, engine_args=extra)
    config = json.loads((entries["smollm2"] / "config.json").read_text())
    # SmolLM2's nine heads cannot be split over two GPUs.
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64, "hidden_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config | heads))
    launch = vllm.launch(replace(served, weights=tmp_path, size=10**9), placed, SOCKET)
    env = {**launch.env, **launch.env_defaults, **hardware.showing(placed.gpus)}
    env["LD_LIBRARY_PATH"] = driver_without_a_gpu(engine.parents[1], tmp_path)
    case = json.dumps({"card": card, "count": count, "args": launch.args[3:]})
    script = ROOT / "tests/harness/vllm_config.py"
    printed = run(tmp_path, engine, "-P", script, stdin=case, **env).stdout
    print(printed)
    built = json.loads(printed.splitlines()[-1])
    assert built.pop("attention") in ("FLASH_ATTN", "TRITON_ATTN")
    dtype = "torch.float16" if card == "T4" else "torch.bfloat16"
    expected = {"cuda": True, "dtype": dtype, "share": 0.9, "slots": 256, "rank": 64, "gpus": count}
    assert built == expected
