"""Run the real jobs under torch_faults.py."""

import json
import shlex
from pathlib import Path


class Faults:
    def __init__(self, folder, python):
        self._folder, self.python = folder, folder / "python"
        command = shlex.join(map(str, [python, "-P", Path(__file__).with_name("torch_faults.py")]))
        self.python.write_text(f'#!/bin/sh\nexec {command} {shlex.quote(str(folder))} "$@"\n')
        self.python.chmod(0o755)
        self.set()

    def set(self, **faults):
        """It forgets what has happened so far."""
        (self._folder / "faults.json").write_text(json.dumps(faults))
        (self._folder / "events.jsonl").write_text("")

    def seen(self, kind):
        events = map(json.loads, (self._folder / "events.jsonl").read_text().splitlines())
        return [value for each, value in events if each == kind]
