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
    for point in sorted(points, key=lambda point: -point["kl"]):
        label = f"{point['name']}, {point['agreement']:.0%}" + ", failed" * (not point["passed"])
        place = point["size"] / 1e6, max(point["kl"], _LEAST_KL)
        axes.scatter(*place, s=70, marker="o" if point["passed"] else "X", label=label)
    figure.legend(loc="outside right upper", title="top-token agreement", frameon=False)
    axes.set(xlabel="size (MB)", ylabel="KL from the unquantized model (lower is better)")
    axes.set(yscale="log", title="Quality against size")
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.margins(0.1)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=150)
