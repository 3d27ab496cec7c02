"""A lineage's top model under transformers and PEFT, which the engines are compared with."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from okazu.catalog.declarations import EngineOptions
from okazu.engines.session import Passage, Scores
from okazu.host.gpus import Gpu
from okazu.images import Image
from okazu.prepare.context import Context, exact_dtype, exact_size
from okazu.prepare.image_files import files_of
from okazu.prepare.job_placement import place_job
from okazu.prepare.job_runner import Tools
from okazu.store.entries import Entry

_FIX = "Check the free memory: the unquantized model must fit in it."
View = dict[str, Any]
"""A prompt with images, as `prepare/jobs/reference.py` takes it."""


@dataclass(frozen=True)
class Measured:
    scores: list[dict[float, Scores]]
    """For each passage, by the adapter's scale."""
    answers: list[str]
    picture: "Measured | None" = None


class Reference:
    def __init__(self, root: Entry, options: EngineOptions, context: Context) -> None:
        self._root, self._options, self._context = root, options, context
        # Once, so that one process keeps the model for all the adapters.
        self._gpus = place_job(context, "transformers", exact_size(root))

    def windows(self, text: str, length: int) -> list[list[int]]:
        return list(self._run("", "windows", text=text, length=length))

    def dialogues(
        self, template: str | None, pairs: Sequence[object], tokenizer: Path | None = None
    ) -> list[list[list[int]]]:
        """`tokenizer` is the folder of an adapter that has its own."""
        own: dict[str, Any] = {"weights": tokenizer} if tokenizer else {}
        return list(self._run("", "dialogues", template=template, pairs=pairs, **own))

    def pictured(
        self,
        template: str | None,
        chat: object,
        tools: object,
        images: Sequence[Image],
        adapter: Path | None,
        size: object,
    ) -> tuple[list[int], View]:
        """A prompt's tokens by the model's own processor, or by the adapter's."""
        view = {
            "files": files_of(images, Path(self._scratch.name)),
            "adapter": adapter,
            "size": size,
        }
        tokens, view = self._run(
            "", "pictured", template=template, chat=chat, offered=tools, view=view
        )
        return tokens, view

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="okazu-")

    def close(self) -> None:
        self._context.jobs.close()
        self._scratch.cleanup()

    def measure(
        self,
        name: str,
        adapter: Entry | None,
        scales: Sequence[float],
        served: Sequence[tuple[Passage, Scores, View | None]],
        prompts: Sequence[tuple[Sequence[int], View | None]],
        answer_tokens: int,
    ) -> Measured:
        """Score each passage on the tokens that its engine reported, and answer each prompt."""
        asks = [
            {"tokens": passage.tokens, "start": passage.start, "ids": list(map(list, scores))}
            | {"view": view}
            for passage, scores, view in served
        ]
        memory = sum(gpu.free for gpu in self._gpus) or self._context.hardware.memory
        found = self._run(
            f"Measuring {name} under {'PEFT' if adapter else 'transformers'}",
            "measure",
            self._gpus,
            dtype=exact_dtype(self._root, memory),
            adapter=adapter and adapter.path,
            facts=adapter and adapter.adapter.model_dump(),
            scales=scales,
            asks=asks,
            prompts=[tokens for tokens, _ in prompts],
            views=[view for _, view in prompts],
            answer_tokens=answer_tokens,
        )
        scores = [
            {
                scale: [{int(token): value for token, value in step.items()} for step in steps]
                for scale, steps in zip(scales, each, strict=True)
            }
            for each in found["scores"]
        ]
        return Measured(scores, found["answers"])

    def _run(
        self, description: str, function: str, gpus: Sequence[Gpu] = (), **arguments: Any
    ) -> Any:
        facts = self._root.model
        needs_more = gpus or (facts.quantized and facts.format != "gguf")
        tools: Tools = "transformers" if needs_more else "tools"
        return self._context.jobs.run(
            description,
            f"reference.{function}",
            fix=_FIX,
            tools=tools,
            threads=self._options.threads,
            gpus=gpus,
            trusted=self._options.trust_remote_code,
            weights=arguments.pop("weights", self._root.weights),
            **arguments,
        )
