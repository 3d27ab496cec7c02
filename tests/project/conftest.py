import json
from functools import partial

import pytest

from tests.harness import commands
from tests.harness.processes import run
from tests.harness.stubs import write_adapter


@pytest.fixture
def okazu(home, stub, fake):
    """In a project whose `cron` has two versions."""
    okazu = partial(commands.okazu, stub, **fake)
    okazu("prepare", "stub")
    next_version(okazu, stub, 2)
    return okazu


def next_version(okazu, project, seed, file=None):
    write_adapter(file := project.parent / (file or f"run-{seed}.gguf"), seed=seed)
    return okazu("add", file, "--name", "cron", "--update")


def version(server, name="cron", **fields):
    return server.ask(name, "Hi", max_tokens=1, **fields).system_fingerprint


def column(okazu, key, **env):
    return [each[key] for each in json.loads(okazu("history", "cron", "--json", **env).stdout)]


def served(okazu, **env):
    return column(okazu, "served", **env)


def git(project, *arguments, **options):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    alone = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_SYSTEM": "/dev/null"}
    return run(project, "git", *who, *arguments, **alone, **options)


def commit(project):
    if not (project / ".git").exists():
        git(project, "init", "-q", "-b", "main")
    git(project, "add", "-A")
    git(project, "commit", "-q", "--allow-empty", "-m", "work")
