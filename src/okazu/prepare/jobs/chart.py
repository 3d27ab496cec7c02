"""Draw each variant's quality against its size."""

from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

_LEAST_KL = 1e-4


def draw(points: list[dict[str, Any]], file: str) -> None:
    """A point has `name`, `size`, `kl`, `agreement` and `passed`."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "okazu"})
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for point in points:
        place = point["size"] / 1e6, max(point["kl"], _LEAST_KL)
        style = {"c": "#1b6ca8"} if point["passed"] else {"c": "#c62828", "marker": "X"}
        axes.scatter(*place, s=60, **style)
        label = f"{point['name']}, {point['agreement']:.0%}"
        label += "" if point["passed"] else ", failed"
        axes.annotate(label, place, (7, -3), textcoords="offset points", fontsize=8)
    axes.set(xlabel="size (MB)", ylabel="KL from the unquantized model (lower is better)")
    axes.set(yscale="log", title="Quality against size, with top-token agreement")
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.margins(x=0.25, y=0.1)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=150)
