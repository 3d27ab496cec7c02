"""Which GPUs each model gets, and how much of their memory. A pure function of what is free."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from okazu.host.gpus import Gpu

MOST_OF_A_GPU = 0.9
_PER_PROCESS = 2**30
"""An engine's CUDA context takes this before the engine measures what is free."""


@dataclass(frozen=True)
class Demand:
    size: int
    """The bytes that the model would like, on all its GPUs together."""
    candidates: tuple[Gpu, ...]
    """The GPUs that its engine can use."""
    count: int | None = None
    """None for an engine that spreads over any number, and keeps the rest on the host."""


def usable(gpu: Gpu, engines: int = 1) -> int:
    """The bytes that this many engines may plan with, together."""
    return max(0, min(int(MOST_OF_A_GPU * gpu.memory), gpu.free - engines * _PER_PROCESS))


def place(demands: Mapping[str, Demand]) -> dict[str, tuple[Gpu, ...]]:
    """Each model's GPUs, with `free` set to its own part.

    The largest model chooses first. It takes an unused GPU that holds it, or else the one with the
    most room left. Models that share a GPU divide it by their sizes.
    """
    wanting = {name: each for name, each in demands.items() if each.candidates}
    tenants: dict[Gpu, dict[str, float]] = {}
    for name in sorted(wanting, key=lambda name: -wanting[name].size):
        chosen = _chosen(wanting[name], tenants, alone=len(wanting) == 1)
        for gpu in chosen:
            tenants.setdefault(gpu, {})[name] = max(wanting[name].size, 1) / len(chosen)

    def part(name: str, gpu: Gpu) -> Gpu:
        sizes = tenants[gpu]
        return replace(gpu, free=int(usable(gpu, len(sizes)) * (sizes[name] / sum(sizes.values()))))

    return {
        name: tuple(part(name, gpu) for gpu in each.candidates if name in tenants.get(gpu, ()))
        for name, each in demands.items()
    }


def _chosen(
    demand: Demand, tenants: Mapping[Gpu, Mapping[str, float]], *, alone: bool
) -> Sequence[Gpu]:
    def room(gpu: Gpu) -> float:
        others = tenants.get(gpu, {})
        return usable(gpu, len(others) + 1) - sum(others.values())

    def merit(gpu: Gpu) -> tuple[bool, float]:
        return gpu not in tenants and room(gpu) >= demand.size / (demand.count or 1), room(gpu)

    ranked = sorted(demand.candidates, key=merit, reverse=True)
    if demand.count or alone:
        return ranked[: demand.count]
    enough = (n for n in range(1, len(ranked)) if sum(map(room, ranked[:n])) >= demand.size)
    return ranked[: next(enough, None)]
