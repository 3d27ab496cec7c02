"""On an engine of fixed speed: `.venv/bin/python benchmarks/fixed_speed.py`.

It checks the scheduler's bound under a Zipf mix, and our figures against guidellm's. It exits with
1 if either fails.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import servers
from uv import find_uv_bin

from okazu.bench.load import Load, Spread
from okazu.engines.installs.environments import PINS, uv_env
from okazu.engines.installs.folders import filled
from okazu.host.child import OFFLINE
from okazu.settings import load_settings

GUIDELLM, USERS = "guidellm==0.8.1", 4


def bound_holds(server):
    """Patience, then what is running, then a turn for each request that is still ahead."""
    level = server.run(Load(servers.ADAPTERS, 300, 32, mix="zipf", output=Spread(20, 5)))
    turn, patience = max(each.ended - each.first for each in level.good), load_settings().patience
    shares = []
    for one in level.good:
        ahead = sum(t.began < one.began < t.began + t.first for t in level.good)
        shares.append(one.first / (patience + turn * (1 + ahead)))
    worst = max(each.first for each in level.good)
    print(f"Zipf: the longest wait is {worst:.1f} s; none is over {max(shares):.2f} of its bound")
    return not level.errors and max(shares) <= 1


def install(folder):
    uv, env = find_uv_bin(), os.environ | uv_env()
    subprocess.run([uv, "venv", "--allow-existing", "-p", sys.executable, folder], check=True)
    command = [uv, "pip", "install", "-p", folder, "--overrides", PINS / "cpu-overrides.txt"]
    subprocess.run([*command, GUIDELLM], env=env, check=True)


def guidellm_agrees(server, project):
    program = filled(load_settings().home / "benchmark-guidellm", install) / "bin/guidellm"
    tokenizer = servers.served(project, "vllm").weights
    options = {
        "--backend": f"kind=openai_http,target={server.root},model=a0",
        "--profile": f"kind=concurrent,streams={USERS}",
        "--constraint": f"kind=max_requests,count={8 * USERS}",
        "--data": "kind=synthetic_text,prompt_tokens=200,output_tokens=50",
        "--tokenizer": f"kind=huggingface_auto,model={tokenizer}",
    }
    command = [program, "run", *(word for pair in options.items() for word in pair)]
    env = os.environ | OFFLINE
    subprocess.run(command, cwd=project, env=env, check=True, stdout=subprocess.DEVNULL)
    [run] = json.loads((project / "benchmarks.json").read_text())["benchmarks"]
    ours = server.run(Load(["a0"], 8 * USERS, USERS, output=Spread(50, 0))).row("")
    pairs = {
        "time_to_first_token_ms": 1000 * ours["ttft_s_mean"],
        "inter_token_latency_ms": 1000 * ours["itl_s_mean"],
        "request_latency": ours["latency_s_mean"],
        "output_tokens_per_second": ours["tokens_per_s"],
    }
    ratios = [run["metrics"][name]["successful"]["mean"] / value for name, value in pairs.items()]
    for (name, value), ratio in zip(pairs.items(), ratios, strict=True):
        print(f"{name}: ours is {value:.2f}, and guidellm's {ratio:.3f} times that")
    errors = run["metrics"]["request_totals"]["errored"]
    return not errors and all(abs(ratio - 1) <= 0.1 for ratio in ratios)


with tempfile.TemporaryDirectory() as name:
    project = servers.write_project(Path(name), ("llamacpp", "vllm"))
    with servers.okazu(project, **servers.fake_engine(project, 0.01)) as server:
        met = bound_holds(server)
    with servers.okazu(project, **servers.fake_engine(project, 0.1)) as server:
        met &= guidellm_agrees(server, project)
sys.exit(not met)
