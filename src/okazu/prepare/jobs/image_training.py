"""Train on records with images. Each is a part of its own, as their pixels do not stack."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import get_peft_model

from .micro_batches import Batch, InParts, answer_of
from .processors import model_inputs

Row = dict[str, Any]


class ImageTrainer(InParts):
    """Beside its tokens, a row has its `prompt` as the template wrote it, and its `images`."""

    most_tokens = 0

    def __init__(self, model: Any, peft_config: Any, processor: Any, **given: Any) -> None:
        model.config.get_text_config().use_cache = False
        given["args"].remove_unused_columns, given["args"].label_names = False, ["labels"]
        given["args"].gradient_checkpointing_kwargs = {"use_reentrant": False}
        super().__init__(get_peft_model(model, peft_config), data_collator=_batch, **given)
        self._processor, self._model = processor, model

    def answer_logits(self, row: Row) -> Any:
        """Those that predict each token of its answer."""
        answer, tokens = answer_of(row), row["input_ids"]
        inputs = {"input_ids": torch.tensor([tokens[:-1]], device=self._model.device)}
        if row["images"]:
            given = row["prompt"], row["images"], answer[:-1], self._model
            inputs = model_inputs(self._processor, *given)
        logits = self.model(**inputs, logits_to_keep=len(answer), use_cache=False).logits
        return logits[0, -len(answer) :].float()

    def mean_loss(self, model: Any, inputs: Batch) -> Any:
        [row] = inputs["rows"]
        logits = self.answer_logits(row)
        return torch.nn.functional.cross_entropy(logits, logits.new_tensor(answer_of(row)).long())

    def targets(self, batch: Batch) -> int:
        return sum(len(answer_of(row)) for row in batch["rows"])

    def prediction_step(self, model: Any, inputs: Batch, *_: object, **__: object) -> Any:
        with torch.no_grad():
            return self._in_parts(lambda part: self.compute_loss(model, part), inputs), None, None


def _batch(rows: Sequence[Row]) -> Batch:
    """The trainer counts a batch's records by a tensor."""
    return {"input_ids": torch.zeros(len(rows), 1, dtype=torch.long), "rows": list(rows)}
