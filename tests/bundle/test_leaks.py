"""A Bento holds what serving needs, and nothing else of the user's."""

import json
import sys
from pathlib import Path

import pytest

from okazu.bundle.credentials import check_install_steps, check_variables
from okazu.bundle.own_files import Bentofile, keep_only
from okazu.errors import OkazuError
from okazu.store.entries import Store
from okazu.store.evidence import Evidence, Sample
from okazu.store.lock import Lock
from okazu.store.private import write_private
from tests.bundle.conftest import built
from tests.harness import commands, evidence
from tests.harness.inprocess import hosting
from tests.harness.processes import BENTOML, run
from tests.harness.projects import append

SECRET = "hunter2"
SERVICE = """
import importlib
from pathlib import Path

from own import first

computed = importlib.import_module("plug" + "in")


def later():
    import lazy

    file = Path(__file__).parent / "a" / "b.txt"
    return lazy.WORD + first.WORD + computed.WORD + file.read_text()
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def holders(text, *folders):
    files = (file for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return [file for file in files if text.encode() in file.read_bytes()]


def judge_with_examples(project, monkeypatch, fake):
    quoted = [Sample(prompt=SECRET, answers={"served": SECRET})]
    changes = {"samples": quoted, "failures": quoted}
    monkeypatch.setattr(evidence, "Evidence", lambda **given: Evidence(**given | changes))
    found = evidence.judge(project, "cron@1", True, llama_server=fake["OKAZU_LLAMA_SERVER"])
    assert holders(SECRET, Store.open().get(found.tag).path)


@pytest.mark.suite("slow")
def test_with_no_include_only_the_services_own_files_and_the_scores_go(stub, fake, monkeypatch):
    needed = {
        "own/__init__.py": "",
        "own/first.py": "from .second import WORD",
        "own/second.py": "WORD = 'b'",
        "plugin.py": "WORD = 'c'",
        "lazy.py": "WORD = 'a'",
        "a/b.txt": "d",
        "for_filter.py": "",
    }
    strays = [
        ".env",
        "upload.py",
        "own/scratch.py",
        "adapters/cron.jsonl",
        "a/notes.txt",
        "README.md",
    ]
    write(stub, needed | dict.fromkeys(strays, SECRET))
    write(stub, {"bentofile.yaml": f"service: service:svc\n# {SECRET}"})
    write(stub, {"tidy.py": "def tidy(text):\n    import for_filter\n    return text"})
    append(stub / "adapters/support.yaml", "output: [{function: 'tidy.py:tidy'}]")
    append(stub / "service.py", SERVICE)
    judge_with_examples(stub, monkeypatch, fake)
    bento = built(stub, **fake)
    source = Path(bento.path, "src")
    assert {name for name in files_in(source) if not name.startswith("okazu")} == {
        *("service.py", "bentofile.yaml", *needed)
    }
    entries = [Store.open().get(str(each.tag)).path for each in bento.info.all_models]
    assert not holders(SECRET, bento.path, *entries)
    assert Lock.of(source).models["stub"].adapters["cron"].stable.evidence.result == "passed"
    code = "import service; print(service.later())"
    assert run(source, sys.executable, "-Bc", code).stdout == "abcd\n"


def test_decisions_and_the_playground_have_scores_and_no_text(stub, fake, monkeypatch, tmp_path):
    judge_with_examples(stub, monkeypatch, fake)
    commands.okazu(stub, "promote", "cron", OKAZU_STORAGE=tmp_path / "storage", **fake)
    assert holders("the run on cron@1", tmp_path / "storage")
    with hosting(stub) as server:
        page = server.call("GET", "/playground/models").text
    assert "the run on cron@1" in page and SECRET not in page
    assert not holders(SECRET, tmp_path)


@pytest.mark.parametrize(
    ("include", "kept"),
    [
        (["/*.py"], []),
        (["*.py", "data/", "/tool.py"], ["data/a.txt", "deep/data/b.txt", "tool.py"]),
        (["/data/**", ".env"], ["data/a.txt", ".env"]),
        (["*.txt", "data/week.jsonl"], ["data/a.txt", "deep/data/b.txt", "data/week.jsonl"]),
        (["*"], ["data/a.txt", "deep/data/b.txt", "tool.py"]),
    ],
)
def test_what_include_names_stays_but_no_pattern_brings_a_secret(tmp_path, include, kept):
    names = ["service.py", "tool.py", ".env", "data/a.txt", "deep/data/b.txt", "data/week.jsonl"]
    files = dict.fromkeys(names, "") | {"data/team.txt": '{"okazu_keys": {}}'}
    project, source = tmp_path / "project", tmp_path / "src"
    for folder in (project, source):
        write(folder, files | {"bentofile.yaml": json.dumps({"include": include})})
    write_private(project / "data/week.jsonl", "")
    keep_only(source, project, [project / "service.py"], Bentofile.of(source, project).named)
    assert files_in(source) == {"service.py", "bentofile.yaml", *kept}


@pytest.mark.parametrize(
    "variable",
    [
        "OKAZU_ADMIN_KEY=hunter2",
        "hf_token=hunter2",
        "AWS_SECRET_ACCESS_KEY=/hunter2",
        "AWS_SESSION_TOKEN=hunter2",
        "AZURE_CLIENT_SECRET=hunter2",
        "PGPASSWORD=hunter2",
        "SECRET_KEY_BASE=hunter2",
        "MY_API_KEYS=hunter2",
        "PIP_INDEX_URL=https://hunter2hunter2hunter2@example.invalid/me/",
        "OTEL_EXPORTER_OTLP_HEADERS=authorization=Basic hunter2",
        "OKAZU_STORAGE=sftp://me:hunter2@example.invalid/okazu",
        "CACHE=redis://:hunter2@example.invalid",
        "BLOBS=https://example.invalid/a?sv=1&sig=hunter2",
        'FSSPEC_GCS={"key": "-----BEGIN PRIVATE KEY-----hunter2"}',
    ],
)
def test_a_secret_variable_is_refused_and_not_repeated(variable):
    name, _, value = variable.partition("=")
    with pytest.raises(OkazuError, match=f"envs gives {name} a value") as refused:
        check_variables("envs", [(name, value)])
    assert SECRET not in str(refused.value)


def test_settings_that_are_no_secrets_pass():
    plain = {
        "HF_TOKEN": "",
        "EOS_TOKEN": "</s>",
        "SORT_KEY": "name",
        "OKAZU_MAX_NEW_TOKENS": "99",
        "OKAZU_KEYS_FILE": "/run/keys.json",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "GOOGLE_APPLICATION_CREDENTIALS": "/run/account.json",
        "OKAZU_STORAGE": "abfs://box@account.example.invalid/okazu",
        "OKAZU_CORS_ORIGINS": "https://example.invalid:8443",
    }
    check_variables("envs", plain.items())
    check_install_steps(["--index-url https://me:${WORD}@example.invalid/simple"])
    with pytest.raises(OkazuError, match="stage: build"):
        check_install_steps([f"--index-url https://me:{SECRET}@example.invalid/simple"])


@pytest.mark.suite("slow")
def test_plain_bentoml_build_refuses_a_secret(stub, fake):
    append(stub / "bentofile.yaml", f"envs: [{{name: DATABASE, value: 'pg://me:{SECRET}@db'}}]")
    error = run(stub, BENTOML, "build", status=1, **fake).stderr
    assert "envs gives DATABASE a value" in error and SECRET not in error
