"""Commands in any order, over two projects and their copies, with one store and one storage."""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

import bentoml
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from okazu.errors import OkazuError
from okazu.project.start import ready_to_serve
from okazu.settings import load_settings
from okazu.store import entries
from okazu.store.entries import Store
from okazu.store.lock import Lock
from tests.harness import commands
from tests.harness.evidence import judge
from tests.harness.inprocess import hosting
from tests.harness.projects import declare
from tests.harness.stubs import fake_program, write_adapter, write_model
from tests.harness.training import stub_training, write_records
from tests.project.conftest import commit, git

ANY, FLAG = st.integers(0, 7), st.booleans()
STUB = "source: ./stub.gguf\ndefault: true"


class Team(RuleBasedStateMachine):
    """Weights are known here by their bytes alone."""

    def __init__(self):
        super().__init__()
        self.top, self.patch = Path(tempfile.mkdtemp()).resolve(), pytest.MonkeyPatch()
        self.counter, self.program = itertools.count(1), fake_program(self.top)
        self.storage = {"OKAZU_STORAGE": str(self.top / "storage")}
        self.failed, self.allowed, self.had = set(), set(), set()
        self.patch.setattr(bentoml, "list", list)
        self.move_to("home")
        stub_training(self.patch)
        self.projects = [declare(self.top / name, models_stub=STUB) for name in ("one", "two")]
        for project in self.projects:
            write_model(project / "models/stub.gguf")
            (project / ".gitignore").write_text("llama-server\n")
            self.okazu(project, "prepare")
        self.here = self.projects[0]

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.top)

    def move_to(self, machine):
        (folder := self.top / machine / "models").mkdir(parents=True, exist_ok=True)
        self.patch.setattr(entries, "model_store_folder", lambda: folder)

    def okazu(self, project, *arguments, shared=False, status=0):
        env = {"OKAZU_LLAMA_SERVER": self.program, **(self.storage if shared else {})}
        return commands.okazu(project, *arguments, status=status, **env)

    def attempt(self, *arguments, shared=False):
        """It may be refused, with one message."""
        return self.okazu(self.here, *arguments, shared=shared, status=(0, 1)).exit_code == 0

    def is_declared(self, project=None):
        return ((project or self.here) / "adapters/a.yaml").exists()

    def versions(self, project=None, shared=False):
        if not self.is_declared(project):
            return []
        done = self.okazu(project or self.here, "history", "a", "--json", shared=shared)
        return json.loads(done.stdout)

    def pick(self, index):
        versions = self.versions()
        return versions[-1 - index % len(versions)]

    def key(self, version):
        """Copies and branches are one project, and share its failures."""
        return Lock.of(self.here).project, version["digest"]

    def stored(self):
        return {e.weights.read_bytes() for e in Store.open().versions("a")}

    @initialize()
    def begin(self):
        for project in self.projects:
            self.here = project
            self.add(overwrite=True)
            self.add(overwrite=True)
            commit(self.here)

    @rule(index=ANY)
    def go_to_another_project(self, index):
        self.here = self.projects[index % len(self.projects)]

    @rule(overwrite=FLAG)
    def add(self, overwrite):
        seed = next(self.counter)
        write_adapter(file := self.top / f"run-{self.here.name if overwrite else seed}.gguf", seed)
        self.attempt("add", file, "--name", "a", *["--update"] * self.is_declared())

    @rule(answer=st.integers(0, 1))
    def train(self, answer):
        self.attempt("train", write_records(self.here / "a.csv", answer))

    @precondition(is_declared)
    @rule(index=ANY, passed=FLAG)
    def verify(self, index, passed):
        version = self.pick(index)
        try:
            judge(self.here, f"a@{version['number']}", passed, llama_server=self.program)
        except OkazuError:
            return
        (self.failed.discard if passed else self.failed.add)(self.key(version))

    @precondition(is_declared)
    @rule(index=ANY, is_canary=FLAG, flag=st.sampled_from([False, False, True]), shared=FLAG)
    def promote(self, index, is_canary, flag, shared):
        options = ["--share", "25%"] * is_canary + ["--allow-failed"] * flag
        number = self.pick(index)["number"]
        if self.attempt("promote", f"a@{number}", *options, shared=shared):
            served = {v["number"]: v["served"] for v in self.versions()}
            assert served[number] == (0.25 if is_canary else 1)
        if flag:
            self.allowed |= {self.key(v) for v in self.versions() if v["served"]}

    @precondition(is_declared)
    @rule(shared=FLAG)
    def rollback(self, shared):
        self.attempt("rollback", "a", shared=shared)

    @precondition(is_declared)
    @rule(index=ANY)
    def remove(self, index):
        others = [project for project in self.projects if project != self.here]
        before = [[v["stored"] for v in self.versions(project)] for project in others]
        name, had = f"a@{self.pick(index)['number']}" if index else "a", self.stored()
        digests = {entry.digest for entry in Store.open().versions("a")}
        named = {self.pick(index)["digest"]} if index else digests
        self.attempt("remove", name, "--yes")
        left = {entry.digest for entry in Store.open().versions("a")}
        assert digests - left <= named
        self.had -= had - self.stored()
        self.failed = {key for key in self.failed if key[1] not in digests - left}
        assert before == [[v["stored"] for v in self.versions(project)] for project in others]

    @rule(shared=FLAG)
    def prune(self, shared):
        self.okazu(self.here, "prune", shared=shared)

    @rule()
    def push_and_pull_on_another_machine(self):
        if (here := self.start()) and self.attempt("push", shared=True):
            self.move_to(f"machine-{next(self.counter)}")
            clone = shutil.copytree(self.here, self.top / f"clone-{next(self.counter)}")
            self.okazu(clone, "pull", shared=True)
            there = self.start(clone)
            self.move_to("home")
            assert there in (here, None) if self.failed else there == here

    @precondition(lambda self: len(self.projects) < 4)
    @rule()
    def copy(self):
        self.projects.append(shutil.copytree(self.here, self.top / f"copy-{next(self.counter)}"))
        self.here = self.projects[-1]

    @rule()
    def move(self):
        index = self.projects.index(self.here)
        self.here = self.projects[index] = self.here.rename(self.top / f"to-{next(self.counter)}")

    @rule(branch=st.sampled_from(["main", "other"]))
    def check_out(self, branch):
        commit(self.here)
        is_new = branch not in git(self.here, "branch").stdout
        git(self.here, "checkout", "-q", *["-b"] * is_new, branch)

    @rule(side=st.sampled_from(["ours", "theirs"]))
    def merge(self, side):
        commit(self.here)
        for branch in git(self.here, "branch", "--no-merged").stdout.split():
            git(self.here, "merge", "--no-commit", branch, status=(0, 1))
            for file in git(self.here, "diff", "--name-only", "--diff-filter=U").stdout.split():
                assert not file.startswith("history")
                git(self.here, "checkout", f"--{side}", file, status=(0, 1))
            commit(self.here)

    @precondition(is_declared)
    @rule()
    def ask_a_server_that_follows_the_storage(self):
        if self.start():
            with hosting(self.here, **self.storage, FAKE_PATCHED=1) as server:
                answers = {server.answer("a", "Hi", user=str(n)).split()[0] for n in range(8)}
            said = [v for v in self.versions(shared=True) if v["served"]]
            tags = {tag for v in said for tag in (v["tag"], f"a:{v['digest'][:20]}")}
            if sum(v["served"] for v in said) == 1:  # Or a copy has published its own version.
                assert answers <= tags

    def start(self, project=None):
        """The share of each set of weights, or None if the start is refused."""
        try:
            lock = ready_to_serve(project or self.here, load_settings(llama_server=self.program))
        except OkazuError as error:
            assert "failed `okazu verify`" in str(error) or "okazu pull" in str(error), error
            return None
        if release := lock.models["stub"].adapters.get("a"):
            shares = [1 - (release.share or 0), release.share]
            return {
                v.served.digest: share for v, share in zip(release.traffic, shares, strict=False)
            }
        return {}

    @invariant()
    def no_weights_are_lost_and_history_tells_what_answers_and_none_of_that_has_failed(self):
        files = [*self.top.glob("run-*.gguf"), *self.top.glob("storage/blobs/*")]
        now = self.stored()
        assert self.had - now <= {file.read_bytes() for file in files}
        if (shares := self.start()) is not None:
            said = [version for version in self.versions() if version["served"]]
            assert shares == {version["digest"]: version["served"] for version in said}
            assert not {self.key(version) for version in said} & (self.failed - self.allowed)
        self.had = self.stored()


pytestmark = pytest.mark.suite("slow")
TestTeam = Team.TestCase
TestTeam.settings = settings(
    max_examples=10, stateful_step_count=30, suppress_health_check=list(HealthCheck)
)
