"""Codex CLI and Claude Code themselves, set up as the docs say, with no network but loopback."""

import json
import os
import shlex
import sys

import pytest

from tests.clients.conftest import examples
from tests.engines.test_families import REASONING
from tests.harness.processes import run
from tests.harness.projects import ROOT, append
from tests.harness.stubs import stub_project
from tests.harness.tools import node_modules

pytestmark = pytest.mark.suite("slow")

PROGRAMS = ("@openai/codex@0.177.3", "@anthropic-ai/claude-code@2.1.358")
NOTE = "The key is under the mat."
CODEX = "exec codex exec --skip-git-repo-check"
CODEX += " -c check_for_update_on_startup=false -c analytics.enabled=false"
CLAUDE = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 exec claude -p"


def script(program, start, *calls):
    """The docs' lines, with the last one run on a prompt that scripts the fake engine."""
    [code] = (code for _, code in examples("api.md") if f"\n{program}" in code)
    setup, _, flags = code.replace("MODEL_NAME", "stub").rpartition(f"\n{program}")
    prompt = "".join(f"\nCALL {name} {json.dumps(arguments)}" for name, arguments in calls)
    return f"OKAZU_API_KEY=made-up\n{setup}\n{start} {flags.strip()} {shlex.quote(f'Go.{prompt}')}"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    project = stub_project(tmp_path_factory.mktemp("agents"))
    append(project / "models/stub.yaml", f"chat_template: {json.dumps(REASONING)}")
    (project / "work").mkdir()
    (note := project / "work/note.txt").write_text(NOTE)
    scripts = {
        "codex": script(
            "codex", CODEX, ("exec_command", {"cmd": "cat note.txt"}), ("goals__get_goal", {})
        ),
        "claude": script(
            "claude",
            CLAUDE,
            ("Read", {"file_path": str(note)}),
            ("ToolSearch", {"query": "select:CronList", "max_results": 1}),
            ("CronList", {}),
        ),
    }
    path = f"{node_modules(*PROGRAMS)}/node_modules/.bin:{os.environ['PATH']}"
    command = ["unshare", "-rn", sys.executable, "-m", "tests.harness.agents", project]
    return json.loads(run(ROOT, *command, stdin=json.dumps(scripts), PATH=path).stdout)


def test_codex_runs_a_command_and_a_tool_from_a_namespace(outcomes):
    done = outcomes["codex"]
    assert (done["status"], done["posts"]) == (0, [200] * 3), done
    assert NOTE in done["answer"] and '"goal":null' in done["answer"], done


def test_claude_code_reads_a_file_and_finds_and_calls_a_deferred_tool(outcomes):
    done = outcomes["claude"]
    # After a 400 it would try again with fewer fields, so the answer alone proves too little.
    assert (done["status"], done["posts"]) == (0, [200] * 4), done
    assert NOTE in done["answer"] and "No scheduled jobs" in done["answer"], done
