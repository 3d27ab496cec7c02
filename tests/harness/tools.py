"""Other projects' clients and validators, each in an environment of its own in OKAZU_HOME."""

import os
import shutil
import sys

from uv import find_uv_bin

from okazu.engines.installs.folders import filled
from okazu.settings import load_settings
from okazu.store.digests import digest_of
from tests.harness.processes import run

INDEX = {"UV_DEFAULT_INDEX": url} if (url := os.environ.get("PIP_INDEX_URL")) else {}
GATEWAYS = ("litellm==1.115.1", "langchain==1.7.1", "langchain-openai==1.8.11", "numpy")


def uv(folder, *arguments):
    run(folder, find_uv_bin(), *arguments, **INDEX)


def environment(*requirements):
    """Its bin folder."""

    def install(folder):
        uv(folder, "venv", "--allow-existing", "--python", sys.executable, folder)
        uv(folder, "pip", "install", "--python", folder, *requirements)

    key = digest_of([requirements, sys.base_prefix])[:10]
    return filled(load_settings().home / f"tests-{key}", install) / "bin"


def node_modules(*packages):
    """The folder that holds them."""

    def install(folder):
        run(folder, program("npm"), "install", "--prefix", folder, "--no-audit", *packages)

    return filled(load_settings().home / f"tests-{digest_of(packages)[:10]}", install)


def conda_programs(*packages):
    """The bin folder of these packages from conda-forge."""

    def install(folder):
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(folder, program("micromamba"), "create", "-qy", "-p", "./env", *channel, *packages)

    return filled(load_settings().home / f"tests-{digest_of(packages)[:10]}", install) / "env/bin"


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert found, f"{name} is not installed: see docs/architecture.md"
    return found
