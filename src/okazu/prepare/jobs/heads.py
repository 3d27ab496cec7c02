"""Train a classification head with its LoRA.

A random head's errors would undo what the base knows of the texts, and a few hundred records
cannot teach that again. So the head starts as the best linear reading of the base as it is.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from peft import get_peft_model
from torch.nn.utils.rnn import pad_sequence

from .calibration import Choice, best_temperature
from .loading import show_progress
from .micro_batches import Batch, InParts, NotFinite

Row = dict[str, Any]
_MOST_PROBED, _SMOOTHING = 4096, 0.1


def head_options(labels: int, rows: Sequence[Row]) -> dict[str, Any]:
    """transformers reads the last token that is not the padding, so no row may end with that."""
    last = {row["input_ids"][-1] for row in rows}
    return {"num_labels": labels, "pad_token_id": next(id for id in count() if id not in last)}


class HeadTrainer(InParts):
    def __init__(self, model: Any, peft_config: Any, **given: Any) -> None:
        model.config.use_cache = False
        model.score.float()
        super().__init__(get_peft_model(model, peft_config), data_collator=self._batch, **given)
        self._head = model.score.modules_to_save["default"]

    def train(self, resume_from_checkpoint: str | None) -> None:
        if not resume_from_checkpoint:
            rows = list(self.train_dataset.take(min(len(self.train_dataset), _MOST_PROBED)))
            labels = torch.tensor([row["labels"] for row in rows])
            self._head.weight.data.copy_(_probe(self._states(rows), labels, len(self._head.weight)))
        self._head.requires_grad_(False)
        super().train(resume_from_checkpoint)

    def mean_loss(self, model: Any, inputs: Batch) -> Any:
        logits = model(inputs["input_ids"], inputs["attention_mask"]).logits.float()
        labels = inputs["labels"].to(logits.device)
        return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=_SMOOTHING)

    def targets(self, batch: Batch) -> int:
        return len(batch["labels"])

    def choices(self, rows: Sequence[Row]) -> list[Choice]:
        logits = self._states(rows) @ self._head.weight.detach().cpu().T if rows else []
        return [(each, row["labels"]) for each, row in zip(logits, rows, strict=True)]

    def _batch(self, rows: Sequence[Row]) -> Batch:
        tokens = [torch.tensor(row["input_ids"]) for row in rows]
        return {
            "input_ids": pad_sequence(tokens, True, self.model.config.pad_token_id),
            "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), True),
            "labels": torch.tensor([row["labels"] for row in rows]),
        }

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _states(self, rows: Sequence[Row]) -> Any:
        """What the head reads of each."""
        decoder, states = self.model.eval().get_base_model().base_model, []
        for done, row in enumerate(rows):
            show_progress(done, len(rows))
            tokens = torch.tensor([row["input_ids"]], device=self.model.device)
            states.append(decoder(tokens).last_hidden_state[0, -1].float().cpu())
        if not (found := torch.stack(states)).isfinite().all():
            raise NotFinite
        return found


def _probe(states: Any, labels: Any, outputs: int) -> Any:
    """Ridge regression, with the penalty and the scale that do best on each record left out."""
    spread = states.double().std(0, correction=0)
    spread = spread + spread.mean() / 100 + 1e-6
    wanted = torch.nn.functional.one_hot(labels, outputs).double() - 1 / outputs
    left, sizes, right = torch.linalg.svd(states.double() / spread, full_matrices=False)

    def left_out(penalty: float) -> Any:
        shrunk = left * sizes**2 / (sizes**2 + penalty)
        return wanted - (wanted - shrunk @ (left.T @ wanted)) / (1 - (shrunk * left).sum(1, True))

    penalties = (len(spread) * 2.0**power for power in range(-7, 5))
    penalty = min(penalties, key=lambda each: float((left_out(each) - wanted).square().sum()))
    weights = (wanted.T @ left * sizes / (sizes**2 + penalty)) @ right / spread
    return weights / best_temperature(
        [*zip(left_out(penalty).float(), labels.tolist(), strict=True)]
    )
