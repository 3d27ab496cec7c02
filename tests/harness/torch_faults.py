"""The jobs' real process, on a CPU with a GPU's faults: `torch_faults.py FOLDER -P main.py ...`.

FOLDER/faults.json is read as each model is loaded. FOLDER/events.jsonl gets what happens.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PreTrainedModel

folder = Path(sys.argv[1])
load, start = PreTrainedModel.from_pretrained.__func__, Accelerator.__init__
steps = []


def happened(kind, value):
    with (folder / "events.jsonl").open("a") as events:
        print(json.dumps([kind, value]), file=events)


def loaded(cls, *arguments, **options):
    model, faults = (
        load(cls, *arguments, **options),
        json.loads(folder.joinpath("faults.json").read_text()),
    )
    happened("load", str(model.dtype))
    happened("hidden", [name for name, module in sys.modules.items() if module is None])
    steps.clear()
    if not faults:
        return model

    def within_memory(_, __, output):
        def in_backward(_):  # Late, when the last layer has its gradients already
            if len(output) > faults.get("records", len(output)):
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

        if len(output) > faults.get("killed_over", len(output)) and len(steps) > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        happened("records", len(output))
        output.register_hook(in_backward) if output.requires_grad else in_backward(None)

    def with_outliers(_, __, output):  # As Gemma has them. The next norm takes them away.
        is_due = len(steps) >= faults.get("overflow_from", len(steps) + 1)
        return output * 1e6 if is_due else output

    model.model.layers[0].mlp.register_forward_hook(within_memory)
    model.model.norm.register_forward_pre_hook(lambda _, given: with_outliers(_, _, given[0]))
    return model


def started(self, *arguments, **options):
    """accelerate leaves out autocast and the scaler on a CPU, though PyTorch has both."""
    start(self, *arguments, **options)
    if self.mixed_precision == "fp16":
        self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu")


def stepped(optimizer, *_):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    steps.append(None)
    happened("step", sorted({str(weight.dtype) for weight in weights}))
    gradients = torch.cat([weight.grad.flatten() for weight in weights])
    happened("gradients", gradients.tolist())


PreTrainedModel.from_pretrained, Accelerator.__init__ = classmethod(loaded), started
register_optimizer_step_pre_hook(stepped)
sys.argv = sys.argv[3:]
runpy.run_path(sys.argv[0], run_name="__main__")
