"""Which GPUs a job gets. It never takes what a server has left of its own."""

from collections.abc import Sequence

from okazu.host.gpus import Gpu
from okazu.host.placement import usable
from okazu.prepare.context import Context
from okazu.prepare.job_runner import Tools

_LEAST_FREE = 0.5
"""A GPU with a smaller share of its memory free is busy. One that draws a desktop has more."""


def room(gpus: Sequence[Gpu]) -> int:
    return sum(map(usable, gpus))


def place_job(context: Context, tools: Tools, wanted: int, least: int = 0) -> tuple[Gpu, ...]:
    """The fewest GPUs that are not busy and hold `wanted` bytes, or else all that are not busy.

    None, which means the CPU, if together they do not hold the `least`.
    """
    gpus = context.jobs.gpus(tools)
    idle = [gpu for gpu in gpus if gpu.free >= _LEAST_FREE * gpu.memory]
    if gpus and not idle:
        context.warn(
            "another program is using every GPU, so this work runs on the CPU, which is slower. "
            "To use a GPU, stop that program, and run this command again."
        )
    idle.sort(key=usable, reverse=True)
    enough = (count for count in range(1, len(idle)) if room(idle[:count]) >= wanted)
    return tuple(idle[: next(enough, None)]) if room(idle) >= least else ()
