"""Images and containers under podman, with no registry and no daemon. They need root."""

import ctypes
import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.harness.processes import run, until
from tests.harness.projects import ROOT, append
from tests.harness.tools import program

BASE, NGINX = "localhost/okazu-test-base", "localhost/okazu-test-nginx"
BUILD_OPTIONS = ["--backend", "buildah"]
for option in ("isolation=chroot", "layers", "pull-never", "network=host", "format=docker"):
    BUILD_OPTIONS += ["--opt", option]
# For a package index behind a certificate authority of its own.
BUILD_OPTIONS += ["--opt", "volume=/etc/ssl/certs:/etc/ssl/certs:O"]
_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_CLONE_NEWNET = 0x40000000
# crun refuses a machine with both kinds of cgroup, and podman's own limits may be above ours.
_CONFIG = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
"""


def buildah(*arguments):
    return run(None, program("buildah"), *arguments).stdout.strip()


def podman(*arguments, **options):
    return run(None, program("podman"), *arguments, **options).stdout.strip()


def on_test_base(project):
    """Have the project's images start from the stand-in for python:3.11-slim."""
    run(None, ROOT / "scripts/base-image", BASE)
    append(project / "bentofile.yaml", f"docker:\n  base_image: {BASE}")
    trust = [{"name": name, "value": _AUTHORITIES} for name in ("SSL_CERT_FILE", "PIP_CERT")]
    append(project / "bentofile.yaml", f"envs: {json.dumps(trust)}")
    return project


def build_nginx(folder):
    """Debian's nginx, in place of the image nginx:stable-alpine."""
    install = "apt-get update -q && apt-get install -qy --no-install-recommends nginx-light"
    (folder / "Dockerfile").write_text(f"FROM {BASE}\nRUN {install}\n")
    buildah("build", *(f"--{option}" for option in BUILD_OPTIONS[3::2]), "-t", NGINX, folder)


@contextmanager
def own_network():
    """This thread, and all that it starts, has a network of its own that reaches nothing else."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as usual:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            run(None, program("ip"), "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(usual.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def daemon(folder, *command):
    """A program that runs until the block ends, and whose output a failed test shows."""
    log = folder / f"{Path(command[0]).name}.log"
    with log.open("w") as output:
        process = psutil.Popen(list(map(str, command)), cwd=folder, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(psutil.TimeoutExpired):
            process.wait(15)
        with suppress(psutil.NoSuchProcess):
            process.kill()
        print(log.read_text()[-2000:])


@contextmanager
def podman_as_docker(folder, monkeypatch, compose):
    """`docker` runs podman, and `docker compose` runs Docker's own Compose against podman's API."""
    (folder / "containers.conf").write_text(_CONFIG.format(folder=folder))
    (docker := folder / "docker").write_text(
        f'#!/bin/sh\n[ "$1" = compose ] || exec podman "$@"\nshift\nexec "{compose}" "$@"\n'
    )
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}:/usr/sbin")
    monkeypatch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
    (folder / "config.json").write_text("{}")
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    monkeypatch.setenv("DOCKER_HOST", url := f"unix://{folder}/api.sock")
    with daemon(folder, program("podman"), "system", "service", "--time=0", url):
        until((folder / "api.sock").exists)
        yield


@contextmanager
def health_checks(project):
    """podman leaves their timing to systemd, which a test machine may lack."""
    done = threading.Event()

    def check():
        while not done.wait(2):
            label = f"label=com.docker.compose.project={project}"
            listing = ["podman", "ps", "--quiet", "--filter", label]
            for container in subprocess.run(listing, capture_output=True).stdout.split():
                subprocess.run(["podman", "healthcheck", "run", container], capture_output=True)

    (thread := threading.Thread(target=check)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
