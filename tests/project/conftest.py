import json
from functools import partial

import bentoml
import pytest

from okazu.runner import following
from okazu.store import entries
from tests.harness import commands
from tests.harness.processes import run
from tests.harness.stubs import write_adapter


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty store. Call it to move to another machine's."""

    def move(name):
        (folder := tmp_path / name / "models").mkdir(parents=True, exist_ok=True)
        monkeypatch.setattr(entries, "model_store_folder", lambda: folder)

    monkeypatch.setattr(following, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(bentoml, "list", list)  # Other tests' Bentos hold the same tags.
    move("home")
    return move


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
