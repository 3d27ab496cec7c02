"""Run the training job where it fits, in a precision that the hardware has and the model bears."""

from typing import Any

from okazu.catalog.sections import Training
from okazu.engines.sizing import GIB, size_on_gpu
from okazu.errors import OkazuError
from okazu.host.child import Killed
from okazu.host.gpus import Gpu
from okazu.host.toolchain import have_bfloat16
from okazu.prepare.context import Context
from okazu.prepare.job_placement import place_job, room
from okazu.progress import note, size_text
from okazu.store.entries import Entry

_WORKING_ROOM = 4 * GIB
"""Beside the weights. With less, the job only takes a batch in more parts."""
_FIX = "Correct the cause above, and run it again. It goes on from its last checkpoint."


def run_training(
    description: str, root: Entry, how: Training, context: Context, **arguments: Any
) -> dict[str, Any]:
    """After a failure that it can get round, the job goes on from its last checkpoint."""
    smaller = "use a smaller base" if how.qlora else "set `qlora: true`"
    memory_fix = (
        f"Even one record at a time does not fit. Shorten the longest records, {smaller}, or stop "
        "what else uses the memory."
    )
    widened = one_at_a_time = False
    while True:
        gpus, dtype = _placed(root, how, context, widened=widened)
        try:
            result: dict[str, Any] | None = context.jobs.run(
                description,
                "training.train",
                tools="training",
                gpus=gpus,
                fix=memory_fix if one_at_a_time else _FIX,
                memory_fix=memory_fix,
                dtype=dtype,
                one_at_a_time=one_at_a_time,
                **arguments,
            )
        except Killed:  # The host's memory runs out with no error that the job could catch.
            if one_at_a_time:
                raise
            note("The training was killed, as when memory runs out. It goes on in smaller parts.")
            one_at_a_time = True
            continue
        if result:
            return result
        if dtype != "float16":
            raise OkazuError("its loss is no longer a number. Lower learning_rate.")
        note("This model overflows in float16, so the training goes on in float32.")
        widened = True


def _placed(
    root: Entry, how: Training, context: Context, *, widened: bool
) -> tuple[tuple[Gpu, ...], str]:
    """Its GPUs and its type. Weights that cannot fit are refused here, before any install."""
    size = _weights_size(root, how, "float32" if widened else "auto")
    gpus = place_job(context, "training", size + _WORKING_ROOM)
    if gpus and size > room(gpus):
        raise OkazuError(
            f"the base's weights need {size_text(size)}, but the GPUs that are not busy have room "
            f"for {size_text(room(gpus))}. Use a smaller base or a larger GPU"
            + ("." if how.qlora else ", or set `qlora: true`.")
        )
    if gpus and not widened:
        return gpus, "bfloat16" if have_bfloat16(gpus) else "float16"
    size, memory = _weights_size(root, how, "float32"), context.hardware.memory
    if not gpus and size > memory and context.jobs.gpus("training"):
        raise OkazuError(
            f"every GPU is busy, and on the CPU the base's weights need {size_text(size)} of "
            f"{size_text(memory)}. Stop what is using a GPU, or train on another machine."
        )
    return gpus, "float32"


def _weights_size(root: Entry, how: Training, dtype: str) -> int:
    """With qlora it is a lower bound, as the embeddings are not quantized."""
    size = size_on_gpu(root.size, root.model.weight_type, "auto" if how.qlora else dtype)
    return size // (4 if how.qlora else 1)
