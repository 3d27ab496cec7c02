"""A trainer that takes a batch in as many parts as memory needs, and loses no step to float16.

It divides a batch within its step. So the steps, the order of the records and the checkpoints are
those of a machine with more memory, and the training can go on there.
"""

import gc
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size  # type: ignore[import-not-found]
from transformers import Trainer
from trl import SFTTrainer

IGNORED = -100
Batch = dict[str, Any]


class NotFinite(Exception):
    """The loss or the gradients are beyond the range of their type."""


class InParts(Trainer):  # type: ignore[misc]
    most_tokens = math.inf
    """In one part, with its padding. A part has at least one record."""
    on_loss: Callable[[float], None]
    """It is told each step's."""
    _share = 1.0

    def compute_loss(self, model: Any, inputs: Batch, **_: object) -> Any:
        return self._share * self.mean_loss(model, inputs)

    def mean_loss(self, model: Any, inputs: Batch) -> Any:
        return super().compute_loss(model, inputs)

    def targets(self, batch: Batch) -> int:
        """How many things that loss is the mean of."""
        return int((batch["labels"][:, 1:] != IGNORED).sum())

    def training_step(self, model: Any, inputs: Batch, *_: object) -> Any:
        step, scaler = partial(super().training_step, model), self.accelerator.scaler
        while True:
            loss = self._in_parts(step, inputs)
            if not scaler or _has_finite_gradients(model):
                self.on_loss(float(loss))
                return loss
            # The scaler would skip the step, and it starts so high that it skips the first few.
            if scaler.get_scale() <= 1:
                raise NotFinite
            scaler.update(scaler.get_scale() / 2)

    def prediction_step(self, model: Any, inputs: Batch, *_: object, **__: object) -> Any:
        step = partial(super().prediction_step, model, prediction_loss_only=True)
        return self._in_parts(lambda part: step(part)[0], inputs), None, None

    def _in_parts(self, step: Callable[[Batch], Any], batch: Batch) -> Any:
        records, width = batch["input_ids"].shape
        while True:
            size = int(max(1, min(records, self.most_tokens / width)))
            self.model.zero_grad()  # An attempt that failed has left some of its own.
            try:
                loss = sum(self._part(step, batch, at, size) for at in range(0, records, size))
            except RuntimeError as error:
                if size == 1 or not should_reduce_batch_size(error):
                    raise
            else:
                if not math.isfinite(loss):
                    raise NotFinite
                return loss
            # Only here, where the error no longer holds the attempt's tensors.
            self.most_tokens = math.ceil(size / 2) * width
            gc.collect()
            torch.cuda.empty_cache()

    def _part(self, step: Callable[[Batch], Any], batch: Batch, start: int, size: int) -> Any:
        part = {name: rows[start : start + size] for name, rows in batch.items()}
        self._share = self.targets(part) / max(1, self.targets(batch))
        return step(part)


class MicroBatchTrainer(InParts, SFTTrainer):  # type: ignore[misc]
    """Its loss is the mean over the tokens of all the batch's answers."""

    def answer_logits(self, row: dict[str, Any]) -> Any:
        """Those that predict each token of its answer."""
        count = len(answer_of(row))
        tokens = torch.tensor([row["input_ids"][:-1]], device=self.model.device)
        return self.model(tokens, logits_to_keep=count).logits[0, -count:].float()


def answer_of(row: dict[str, Any]) -> tuple[int, ...]:
    return tuple(token for token in row["labels"] if token != IGNORED)


def _has_finite_gradients(model: Any) -> bool:
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return bool(torch.nn.utils.get_total_norm(gradients, math.inf).isfinite())
