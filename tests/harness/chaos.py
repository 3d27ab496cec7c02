"""Random requests and faults against a real `okazu serve` that follows shared storage.

The caller gives a project whose adapter `cron` has several versions, and a way to tell their
answers apart. `run` returns what it did, and raises at the first broken promise.
"""

import json
import random
import resource
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

from okazu.cli.versions import history_in
from okazu.store.contents import check_digests
from okazu.store.entries import Store
from tests.harness import commands
from tests.harness.processes import serving, until
from tests.harness.projects import CRON_PROMPT

PROPER = {"engine_stopped", "queue_full", "queue_timeout", "model_not_found"}
UNLIMITED = resource.RLIM_INFINITY


def ask(server, draw, numbers, is_from):
    name = draw.choice(["cron", "cron", f"cron@{draw.choice(numbers)}"])
    body = {"model": name, "messages": [{"role": "user", "content": CRON_PROMPT}]}
    body |= {"temperature": 0, "max_tokens": 12, "stream": draw.random() < 0.5}
    url = f"{server.url}/v1/chat/completions"
    with httpx.stream("POST", url, json=body, timeout=120, verify=False) as reply:
        if body["stream"] and draw.random() < 0.3:
            return "disconnect"
        lines = [line.removeprefix("data: ") for line in reply.iter_lines() if line]
    parts = [json.loads(line) for line in lines if line != "[DONE]"]
    if "error" in parts[-1]:
        assert parts[-1]["error"]["code"] in PROPER, parts[-1]
        return parts[-1]["error"]["code"]
    choices = [part["choices"][0] for part in parts]
    assert choices[-1]["finish_reason"] and (lines[-1] == "[DONE]") == body["stream"], lines
    text = "".join(
        (each.get("delta") or each.get("message", {})).get("content") or "" for each in choices
    )
    [version] = {part["system_fingerprint"] for part in parts}
    assert name in ("cron", version) and is_from(int(version[5:]), text), (
        version,
        text,
    )
    return "answer"


def run(project, replica, seconds, is_from, *, seed=0, pause=0.1, **env):
    """`replica` is the project as it was at its first version. It has a store of its own."""
    storage, away, home = (replica.parent / name for name in ("storage", "away", "replica-home"))
    env |= {"OKAZU_STORAGE": storage}
    numbers = [each.number for each in history_in(project, "cron").in_order()]
    own = {"BENTOML_HOME": home, "OKAZU_CAPTURE": home / "captured", "OKAZU_CAPTURE_MB": 1}
    draw, done, counts, memory = random.Random(seed), threading.Event(), Counter(), []
    storage.mkdir()

    def promote():
        number = draw.choice(numbers)
        history = history_in(project, "cron")
        is_canary = history.get(number).id != history.traffic.stable and draw.random() < 0.4
        if not away.exists():
            commands.okazu(
                project, "promote", f"cron@{number}", *["--share", "50%"] * is_canary, **env
            )

    def kill_the_engine():
        with suppress(StopIteration, psutil.NoSuchProcess):
            if draw.random() < 0.3:
                server.engine().kill()

    def fill_or_free_the_disk():
        """Past this size, the system refuses every write to a file."""
        server.worker().rlimit(
            resource.RLIMIT_FSIZE, (draw.choice([64, UNLIMITED, UNLIMITED]), UNLIMITED)
        )

    def move_the_storage():
        if away.exists():
            shutil.rmtree(storage, ignore_errors=True)
            away.rename(storage)
        elif draw.random() < 0.5:
            storage.rename(away)

    def user(number):
        own_draw = random.Random(f"{seed} {number}")
        try:
            while not done.is_set():
                counts[ask(server, own_draw, numbers, is_from)] += 1
        finally:
            done.set()

    with serving(replica, **env, **own) as server, ThreadPoolExecutor() as pool:
        users, end = [pool.submit(user, number) for number in range(4)], time.monotonic() + seconds
        try:
            while time.monotonic() < end and not done.wait(draw.uniform(0, 2 * pause)):
                fault = draw.choice(
                    [promote, kill_the_engine, fill_or_free_the_disk, move_the_storage]
                )
                fault()
                memory.append(server.worker().memory_info().rss)
        finally:
            done.set()
            server.worker().rlimit(resource.RLIMIT_FSIZE, (UNLIMITED, UNLIMITED))
        for each in users:
            each.result()
        if away.exists():
            move_the_storage()
        commands.okazu(project, "promote", f"cron@{numbers[-1]}", **env)
        until(server.ready, 60)
        until(lambda: server.ask("cron", "Hi").system_fingerprint == f"cron@{numbers[-1]}", 60)
        counts["restarts"] = int(server.metric("okazu_restarts_total"))
    for folder in (home / "models", home / "okazu/followed/models"):
        check_digests(Store(folder).everything(), "")
    return counts, memory
