"""The written files, given to Compose itself and to a real API server of Kubernetes."""

import json
import os
import subprocess

import pytest
import yaml

from tests.harness.containers import daemon, own_network
from tests.harness.processes import run, until
from tests.harness.tools import conda_programs, program

pytestmark = pytest.mark.suite("containers")


def test_compose_accepts_its_file_and_needs_the_key(written):
    folder = written("compose")
    command = [conda_programs("docker-compose") / "docker-compose", "config"]
    assert "OKAZU_API_KEY" in run(folder, *command, status=1).stderr
    config = run(folder, *command, OKAZU_API_KEY="k", OKAZU_MAX_QUEUE=7).stdout
    services = yaml.safe_load(config)["services"]
    assert services["okazu-1"]["environment"]["OKAZU_MAX_QUEUE"] == "7"
    assert list(services) == ["nginx", "okazu-1", "okazu-2"]
    resources = services["okazu-2"]["deploy"]["resources"]
    assert ("reservations" in resources) == ("volumes" in services["okazu-2"]) == written.on_gpu


def test_compose_needs_the_storages_credentials_and_no_key_beside_named_ones(written, features):
    folder = written("compose", features=features)
    command = [conda_programs("docker-compose") / "docker-compose", "config", "--quiet"]
    secret = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": ""}
    assert "AWS_SECRET_ACCESS_KEY" in run(folder, *command, status=1, **secret).stderr
    assert not run(folder, *command, **features.environment).stderr


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The variables for kubectl. With no controllers and no nodes, it only admits and stores."""
    programs = conda_programs("kubernetes-server", "kubernetes-client", "etcd")
    folder = tmp_path_factory.mktemp("kubernetes")
    run(folder, program("openssl"), "genrsa", "-out", "accounts.key", 2048)
    (folder / "tokens.csv").write_text("made-up,admin,1,system:masters\n")
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "cert-dir": folder,
        "bind-address": "127.0.0.1",
        "advertise-address": "192.0.2.7",
        "service-cluster-ip-range": "10.0.0.0/24",
        "token-auth-file": "tokens.csv",
        "service-account-issuer": "https://cluster.invalid",
        "service-account-key-file": "accounts.key",
        "service-account-signing-key-file": "accounts.key",
    }
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "KUBECONFIG": folder / "config"}
    env["HOME"] = folder
    login = """
        kubectl config set-cluster own --server https://127.0.0.1:6443 --insecure-skip-tls-verify
        kubectl config set-credentials admin --token made-up
        kubectl config set-context own --cluster own --user admin
        kubectl config use-context own"""
    run(folder, "sh", "-ec", login, **env)
    server = [programs / "kube-apiserver", *(f"--{name}={v}" for name, v in flags.items())]
    with own_network(), daemon(folder, programs / "etcd"), daemon(folder, *server):
        ready = [programs / "kubectl", "--kubeconfig", env["KUBECONFIG"], "get", "--raw=/readyz"]
        ready.append(f"--cache-dir={folder}")
        until(lambda: subprocess.run(ready, capture_output=True).returncode == 0, 120, every=1)
        yield env


@pytest.mark.parametrize("has_features", [False, True])
def test_kubernetes_admits_the_pods_as_restricted(cluster, written, features, has_features):
    folder = written("kubernetes", **({"features": features} if has_features else {}))
    space = f"a-{written.on_gpu}-{has_features}".lower()

    def shell(script, **options):
        return run(folder, "sh", "-ec", script, **cluster, **features.environment, **options)

    def stored(what):
        return json.loads(shell(f"kubectl get {what} -o json").stdout)

    levels = " ".join(f"pod-security.kubernetes.io/{m}=restricted" for m in ("enforce", "warn"))
    shell(f"""
        kubectl create namespace {space}
        kubectl label namespace {space} {levels}
        kubectl config set-context --current --namespace {space}
        kubectl create serviceaccount default""")
    # A PodMonitor is Prometheus Operator's kind. Only the first step cannot be repeated.
    steps = [step for step in written.steps if "monitor.yaml" not in step]
    assert not shell("\n".join([*steps, *steps[1:]])).stderr

    # A Deployment is only warned of. It is its pods that a cluster refuses.
    spec = stored("deployment tickets")["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}
    create = "kubectl create --dry-run=server -f -"
    shell(create, stdin=json.dumps(pod))
    [container] = spec["containers"]
    del container["securityContext"]
    assert "violates PodSecurity" in shell(create, stdin=json.dumps(pod), status=1).stderr

    assert container["resources"]["requests"]["ephemeral-storage"] == "60Gi"
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == written.on_gpu
    [metric] = stored("hpa tickets")["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == "okazu_queue_depth"
    for ref in (v["valueFrom"]["secretKeyRef"] for v in container["env"] if "valueFrom" in v):
        assert stored(f"secret {ref['name']}")["data"][ref["key"]]
    for volume in spec.get("volumes", ()):
        if secret := volume.get("secret"):
            assert "keys.json" in stored(f"secret {secret['secretName']}")["data"]
        if claim := volume.get("persistentVolumeClaim"):
            assert stored(f"pvc {claim['claimName']}")["spec"]["accessModes"] == ["ReadWriteMany"]
