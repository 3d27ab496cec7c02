"""Train a LoRA on the answers only, or with a head. It goes on from its last checkpoint."""

import os
import re
import time
from collections import deque
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from jinja2 import TemplateError
from peft import LoraConfig
from transformers import TrainerCallback, set_seed
from transformers.trainer import SCALER_NAME
from trl import SFTConfig

from . import Refusal
from .bnb import bnb_config
from .calibration import best_temperature, mean_loss, written_choices
from .heads import HeadTrainer, head_options
from .image_training import ImageTrainer
from .loading import load_model, show_note, show_progress
from .micro_batches import IGNORED, MicroBatchTrainer, NotFinite
from .processors import load_processor, model_inputs
from .prompts import Chat, Tools, answer_text, prompt_text, text_tokens
from .text_model import NOT_TEXT, TextModel
from .vocabulary import reading_escapes

_CHECKPOINT_SECONDS, _WHOLE, _SHOWN = 30, "whole", 400


class _Watcher(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self._saved = 0.0
        self.first_step, self._began = 0, 0.0
        self.losses: deque[float] = deque(maxlen=20)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: object) -> None:
        self.first_step, self._began = state.global_step, time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        step, steps = state.global_step, state.max_steps
        left = (time.monotonic() - self._began) / (step - self.first_step) * (steps - step)
        said = f"step {step} of {steps}, loss {fmean(self.losses):.3f}"
        show_progress(step, steps, f"{said}, {timedelta(seconds=round(left))} left")
        control.should_save = time.monotonic() - self._saved > _CHECKPOINT_SECONDS

    def on_save(self, args: Any, state: Any, control: Any, **_: object) -> None:
        Path(args.output_dir, f"checkpoint-{state.global_step}", _WHOLE).touch()
        self._saved = time.monotonic()


def train(
    base: str,
    trusted: bool,
    dtype: str,
    template: str | None,
    thought: tuple[str, str] | None,
    records: list[tuple[str, Chat, Tools, list[int]]],
    held_out: int,
    labels: list[str],
    options: dict[str, Any],
    folder: str,
    trained_on: str,
    one_at_a_time: bool,
    images: list[list[str]] | None = None,
    size: dict[str, int] | None = None,
) -> dict[str, Any] | None:
    """Each record comes with its place in the user's file, and the indexes of its good answers.

    The last `held_out` are not learnt. The result goes to `folder`/adapter. There is none if
    the numbers overflow. `images` has each record's files, and `size` is for their processor.
    """
    tokenizer, most = reading_escapes(base, trusted), options["max_length"]
    processor = load_processor(base, trusted, size=size) if images else None
    if is_head := options.get("head", False):
        rows = [
            [_labelled(place, chat, tokenizer, template, labels, most)]
            for place, chat, *_ in records
        ]
    else:
        rows = []
        for index, record in enumerate(records):
            shown = (processor, images[index]) if images else None
            rows.append(_rows(*record, tokenizer, template, thought, most, shown))
            if processor:
                show_progress(len(rows), len(records), "reading the images")
    count = len(rows) - held_out
    taught, kept = ([row for each in part for row in each] for part in (rows[:count], rows[count:]))
    _show(records[0][0], taught[0], tokenizer, labels)
    set_seed(options["seed"])
    loading = {"quantization_config": bnb_config("bnb-nf4", dtype)} if options["qlora"] else {}
    if is_head:
        loading |= head_options(len(labels), [*taught, *kept])
    targets, watcher = options["target_modules"], _Watcher()
    model = load_model(base, trusted, dtype, **loading)
    kind: Any = HeadTrainer if is_head else MicroBatchTrainer
    is_text_alone = not is_head and not processor and TextModel(model).has_other_parts
    trainer = (partial(ImageTrainer, processor=processor) if processor else kind)(
        model=model,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(taught),
        peft_config=LoraConfig(
            task_type="SEQ_CLS" if is_head else "CAUSAL_LM",
            r=options["rank"],
            lora_alpha=options["alpha"] or 2 * options["rank"],
            target_modules="all-linear" if targets == ["all-linear"] else targets,
            exclude_modules=NOT_TEXT
            if is_text_alone
            else r".*\.patch_embed\..*"
            if processor
            else None,
        ),
        callbacks=[watcher],
        args=_arguments(options, dtype, folder),
    )
    trainer.on_loss = watcher.losses.append
    if one_at_a_time:
        trainer.most_tokens = 0
    try:
        trainer.train(resume_from_checkpoint=_last_checkpoint(folder, trainer))
        if is_head:
            choices = trainer.choices(kept)
            losses = {"held_out_loss": mean_loss(choices)} if kept else {}
        else:
            losses = _held_out_losses(trainer, kept)
            choices = written_choices(trainer, kept, [*taught, *kept]) if labels else []
    except NotFinite:
        return None
    trainer.model.active_peft_config.base_model_name_or_path = trained_on
    trainer.model.save_pretrained(Path(folder, "adapter"), save_embedding_layers=False)
    if processor:
        processor.image_processor.save_pretrained(Path(folder, "adapter"))
    facts = {"records": len(rows), "held_out": held_out, "steps": trainer.state.global_step}
    facts |= {**losses, "temperature": best_temperature(choices)}
    return {"facts": facts, "first_step": watcher.first_step}


def _show(place: str, row: dict[str, Any], tokenizer: Any, labels: list[str]) -> None:
    """From its very tokens, so that a wrong column or template shows before the long work."""
    tokens, wanted = row["input_ids"], row["labels"]
    start = len(tokens) if isinstance(wanted, int) else wanted.count(IGNORED)
    answer = labels[wanted] if isinstance(wanted, int) else tokenizer.decode(tokens[start:])
    show_note(f"The model reads {place} as:")
    for what, text in (("prompt", tokenizer.decode(tokens[:start])), ("answer", answer)):
        text = re.sub(r"(<[^<>]+>|\[\w+\])\1{7,}", _counted, text)
        cut = text if len(text) <= 2 * _SHOWN else f"{text[:_SHOWN]} ... {text[-_SHOWN:]}"
        show_note(f"  {what}  {cut!r}")


def _counted(run: re.Match[str]) -> str:
    """An image's tokens."""
    return f"{run[1]}*{run[0].count(run[1])}"


def _arguments(options: dict[str, Any], dtype: str, folder: str) -> Any:
    on_gpu = torch.cuda.is_available()
    return SFTConfig(
        output_dir=folder,
        num_train_epochs=options["epochs"],
        learning_rate=options["learning_rate"],
        warmup_steps=0.05,
        per_device_train_batch_size=options["batch_size"],
        per_device_eval_batch_size=options["batch_size"],
        seed=options["seed"],
        max_length=None,
        use_cpu=not on_gpu,
        # This scales the loss, and the adapter's own weights stay in float32.
        fp16=dtype == "float16",
        bf16=dtype != "float16" and torch.cuda.is_bf16_supported(including_emulation=False),
        gradient_checkpointing=on_gpu,
        save_strategy="no",
        save_total_limit=2,
        report_to="none",
        disable_tqdm=True,
    )


def _last_checkpoint(folder: str, trainer: Any) -> str | None:
    whole = sorted(Path(folder).glob(f"checkpoint-*/{_WHOLE}"), key=os.path.getmtime)
    if not whole:
        return None
    if not trainer.accelerator.scaler:  # The trainer would fail on that of a start in float16.
        whole[-1].with_name(SCALER_NAME).unlink(missing_ok=True)
    return str(whole[-1].parent)


def _held_out_losses(trainer: Any, rows: list[dict[str, list[int]]]) -> dict[str, float]:
    if not rows:
        return {}
    kept = Dataset.from_list(rows)
    loss = trainer.evaluate(kept)["eval_loss"]
    with trainer.model.disable_adapter():
        return {"held_out_loss": loss, "base_held_out_loss": trainer.evaluate(kept)["eval_loss"]}


def _rows(
    place: str,
    chat: Chat,
    tools: Tools,
    learnt: list[int],
    tokenizer: Any,
    template: str | None,
    thought: tuple[str, str] | None,
    most: int,
    shown: tuple[Any, list[str]] | None = None,
) -> list[dict[str, Any]]:
    """One for each of the `learnt`, after the very prompt that an engine would be given for it.

    `shown` has the processor, and the files of the chat's images.
    """
    rows = []
    for end in learnt:
        try:
            prompt = prompt_text(chat[:end], tokenizer, template, tools)
            answer = answer_text(chat[: end + 1], prompt, tokenizer, template, tools)
        except (TemplateError, TypeError) as error:
            raise _refused(place, error) from None
        if any(call["function"]["name"] not in answer for call in chat[end].get("tool_calls", ())):
            raise Refusal(
                f"{place}: the model's chat template has no place for this tool call. Use a model "
                "that calls tools, or set chat_template."
            )
        if thought and prompt.rstrip().endswith(thought[0]) and thought[1] not in answer:
            # The prompt opens the reasoning, which this template leaves out of a finished chat.
            answer = f"{chat[end].get('reasoning_content', '')}\n{thought[1]}\n\n{answer}"
        asked = text_tokens(prompt, tokenizer, template)
        answered, more = tokenizer.encode(answer, add_special_tokens=False), dict[str, object]()
        if shown:
            files = _images_of(place, prompt, *shown, is_last=end == len(chat) - 1)
            more = {"prompt": prompt, "images": files}
            asked = _with_images(place, prompt, shown[0], files) if files else asked
        _check_length(
            place,
            len(asked + answered),
            most,
            "Lower image_size" if more.get("images") else "Shorten it",
        )
        labels = [IGNORED] * len(asked) + answered
        rows.append({"input_ids": asked + answered, "labels": labels, **more})
    return rows


def _images_of(
    place: str, prompt: str, processor: Any, files: list[str], *, is_last: bool
) -> list[str]:
    """Those that have come so far in the chat."""
    count = prompt.count(processor.image_token)
    if count > len(files) or (is_last and count < len(files)):
        raise Refusal(
            f"{place}: it has {len(files)} image(s), but the chat template makes a place for "
            f"{count}. Take {processor.image_token} out of the system prompt and the answers, or "
            "use a chat_template that shows images."
        )
    return files[:count]


def _with_images(place: str, prompt: str, processor: Any, files: list[str]) -> list[int]:
    try:
        return list(model_inputs(processor, prompt, files, [])["input_ids"][0].tolist())
    except Refusal as refusal:
        raise Refusal(f"{place}: {refusal}") from None


def _labelled(
    place: str, chat: Chat, tokenizer: Any, template: str | None, labels: list[str], most: int
) -> dict[str, Any]:
    """A head's row: the prompt, and the place of its label."""
    try:
        asked = text_tokens(prompt_text(chat[:-1], tokenizer, template), tokenizer, template)
    except (TemplateError, TypeError) as error:
        raise _refused(place, error) from None
    _check_length(place, len(asked), most)
    return {"input_ids": asked, "labels": labels.index(chat[-1]["content"])}


def _refused(place: str, error: Exception) -> Refusal:
    return Refusal(f"{place}: the chat template refuses it ({error}). Correct the record.")


def _check_length(place: str, length: int, most: int, fix: str = "Shorten it") -> None:
    if length > most:
        raise Refusal(
            f"{place}: it has {length} tokens, but max_length or the model's context allows "
            f"{most}. {fix}, or raise max_length."
        )
