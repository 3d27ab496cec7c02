"""Embed 1,000 sentences: `.venv/bin/python benchmarks/embedding.py`.

okazu, the very llama-server that it runs, and sentence-transformers take turns on the same texts.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx
import servers
from ratios import is_met

from okazu.engines import transformers
from okazu.engines.installs.environments import training_python
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from okazu.store.entries import Store
from okazu.store.lock import Lock
from okazu.verify.subjects import DEFAULT_TEXT

COUNT, ROUNDS = 1000, 3
SENTENCES = re.split(r"(?<=[.!?])\s+", " ".join(DEFAULT_TEXT.read_text().split()))
TEXTS = [f"{index}. {SENTENCES[index % len(SENTENCES)]}" for index in range(COUNT)]
REFERENCE = """
import sys, time
from sentence_transformers import SentenceTransformer
model, texts = SentenceTransformer(sys.argv[1]), sys.stdin.read().splitlines()
model.encode(texts[:100])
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
        folder = Store.open().get(Lock.of(project).models["llamacpp"].root.tag).path
        command = [training_python(load_settings(), Hardware.detect()), "-c", REFERENCE, folder]
        reference = partial(subprocess.check_output, command, env=transformers.ENV, text=True)
        seconds(ours)
        rounds = [
            [
                COUNT / s
                for s in (seconds(bare), seconds(ours), float(reference(input="\n".join(TEXTS))))
            ]
            for _ in range(ROUNDS)
        ]
engine, okazu, library = zip(*rounds, strict=True)
met = [
    is_met("against its llama-server, sentences/s", okazu, engine, 0.9),
    is_met("against sentence-transformers, sentences/s", okazu, library, 1),
]
sys.exit(not all(met))
