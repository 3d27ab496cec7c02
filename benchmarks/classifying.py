"""Ten intents, learnt from 300 records: `.venv/bin/python benchmarks/classifying.py [SIZE]`.

okazu trains with its defaults, and with --no-head. MiniLM with a logistic regression learns from
the same records. It exits with 1 if the default misses a goal.

The data is BANKING77, by Casanueva, Temcinas, Gerz, Henderson and Vulic of PolyAI ("Efficient
Intent Detection with Dual Sentence Encoders", 2020), under CC BY 4.0.
"""

import argparse
import csv
import hashlib
import json
import random
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

import httpx
import servers
from mixing import random_lora
from ratios import is_met

from okazu.engines.installs.environments import training_python
from okazu.host.hardware import Hardware
from okazu.project.labelling import HEAD_TEMPLATE
from okazu.settings import load_settings

SOURCE = (
    "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/"
    "57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data"
)
DIGESTS = {
    "train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
    "test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
}
# The head for 77 labels is only timed.
FLAGS = {"head-10": [], "written-10": ["--no-head"], "head-77": ["--epochs", "0.2"]}
ROUNDS, TIMED, BINS = 3, 60, 10


def intents(name, folder):
    """The texts of each, in the file's order."""
    content = (folder / name).read_bytes() if folder else httpx.get(f"{SOURCE}/{name}").content
    if hashlib.sha256(content).hexdigest() != DIGESTS[name]:
        sys.exit(f"That is not the {name} of {SOURCE}.")
    texts = defaultdict(list)
    for row in csv.DictReader(content.decode().splitlines(keepends=True)):
        texts[row["category"]].append(row["text"].strip())
    return texts


def sample(texts, labels, each):
    draw = random.Random(0).sample
    return [(text, label) for label in labels for text in draw(texts[label], each)]


def prepared(size, sets, names):
    """The project is kept, so that a second run trains nothing."""
    project = load_settings().home / f"benchmark-classifying-{size}"
    (project / "models").mkdir(parents=True, exist_ok=True)
    shutil.copy(servers.ROOT / "service.py", project)
    (project / "models/base.yaml").write_text(f"source: HuggingFaceTB/SmolLM2-{size}-Instruct")
    (project / "models/llamacpp.yaml").write_text("base: base\nquantize: q8_0\ndefault: true")
    for count, records in sets.items():
        with (project / f"{count}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *records])
    for name in names:
        if not (project / f"adapters/{name}.yaml").exists():
            command = ["train", f"{name[-2:]}.csv", "--name", name, *FLAGS[name]]
            subprocess.run([sys.executable, "-m", "okazu", *command], cwd=project, check=True)
    plain = f"base: base\nsource: {random_lora(size)}\ndrafts: off"  # To time a first token on.
    (project / "adapters/plain.yaml").write_text(plain)
    return project


def quality(cases):
    """Accuracy, the AUROC of the probability at spotting errors, and the calibration error."""
    right, wrong = ([p for p, is_right in cases if is_right == side] for side in (True, False))
    bins = defaultdict(float)
    for probability, is_right in cases:
        bins[min(int(probability * BINS), BINS - 1)] += probability - is_right
    auroc = fmean((a > b) + (a == b) / 2 for a in right for b in wrong)
    return len(right) / len(cases), auroc, sum(map(abs, bins.values())) / len(cases)


def classified(client, name, records):
    for text, label in records:
        [found] = client.post("/classify", json={"model": name, "input": text}).json()["data"]
        yield max(found["probs"]), found["label"] == label


def seconds(client, route, bodies):
    def one(body):
        began = time.perf_counter()
        client.post(route, json=body).raise_for_status()
        return time.perf_counter() - began

    return median(map(one, bodies))


def timed(client, texts, names):
    """A first token is timed on the very prompt that the classifier reads."""
    first = {"model": "plain", "max_tokens": 1, "temperature": 0}
    loads = {name: ("/classify", [{"model": name, "input": t} for t in texts]) for name in names}
    loads["head"] = (
        "/v1/completions",
        [first | {"prompt": HEAD_TEMPLATE.format(prompt=text)} for text in texts],
    )
    loads["written"] = (
        "/v1/chat/completions",
        [first | {"messages": [{"role": "user", "content": text}]} for text in texts],
    )
    return {name: 1000 * seconds(client, *load) for name, load in loads.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="135M", choices=["135M", "360M", "1.7B"])
    parser.add_argument("--data", type=Path, help="a folder with train.csv and test.csv")
    parser.add_argument("--only-default", action="store_true", help="train one adapter, not three")
    options = parser.parse_args()
    train, test = (intents(name, options.data) for name in DIGESTS)
    ten = list(train)[::8]
    sets, tested = {10: sample(train, ten, 30), 77: sample(train, train, 4)}, sample(test, ten, 40)
    names = list(FLAGS)[: 1 if options.only_default else None]
    project, kinds = prepared(options.size, sets, names), ["head", "written"][: len(names)]
    texts = random.Random(0).sample([text for text, _ in tested], ROUNDS * TIMED)
    with servers.okazu(project) as server, httpx.Client(base_url=server.root) as client:
        rows = {kind: quality(list(classified(client, f"{kind}-10", tested))) for kind in kinds}
        rounds = [timed(client, texts[number::ROUNDS], names) for number in range(ROUNDS)]
    times = {name: [each[name] for each in rounds] for name in rounds[0]}
    rows = {kind: (*row, median(times[f"{kind}-10"])) for kind, row in rows.items()}
    command = [training_python(load_settings(), Hardware.detect()), servers.PEERS / "minilm.py"]
    peer = json.loads(
        subprocess.check_output(command, input=json.dumps([sets[10], tested]), text=True)
    )
    rows["MiniLM"] = (*quality(peer["cases"]), 1000 * peer["seconds"])

    print("| classifier | accuracy | AUROC | calibration error | latency |\n" + "|---" * 5 + "|")
    for name, row in rows.items():
        print("| {} | {:.1%} | {:.3f} | {:.3f} | {:.1f} ms |".format(name, *row))
    met = [rows["head"][0] >= rows["MiniLM"][0] - 0.02 - 1e-9, rows["head"][1] >= 0.9]
    for ours, theirs, what, goal in (
        ("head-10", "head", "a first token", 1.3),
        ("written-10", "written", "a first token", 1.3),
        ("head-77", "head-10", "10 labels", 1.5),
    )[: len(names)]:
        title = f"{ours} against {what}, ms"
        is_quick = is_met(title, times[ours], times[theirs], goal, at_most=True)
        met.append(is_quick or ours == "written-10")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
