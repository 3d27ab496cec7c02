"""`okazu.LLM`: generate from Python, on engines of its own or on those of the service around it."""

import asyncio
import io
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import PIL.Image
import PIL.ImageOps

from okazu.api.bodies import checked
from okazu.api.prompt import PromptRequest
from okazu.bentoml_internals import server_context
from okazu.catalog.project import project_folder
from okazu.errors import OkazuError, file_errors_explained
from okazu.generation import Delta, RequestError
from okazu.images import Image
from okazu.pixels import BadImage
from okazu.runner.opening import open_runner
from okazu.runner.runner import Runner
from okazu.runner.sequences import Sequences
from okazu.service import worker
from okazu.settings import load_settings

Question = str | Sequence[Mapping[str, Any]]
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    reasoning: str = ""
    version: str = ""
    """The weights that answered, such as `router@2`."""
    probability: float | None = None
    """Of the answer, where that is a label."""
    probabilities: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Of each label."""

    def __str__(self) -> str:
        return self.text


class LLM:
    """The named models and adapters of a project, or its default ones. The first answers unasked.

    It prepares and starts them on first use. Within `service.py` it uses the service's engines.
    """

    def __init__(self, *names: str, project: str | os.PathLike[str] | None = None) -> None:
        self._names, self._project = names, Path(project or ".").expanduser().resolve()
        self._own: tuple[Runner, asyncio.AbstractEventLoop] | None = None
        self._stack, self._starting = AsyncExitStack(), threading.Lock()

    def generate(self, prompt: Question, *, model: str | None = None, **options: Any) -> Answer:
        """`prompt` is a text or a list of messages. The options are those of POST /prompt.

        Each of `images` is a Path, a file's bytes, a Pillow image or a data URL.
        """
        body = self._body(prompt, model, options)
        runner, loop = self._engines()
        return _wait(_answer(runner, body), loop)

    def stream(
        self, prompt: Question, *, model: str | None = None, **options: Any
    ) -> Generator[str]:
        """The text, piece by piece. To leave the loop ends the generation."""
        body = self._body(prompt, model, options)
        runner, loop = self._engines()
        sequences = _wait(_submitted(runner, body), loop)
        try:
            while piece := _wait(_next_piece(sequences), loop):
                yield piece
        finally:
            loop.call_soon_threadsafe(sequences.cancel)

    async def agenerate(
        self, prompt: Question, *, model: str | None = None, **options: Any
    ) -> Answer:
        body = self._body(prompt, model, options)
        runner, loop = await self._engines_soon()
        return await asyncio.wrap_future(_on(loop, _answer(runner, body)))

    async def astream(
        self, prompt: Question, *, model: str | None = None, **options: Any
    ) -> AsyncGenerator[str]:
        body = self._body(prompt, model, options)
        runner, loop = await self._engines_soon()
        sequences = await asyncio.wrap_future(_on(loop, _submitted(runner, body)))
        try:
            while piece := await asyncio.wrap_future(_on(loop, _next_piece(sequences))):
                yield piece
        finally:
            loop.call_soon_threadsafe(sequences.cancel)

    def close(self) -> None:
        """Stop its own engines. They also end with the process."""
        with self._starting:
            if self._own:
                loop, self._own = self._own[1], None
                _wait(self._stack.aclose(), loop)
                loop.call_soon_threadsafe(loop.stop)

    def __enter__(self) -> Self:
        self._engines()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _body(self, prompt: Question, model: str | None, options: dict[str, Any]) -> PromptRequest:
        given = {"prompt" if isinstance(prompt, str) else "messages": prompt}
        if (images := options.pop("images", None)) is not None:
            listed = images if isinstance(images, list | tuple) else [images]
            options["images"] = list(map(_inline, listed))
        return checked(
            {**options, **given, "model": model or next(iter(self._names), None)}, PromptRequest
        )

    async def _engines_soon(self) -> tuple[Runner, asyncio.AbstractEventLoop]:
        return worker.hosted or self._own or await asyncio.to_thread(self._engines)

    def _engines(self) -> tuple[Runner, asyncio.AbstractEventLoop]:
        if worker.hosted:
            return worker.hosted
        if server_context.worker_index is not None:
            raise OkazuError(
                "The service's engines start after its hooks. Generate in an API method."
            )
        with self._starting, file_errors_explained():
            if not self._own:
                runner, loop = local_runner(self._project, self._names), asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, daemon=True).start()
                try:
                    _wait(self._stack.enter_async_context(runner.running()), loop)
                except Exception:
                    loop.call_soon_threadsafe(loop.stop)
                    raise
                self._own = runner, loop
            return self._own


def _inline(image: object) -> object:
    """A text is never a path, because in a service it may be a caller's."""
    if isinstance(image, PIL.Image.Image):
        upright = PIL.ImageOps.exif_transpose(image)
        kept = upright if upright.mode in ("RGBA", "LA", "P", "I;16") else upright.convert("RGB")
        kept.save(file := io.BytesIO(), "PNG", compress_level=1)
        image = file.getvalue()
    if not isinstance(image, bytes | os.PathLike):
        return image
    try:
        return Image.of(image if isinstance(image, bytes) else Path(image).expanduser()).url
    except BadImage as error:
        name = "An image" if isinstance(image, bytes) else image
        raise RequestError(f"{name} {error}.", param="images") from None


def local_runner(folder: Path, names: Sequence[str]) -> Runner:
    from okazu.project.start import ready_to_serve  # The worker needs none of its imports.

    settings = load_settings()
    return open_runner(ready_to_serve(project_folder(folder), settings, names), settings, "local")


def _on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
    return asyncio.run_coroutine_threadsafe(work, loop)


def _wait(work: Coroutine[Any, Any, _Result], loop: asyncio.AbstractEventLoop) -> _Result:
    if asyncio._get_running_loop() is loop:
        work.close()
        raise OkazuError(
            "This would block the server. In an async method, use agenerate or astream."
        )
    future = _on(loop, work)
    try:
        return future.result()
    finally:
        future.cancel()


async def _submitted(runner: Runner, body: PromptRequest) -> Sequences:
    return body.submit(runner)


async def _answer(runner: Runner, body: PromptRequest) -> Answer:
    [(delta, end)] = await (sequences := body.submit(runner)).whole()
    counts = end.prompt_tokens, end.completion_tokens
    answer = Answer(delta.text, end.reason, *counts, delta.reasoning, sequences.route.version)
    return replace(answer, probability=end.probability, probabilities=end.probabilities)


async def _next_piece(sequences: Sequences) -> str:
    """Empty at the end."""
    async for events in sequences:
        if text := "".join(event.text for _, event in events if isinstance(event, Delta)):
            return text
    return ""
