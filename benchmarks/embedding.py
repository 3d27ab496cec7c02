"""Embed 1,000 sentences: `.venv/bin/python benchmarks/embedding.py`.

okazu, the very llama-server that it runs, and sentence-transformers take turns on the same texts.
"""

import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx
import servers

from okazu.engines import transformers
from okazu.engines.installs.environments import training_python
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from okazu.store.entries import Store
from okazu.store.lock import Lock
from okazu.verify.subjects import DEFAULT_TEXT

COUNT, ROUNDS = 1000, 5
SENTENCES = re.split(r"(?<=[.!?])\s+", " ".join(DEFAULT_TEXT.read_text().split()))
TEXTS = [f"{index}. {SENTENCES[index % len(SENTENCES)]}" for index in range(COUNT)]
REFERENCE = """
import sys, time
from sentence_transformers import SentenceTransformer
model, texts = SentenceTransformer(sys.argv[1]), sys.stdin.read().splitlines()
for _ in range(2):
    began = time.perf_counter()
    model.encode(texts)
print(time.perf_counter() - began)
"""


def seconds(client):
    began = time.perf_counter()
    reply = client.post("/v1/embeddings", json={"input": TEXTS, "encoding_format": "base64"})
    assert len(reply.json()["data"]) == COUNT
    return time.perf_counter() - began


with tempfile.TemporaryDirectory() as name:
    project = Path(name)
    shutil.copy(servers.ROOT / "service.py", project)
    (project / "models").mkdir()
    (project / "models/llamacpp.yaml").write_text("source: sentence-transformers/all-MiniLM-L6-v2")
    with servers.okazu(project) as server:
        socket = servers.engine_within(server, project, "llamacpp").target.socket
        ours = httpx.Client(base_url=server.root, timeout=None)
        bare = httpx.Client(
            base_url="http://engine", transport=httpx.HTTPTransport(uds=socket), timeout=None
        )
        seconds(ours)
        pairs = [(seconds(ours), seconds(bare)) for _ in range(ROUNDS)]
    folder = Store.open().get(Lock.of(project).models["llamacpp"].root.tag).path
    python = training_python(load_settings(), Hardware.detect())
    reference = subprocess.run(
        [python, "-c", REFERENCE, folder],
        input="\n".join(TEXTS),
        env=transformers.ENV,
        text=True,
        stdout=subprocess.PIPE,
        check=True,
    )
for title, times in zip(("okazu", "llama-server"), zip(*pairs, strict=True), strict=True):
    print(f"{title}: {COUNT / median(times):.0f} sentences/s")
print(f"sentence-transformers: {COUNT / float(reference.stdout):.0f} sentences/s")
ratios = sorted(theirs / own for own, theirs in pairs)
print(f"okazu over llama-server: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
