"""The table of every format: `.venv/bin/python benchmarks/formats.py [CHART.svg]`.

It quantizes SmolLM2-135M each way, and prints what `okazu verify` measures. It takes about 35
minutes on two cores.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FORMATS = ("q8_0", "q4_k_m", "q4_0", "gptq-8bit", "gptq-4bit", "w8a8", "bnb-int8", "bnb-nf4")


def verify_all(project, options):
    shutil.copytree(ROOT / "adapters", project / "adapters")
    (project / "models").mkdir()
    shutil.copy(ROOT / "models/smollm2.yaml", project / "models")
    for name in FORMATS:
        (project / f"models/{name}.yaml").write_text(f"base: smollm2\nquantize: {name}\n")
    command = [sys.executable, "-m", "okazu", "verify", "--json", *options]
    done = subprocess.run(command, cwd=project, stdout=subprocess.PIPE, check=False)
    return {proof["name"]: proof for proof in json.loads(done.stdout or sys.exit(1))}


def main():
    options = ["--chart", Path(sys.argv[1]).resolve()] if sys.argv[1:] else []
    with tempfile.TemporaryDirectory() as folder:
        proofs = verify_all(Path(folder), options)
    print("| format | engine | MB | KL | top token | tokens/s | `support` | `cron` |")
    print("|---" * 8 + "|")
    for name in ("smollm2", *FORMATS):
        figures = proofs[name]["figures"]
        cells = [name.replace("smollm2", "unquantized"), proofs[name]["engine"]]
        cells += [f"{figures['size'] / 1e6:.0f}", f"{figures['kl']:.4f}"]
        cells += [f"{figures['agreement']:.0%}", f"{figures['tokens_per_second']:.0f}"]
        for adapter in ("support", "cron"):
            cells.append(f"{proofs[f'{name}:{adapter}']['figures']['pass_rate']:.0%}")
        print(f"| {' | '.join(cells)} |")
    failed = [name for name, proof in proofs.items() if not proof["passed"]]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
