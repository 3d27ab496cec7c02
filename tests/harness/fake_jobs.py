"""Stands in for the Python of the jobs' environments, by `plan.json` in the folder FAKE_JOBS.

It answers the jobs that import a model. It notes how each other job was started, and then does the
next of the plan's `outcomes`, or else refuses.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

folder = Path(os.environ["FAKE_JOBS"])
_, _, _, descriptor, *hidden = sys.argv
channel = socket.socket(fileno=int(descriptor))
for line in channel.makefile():
    job, given = json.loads(line)
    plan, reply = json.loads((folder / "plan.json").read_text()), {"result": None}
    if job == "checkpoints.describe":
        reply["result"] = plan["facts"]
    elif job == "vocabulary.write":
        Path(given["target"], "tokenizer_config.json").write_text("{}")
    elif job != "checkpoints.check_weights":
        runs = json.loads((folder / "runs.json").read_text())
        run = {"job": job, "devices": os.environ.get("CUDA_VISIBLE_DEVICES"), "hidden": hidden}
        (folder / "runs.json").write_text(json.dumps([*runs, given | run]))
        outcome = next(iter(plan["outcomes"][len(runs) :]), None)
        if outcome == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif not outcome:
            reply = {"refusal": "the stand-in goes no further."}
        elif outcome != "overflow":
            sys.exit(outcome)
    channel.sendall(json.dumps(reply).encode() + b"\n")
