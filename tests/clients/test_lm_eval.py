"""lm-evaluation-harness scores an adapter through okazu as it does through transformers."""

import json

import pytest

from okazu.engines.installs.environments import tools_python
from okazu.host.child import OFFLINE
from okazu.settings import load_settings
from tests.harness.inprocess import really_hosting
from tests.harness.processes import run
from tests.harness.projects import ROOT, append
from tests.harness.tools import environment

pytestmark = pytest.mark.suite("lm-eval")
TASK = """\
task: cron
dataset_path: json
dataset_kwargs: {{data_files: {{test: {file}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{{{question}}}}:"
doc_to_choice: choices
doc_to_target: 0
metric_list: [{{metric: acc}}]
"""


def evaluated(folder, kind, arguments):
    out = folder / kind
    # It takes PyTorch and PEFT from the environment that `verify` has.
    [packages] = tools_python(load_settings()).parents[1].glob("lib/*/site-packages")
    harness = environment("lm-eval[api]==0.4.13") / "lm_eval"
    command = [harness, "--model", kind, "--model_args", arguments, "--tasks", "cron"]
    command += ["--include_path", folder, "--log_samples", "--output_path", out, "--device", "cpu"]
    run(
        folder,
        *command,
        "--batch_size",
        4,
        **OFFLINE,
        PYTHONPATH=packages,
        HF_DATASETS_CACHE=folder / "cache",
    )
    [results], [samples] = out.rglob("results_*.json"), out.rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    logprobs = [float(each[0]) for row in rows for each in row["filtered_resps"]]
    return json.loads(results.read_text())["results"]["cron"]["acc,none"], logprobs


def test_the_score_and_each_likelihood_are_the_same(project, entries, tmp_path):
    lines = (ROOT / "adapters/cron-held-out.jsonl").read_text().splitlines()[:16]
    pairs = [[turn["content"] for turn in json.loads(line)["messages"]] for line in lines]
    rows = [
        {"question": question, "choices": [answer, pairs[index - 1][1], pairs[index - 2][1]]}
        for index, (question, answer) in enumerate(pairs)
    ]
    (file := tmp_path / "cron.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "cron.yaml").write_text(TASK.format(file=file))
    base = entries["smollm2"]
    own = f"pretrained={base},peft={ROOT / 'adapters/cron'},dtype=float32"
    expected, likelihoods = evaluated(tmp_path, "hf", own)
    append(project / "models/smollm2.yaml", "dtype: float32")
    with really_hosting(project, "smollm2") as server:
        through = f"model=cron,base_url={server.url}/v1/completions,tokenizer={base}"
        score, found = evaluated(tmp_path, "local-completions", through)
    print(f"{score:.3f} through okazu, and {expected:.3f} through transformers")
    assert score == expected and found == pytest.approx(likelihoods, abs=0.01)
