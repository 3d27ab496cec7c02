"""Run scripts in turn. A line in has one's command and input, and a line out has its output."""

import io
import json
import os
import runpy
import sys
import tempfile
from contextlib import chdir, redirect_stdout

# Libraries write to the descriptor too.
lines, replies = sys.stdin, os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in lines:
    sys.argv, given = json.loads(line)
    sys.stdin = io.StringIO(given)
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(printed):
        runpy.run_path(sys.argv[0], run_name="__main__")
    print(json.dumps(printed.getvalue()), file=replies, flush=True)
