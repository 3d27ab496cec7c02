"""`drawing.py PLOT CSV...`: overlay runs. It runs as a script, where matplotlib is."""

import csv
import sys
from pathlib import Path

from matplotlib.figure import Figure

_PANELS = {
    "tokens_per_s": "tokens/s in all",
    "request_tokens_per_s_p50": "tokens/s of one request, median",
    "ttft_s_p95": "seconds to the first token, p95",
    "latency_s_p95": "seconds to the end, p95",
}


def main(target: str, *files: str) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels = dict(zip(_PANELS, figure.subplots(2, 2).flat, strict=True))
    kinds, steps = set(), set()
    for file in files:
        with Path(file).open(encoding="utf-8-sig", errors="replace", newline="") as lines:
            rows = [row for row in csv.DictReader(lines) if all(map(row.get, _PANELS))]
        levels = [float(row["rate"] or row["concurrency"]) for row in rows]
        kinds |= {"requests a second" if row["rate"] else "concurrency" for row in rows}
        steps |= set(levels)
        for column, axes in panels.items() if rows else ():
            axes.plot(levels, [float(row[column]) for row in rows], "o-", label=Path(file).stem)
    for column, axes in panels.items():
        axes.set(
            title=_PANELS[column], xlabel=", or ".join(sorted(kinds)), xscale="log", ylim=(0, None)
        )
        axes.set_xticks(sorted(steps), [f"{step:g}" for step in sorted(steps)])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels["tokens_per_s"].legend()
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
