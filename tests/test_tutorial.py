"""Run docs/tutorial.md as a reader would: its commands, as written, in one shell."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.harness.projects import ROOT

NEEDS_DOCKER = "\n## 8. Build the image and start it\n"
STEP = re.compile(r"^```sh\n(.*?)^```\n(?:```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
END_OF_STEP = "\x1e"
# Long enough for a first run, which builds llama.cpp.
LIMIT_SECONDS = 1500


def shows(printed, shown):
    """`...` stands for any text within a line, or, alone on its line, for any lines."""
    lines = [
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in shown.splitlines()
    ]
    return re.fullmatch("".join(lines), printed.strip() + "\n")


def run_in_one_shell(folder, blocks):
    """What each block printed. The first command that fails ends the shell."""
    script = f"printf '{END_OF_STEP}'\n".join(blocks)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    out, errors = folder / "stdout", folder / "stderr"
    with out.open("w") as stdout, errors.open("w") as stderr:
        shell = subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=folder,
            # A store of its own, so that the page's commands find nothing made already.
            env=os.environ | {"PATH": path, "BENTOML_HOME": str(folder / "bentoml")},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        status = shell.wait(LIMIT_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
        print(*(file.read_text() for file in (out, errors, *folder.glob("*/serve.log"))))
    assert status == 0
    return out.read_text().split(END_OF_STEP)


@pytest.mark.suite("engines")
def test_the_tutorials_commands_work_and_print_what_it_shows(tmp_path):
    page, _ = (ROOT / "docs/tutorial.md").read_text().split(NEEDS_DOCKER)
    steps = STEP.findall(page)
    assert sum(bool(part) for step in steps for part in step) == page.count("\n```\n")
    # The page uses the default port. If that is taken, its requests would reach another server.
    socket.create_server(("127.0.0.1", 3000)).close()

    outputs = run_in_one_shell(tmp_path, [commands for commands, _ in steps])

    for (commands, shown), printed in zip(steps, outputs, strict=True):
        assert not shown or shows(printed, shown), f"{commands}printed:\n{printed}\nnot:\n{shown}"
