"""Write RELEASE.tar.xz: what that release stores, on stub weights.

    python -m tests.stored.make b32cf4c

The release's own commands write every file, under /stored, so that no other path is recorded.
It needs git's history, and leave to write there.
"""

import shutil
import sys
import tarfile
from functools import partial
from pathlib import Path

from tests.harness.processes import BENTOML, okazu, run, serving, until
from tests.harness.projects import ROOT
from tests.harness.stubs import fake_program, stub_project, write_adapter

TOP = Path("/stored")
# `verify` needs real weights, so the release's own function stores this outcome.
EVIDENCE = """
import sys, pathlib
from okazu.catalog.project import Catalog
try:
    from okazu.prepare.context import open_context
    from okazu.verify.subjects import subject_of
except ImportError:  # Their names in the first release
    from okazu.prepare.verify.subjects import subject_of
    from okazu.prepare.workspace import open_workspace as open_context
from okazu.settings import load_settings
from okazu.store.evidence import Check, Evidence, save_evidence
from okazu.store.lock import Lock
here = pathlib.Path.cwd()
catalog, locked = Catalog.load(here), Lock.of(here).models["stub"]
used = locked.adapters["cron"]
check = Check(name="examples", passed=sys.argv[1] == "pass", finding="")
facts = dict(engine="llamacpp", engine_version="1", figures={}, samples=[], checks=[check])
with open_context(here, load_settings()) as context:
    adapter = catalog.adapters["cron"]
    adapter = (adapter, used) if hasattr(used, "number") else adapter
    subject = subject_of(catalog, catalog.models["stub"], locked, adapter, context)
    evidence = Evidence(model="stub", adapter="cron", **facts)
    save_evidence(context.store, subject, evidence, context.store.get(used.served))
"""


def main(release):
    (code := TOP / "code").mkdir(parents=True)
    run(ROOT, "git", "archive", "--output", code / "tree.tar", release)
    run(code, "tar", "-xf", "tree.tar")
    env = {"PYTHONPATH": code / "src", "BENTOML_HOME": TOP / "home", "OKAZU_ENGINE": "llamacpp"}
    env |= {"OKAZU_LLAMA_SERVER": fake_program(code), "FAKE_PATCHED": 1}
    project = stub_project(TOP / "project")
    do, judge = (
        partial(okazu, project, **env),
        partial(run, project, sys.executable, "-c", EVIDENCE, **env),
    )
    do("prepare", "stub")
    if release != "0c26ee7":
        judge("fail")
        shutil.copytree(project, TOP / "replica")
        write_adapter(project / "run.gguf", seed=2)
        do("add", "run.gguf", "--name", "cron", "--update")
    judge("pass")
    if release != "0c26ee7":
        with_versions(do, project, env)
    do("build", "--version", "1")
    for name in ("okazu.lock", "okazu.bento.json"):
        (TOP / "bento").mkdir(exist_ok=True)
        shutil.copy(TOP / "home/bentos/okazu/1/src" / name, TOP / "bento")
    for folder in (
        "code",
        "home/bentos",
        "home/okazu/starts",
        "home/okazu/digests",
        "replica-home/okazu/starts",
        "replica-home/okazu/digests",
    ):
        shutil.rmtree(TOP / folder, ignore_errors=True)
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz"), "w:xz") as archive:
        archive.add(TOP, ".", filter=lambda each: None if "__pycache__" in each.name else each)
    shutil.rmtree(TOP)


def with_versions(do, project, env):
    """`cron` serves 2, with 3 as its canary, and `support` is withdrawn in shared storage."""
    shared = {"OKAZU_STORAGE": TOP / "storage", "OKAZU_KEYS_FILE": TOP / "keys.json"}
    do("promote", "cron@2")
    write_adapter(project / "run.gguf", seed=3)
    do("add", "run.gguf", "--name", "cron", "--update")
    do("promote", "cron@3", "--share", "25%", **shared)
    do("live", "remove", "support", **shared)
    do("push", **shared)
    (TOP / "key").write_text(do("keys", "add", "team", **shared).stdout.strip())
    own = {
        "BENTOML_HOME": TOP / "replica-home",
        "OKAZU_CAPTURE": TOP / "captured",
        "OKAZU_STORAGE": TOP / "storage",
    }
    with serving(TOP / "replica", program=BENTOML, **env | own) as server:
        reply = server.ask("cron@2", "Hi")
        server.post("/v1/feedback", id=reply.id, correction="Hello")
        until(lambda: len(list(TOP.glob("captured/*"))) == 2)


if __name__ == "__main__":
    main(sys.argv[1])
