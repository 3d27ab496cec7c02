"""Each target's files for a spec written here. To accept a change: UPDATE_GOLDEN=1 pytest ..."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from okazu.bundle.deploying import TARGETS
from tests.bundle.conftest import spec_for
from tests.harness.processes import run

GOLDEN = Path(__file__).with_name("golden")


def documents(target, file, kind="gpu", **changes):
    return list(yaml.safe_load_all(TARGETS[target].plan(spec_for(kind, **changes)).files[file]))


def notes(target, kind="gpu", **changes):
    return " ".join(TARGETS[target].plan(spec_for(kind, **changes)).notes)


def rayservice(**changes):
    """Its Serve config, its head's pod, and its worker group."""
    [service] = documents("ray", "rayservice.yaml", **changes)
    cluster = service["spec"]["rayClusterConfig"]
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    return config, cluster["headGroupSpec"]["template"]["spec"], *cluster["workerGroupSpecs"]


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
@pytest.mark.parametrize("target", TARGETS)
def test_the_files_are_the_golden_ones(target, kind):
    plan = TARGETS[target].plan(spec_for(kind))
    parts = {**plan.files, "printed": "\n".join([*plan.notes, *plan.steps, ""])}
    text = "".join(f"==> {name} <==\n{each}" for name, each in parts.items())
    file = GOLDEN / f"{target}-{kind}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        file.write_text(text)
    assert text == file.read_text()


@pytest.mark.parametrize(
    ("kind", "spare_gpu", "surges"),
    [("cpu", False, True), ("gpu", False, False), ("gpu", True, True)],
)
def test_an_update_waits_for_a_spare_gpu_only_if_there_is_one(kind, spare_gpu, surges):
    given = {"kind": kind, "spare_gpu": spare_gpu}
    strategy = documents("kubernetes", "okazu.yaml", **given)[0]["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": surges, "maxUnavailable": not surges}
    config, _, workers = rayservice(**given)
    assert bool(config["applications"][0]["deployments"][1]["max_surge_percent"]) == surges
    assert workers["maxReplicas"] == 4 + surges
    for target in ("kubernetes", "ray"):
        assert ("--spare-gpu" in notes(target, **given)) == (kind == "gpu")
    assert ("second cluster" in notes("ray", **given)) == (kind == "gpu")


def test_a_kuberay_worker_has_a_proxy_on_the_port_that_is_probed():
    config, head, workers = rayservice()
    assert config["proxy_location"] == "EveryNode"
    for pod in (head, workers["template"]["spec"]):
        port = {"name": "serve", "containerPort": config["http_options"]["port"]}
        assert port in pod["containers"][0]["ports"]


@pytest.mark.parametrize("architecture", ["amd64", "arm64"])
def test_every_pod_goes_to_a_node_of_the_images_architecture(architecture):
    platform = f"linux/{architecture}"
    deployment = documents("kubernetes", "okazu.yaml", platform=platform)[0]
    _, head, workers = rayservice(platform=platform)
    for pod in (deployment["spec"]["template"]["spec"], head, workers["template"]["spec"]):
        assert pod["nodeSelector"] == {"kubernetes.io/arch": architecture}
        tolerated = [each["key"] for each in pod.get("tolerations", ())]
        assert ("kubernetes.io/arch" in tolerated) == (architecture == "arm64")
    steps = TARGETS["ray"].plan(spec_for("gpu", platform=platform)).steps
    assert f"docker build --platform {platform} " in "\n".join(steps)


def test_skypilot_runs_docker_as_root_and_the_key_reaches_it_unseen(tmp_path):
    programs = {
        # As sudo does, it keeps only the variables that it is told of.
        "sudo": "kept = args.pop(0).split('=')[1].split(',') if '=' in args[0] else []\n"
        "env = {name: os.environ[name] for name in ['PATH', *kept]}\n"
        "os.execvpe(args[0], args, env | {'SUDO_USER': 'ubuntu'})",
        "docker": "assert 'SUDO_USER' in os.environ, 'permission denied'\n"
        "print(json.dumps([args, os.environ.get('OKAZU_API_KEY')]))\n"
        "sys.exit(args[0] == 'rm')",
    }
    for name, code in programs.items():
        start = f"#!{sys.executable} -S\nimport json, os, sys\nargs = sys.argv[1:]\n"
        (tmp_path / name).write_text(start + code)
        (tmp_path / name).chmod(0o755)
    [task] = documents("skypilot", "task.yaml")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OKAZU_API_KEY": "hush"}
    printed = run(tmp_path, "bash", "-ec", f"{task['setup']}\n{task['run']}", **env).stdout
    calls = list(map(json.loads, printed.splitlines()))
    assert [arguments[0] for arguments, _ in calls] == ["pull", "rm", "run"]
    arguments, key = shlex.join(calls[-1][0]), calls[-1][1]
    assert key == "hush" and "-e OKAZU_API_KEY " in arguments and "hush" not in arguments
