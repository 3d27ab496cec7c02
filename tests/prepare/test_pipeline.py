import hashlib
import json
import os
import subprocess

import psutil
import pytest

from okazu.store.entries import Store
from tests.harness import commands
from tests.harness.processes import BENTOML, OKAZU, is_gone, okazu, run, until
from tests.harness.projects import declare


@pytest.fixture
def small(tmp_path, tiny):
    """A project whose `prepare` makes five entries."""
    return declare(
        tmp_path,
        models_m=f"source: {tiny / 'model'}\nengine: llamacpp",
        models_q="base: m\nquantize: q8_0",
        adapters_a=f"base: m\nsource: {tiny / 'plain'}",
    )


def start_prepare(project):
    env = os.environ | {"BENTOML_HOME": str(project / "home")}
    return psutil.Popen([OKAZU, "prepare"], cwd=project, env=env, stderr=subprocess.PIPE, text=True)


def whole_entries(project):
    """What BentoML lists, after a check of every file against its digest."""
    listed = run(project, BENTOML, "models", "list", "-o", "json", BENTOML_HOME=project / "home")
    tags = [each["tag"] for each in json.loads(listed.stdout)]
    for entry in map(Store(project / "home/models").get, tags):
        for name, file in entry.manifest.files.items():
            assert hashlib.sha256((entry.path / name).read_bytes()).hexdigest() == file.sha256
    return sorted(tag.partition(":")[0] for tag in tags)


@pytest.mark.suite("stress")
def test_a_prepare_killed_while_it_writes_leaves_the_store_whole_and_goes_on(small):
    for half_written in ("tokenizer.json", "adapter_model.safetensors", "model.gguf"):
        process = start_prepare(small)
        while not any(half_written in files for *_, files in os.walk(small / "home/okazu/drafts")):
            assert process.poll() is None, process.communicate()
        family = process.children(recursive=True)
        process.kill()
        process.communicate()
        until(lambda: all(map(is_gone, family)))  # noqa: B023
        assert "q" not in whole_entries(small)
    okazu(small, "prepare", BENTOML_HOME=small / "home")
    assert whole_entries(small) == ["a", "a.gguf", "m", "m.gguf", "m.tokenizer", "q"]
    assert not list(small.glob("home/okazu/drafts/*"))


def test_two_prepares_at_once_make_each_entry_once_and_a_third_does_nothing(small):
    both = [start_prepare(small), start_prepare(small)]
    logs = "".join(process.communicate()[1] for process in both)
    assert [process.returncode for process in both] == [0, 0], logs
    assert logs.count("Converting m to GGUF ...") == logs.count("Quantizing q to q8_0 ...") == 1
    assert whole_entries(small) == ["a", "a.gguf", "m", "m.gguf", "m.tokenizer", "q"]
    assert okazu(small, "prepare", BENTOML_HOME=small / "home").stderr == ""


def test_new_weights_in_an_adapters_folder_make_a_new_entry(project):
    def tags():
        commands.okazu(project, "prepare", "smollm2")
        listed = json.loads(commands.okazu(project, "list", "--json").stdout)
        return {entry["name"]: entry["tag"] for entry in listed}

    before, file = tags(), "adapter_model.safetensors"
    (project / "adapters/cron" / file).write_bytes(
        (project / "adapters/support" / file).read_bytes()
    )
    assert [name for name, tag in tags().items() if tag != before[name]] == ["cron"]


@pytest.mark.suite("stress")
@pytest.mark.parametrize("megabytes", [2, 10, 20, 40, 55])
def test_a_disk_that_really_fills_gives_one_message(small, megabytes):
    (small / "home").mkdir()
    script = f'mount -t tmpfs -o size={megabytes}m none home && exec "$0" prepare'
    done = run(
        small, "unshare", "-rm", "sh", "-c", script, OKAZU, status=1, BENTOML_HOME=small / "home"
    )
    assert "full" in done.stderr and done.stderr.count("Free some space") == 1, done.stderr
