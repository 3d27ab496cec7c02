"""Answer a file in order, within a window of rows. The output is its own record of progress."""

import asyncio
import fcntl
import json
import re
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

from okazu.batch.answering import (
    Line,
    answer,
    copied,
    digested_fields,
    is_openai,
    line_of,
    model_of,
)
from okazu.batch.remote import RemoteAnswers
from okazu.batch.rows import read_prompts
from okazu.catalog.fields import key_spelling
from okazu.catalog.project import Catalog
from okazu.engines.wire import EngineLost
from okazu.errors import OkazuError
from okazu.generation import RequestError
from okazu.progress import note, step, warn
from okazu.records.images import IMAGE_NAMES
from okazu.records.row import Row
from okazu.remote import Remote
from okazu.runner.runner import Runner
from okazu.service.llm import local_runner
from okazu.settings import load_settings
from okazu.store.digests import digest_of
from okazu.store.private import touch_private

_LEAST_WINDOW, _MOST_WARNINGS, _RETRIES = 128, 20, 2


@dataclass
class Totals:
    rows: int = 0
    done: int = 0
    failed: int = 0
    resumed: int = 0


def run_batch(
    catalog: Catalog,
    source: Path,
    target: Path,
    defaults: Mapping[str, Any],
    remote: Remote | None = None,
) -> Totals:
    if target.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise OkazuError(
            f"The answers are written as JSON lines. Name the output {target.stem}.jsonl."
        )
    if target.exists() and not target.is_file():
        raise OkazuError(
            f"{target} is not a regular file, so the batch could not resume from it. Name a file "
            "as the output."
        )
    images = _reads_images(catalog, defaults)
    prompts = partial(read_prompts, source, images=images)
    totals, names = _survey(catalog, source, defaults, images=images, is_remote=bool(remote))
    touch_private(target)
    with target.open("a+b") as output:
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OkazuError(f"Another batch is writing {target}. Wait for it to end.") from None
        rows, running = prompts(), cast(AbstractAsyncContextManager[object], remote)
        if remote:
            digest, most = partial(_remote_digest, remote.url, defaults), 4 * remote.at_once
            line = partial(_remote_line, RemoteAnswers(remote, defaults), digest)
        else:
            runner = local_runner(catalog.folder, names)
            digest, running = partial(_digest, runner, defaults, {}), runner.running()
            line = partial(_line, runner, defaults, digest, asyncio.Lock())
            slots = sum(each.capacity.sequences for each in runner.supervisors.values())
            most = 2 * slots if runner.reads_images else max(_LEAST_WINDOW, 4 * slots)
        _skip_answered(output, rows, digest, totals, asks_again=bool(remote))
        if remote:
            rows = islice(prompts(), totals.done, None)
        if totals.done < totals.rows:
            asyncio.run(_answer_all(running, most, map(line, rows), source, output, totals))
    return totals


def _reads_images(catalog: Catalog, defaults: Mapping[str, Any]) -> bool:
    name = re.split("[:@]", str(defaults.get("model", "")).lower())[0]
    if adapter := catalog.adapters.get(name):
        return any(m.options.images for m in catalog.models.values() if m.root == adapter.root)
    models = [catalog.models[name]] if name in catalog.models else catalog.models.values()
    return any(model.options.images for model in models)


def _survey(
    catalog: Catalog, source: Path, defaults: Mapping[str, Any], *, images: bool, is_remote: bool
) -> tuple[Totals, list[str]]:
    """Count the rows, and find the models that they name."""
    named: dict[str, None] = {}
    columns: dict[str, None] = {}
    totals, unnamed = Totals(), False
    shown = IMAGE_NAMES if images else ()
    for row in read_prompts(source, images=images):
        totals.rows += 1
        if is_openai(row) and defaults.keys() & {"system", "raw"}:
            raise OkazuError(
                "--system and --raw do not apply to rows in OpenAI's batch format. Leave them out, "
                "and set what you need in each row's body."
            )
        parts = str(name).lower().split(":") if (name := model_of(row)) else []
        unnamed |= not parts and not row.problem
        named |= dict.fromkeys(
            p for p in parts if p in catalog.models or p.partition("@")[0] in catalog.adapters
        )
        unsent = (name for name in copied(row) if key_spelling(name) not in shown)
        columns |= dict.fromkeys(islice(unsent, max(0, 20 - len(columns))))
    if not totals.rows:
        raise OkazuError(f"{source} holds no prompts. Add some.")
    if columns:
        names = ", ".join(f"`{name}`" for name in columns)
        subject = f"The column {names} is" if len(columns) == 1 else f"The columns {names} are"
        note(f"{subject} copied to the output, and not sent to the model.")
    if is_remote:
        if unnamed and "model" not in defaults:
            raise OkazuError("A row names no model for that server. Give --model.")
        return totals, []
    given = defaults["model"].lower().split(":") if "model" in defaults else load_settings().models
    # A bare adapter means the default variant of its base, as it does on the server.
    bare = (name.partition("@")[0] for name in (*given, *named))
    roots = {catalog.adapters[name].root for name in bare if name in catalog.adapters}
    usual = [m.name for m in catalog.models.values() if m.declared.default and m.root in roots]
    if any(name in catalog.models for name in given):
        usual = []
    elif unnamed and not given:
        usual = [model.name for model in catalog.select([])]
    return totals, [*given, *usual, *named]


def _digest(runner: Runner, defaults: Mapping[str, Any], setups: dict[str, str], row: Row) -> str:
    """Of all that decides the answer: the row, the options, the weights and their behaviour."""
    name = model_of(row) or defaults.get("model") or next(iter(runner.locked))
    if (route := runner.routes.get(str(name))) and route.tag + route.full_name not in setups:
        weights = [runner.locked[route.model].served.tag, route.tag]
        setups[route.tag + route.full_name] = digest_of(
            [weights, route.behaviour.model_dump(exclude={"drafts", "phrases"}, exclude_none=True)]
        )
    setup = route and setups[route.tag + route.full_name]
    given: list[object] = [digested_fields(row), row.problem, defaults, setup]
    if route and row.images and (encoder := (locked := runner.locked[route.model]).encoder):
        given += [encoder.tag, locked.options.image_size]
    return digest_of(given)[:16]


def _remote_digest(url: str, defaults: Mapping[str, Any], row: Row) -> str:
    return digest_of([digested_fields(row), row.problem, defaults, url])[:16]


async def _remote_line(
    answers: RemoteAnswers, digest: Callable[[Row], str], row: Row
) -> tuple[Row, Line]:
    return row, line_of(row, digest(row), await answers.answer(row))


def _skip_answered(
    output: IO[bytes],
    rows: Iterator[Row],
    digest: Callable[[Row], str],
    totals: Totals,
    *,
    asks_again: bool,
) -> None:
    """It `asks_again` the failed rows at the end, which an empty account at a host leaves."""
    output.seek(0)
    end, last = 0, list[int]()
    for text in output:
        if not text.endswith(b"\n") and b'{"line": '.startswith(text[:9]):
            break  # A kill cut it short.
        row = next(rows, None)
        try:
            line = json.loads(text)
            if row and row.problem:  # Another version of okazu may have worded it differently.
                row = replace(row, problem=line["error"]["message"])
            matches = row and line["digest"] == digest(row)
        except (ValueError, LookupError, TypeError):
            matches = False
        if not matches:
            raise OkazuError(
                f"Line {totals.done + 1} of {output.name} is not an answer to this input with "
                "these options and weights. Name another output file, or delete this one."
            )
        end += len(text)
        totals.done += 1
        totals.failed += bool(line.get("error"))
        if asks_again and line.get("error"):
            last.append(len(text))
        else:
            last.clear()
    output.truncate(end - sum(last))
    totals.done, totals.failed = totals.done - len(last), totals.failed - len(last)
    totals.resumed = totals.done


async def _answer_all(
    running: AbstractAsyncContextManager[object],
    most: int,
    lines: Iterator[Coroutine[Any, Any, tuple[Row, Line]]],
    source: Path,
    output: IO[bytes],
    totals: Totals,
) -> None:
    window: deque[asyncio.Task[tuple[Row, Line]]] = deque()
    async with running:
        with step(f"Answering {totals.rows - totals.done} rows") as report:
            try:
                while True:
                    room = most - len(window)
                    window.extend(map(asyncio.create_task, islice(lines, room)))
                    if not window:
                        return
                    row, line = await window.popleft()
                    output.write(json.dumps(line, ensure_ascii=False).encode() + b"\n")
                    output.flush()
                    totals.done += 1
                    totals.failed += bool(line["error"])
                    if line["error"] and totals.failed <= _MOST_WARNINGS:
                        warn(f"{row.place(source)}: {line['error']['message']}")
                    report(totals.done - totals.resumed, totals.rows - totals.resumed)
            finally:
                for task in window:
                    task.cancel()
                await asyncio.gather(*window, return_exceptions=True)


async def _line(
    runner: Runner,
    defaults: Mapping[str, Any],
    digest: Callable[[Row], str],
    retrying: asyncio.Lock,
    row: Row,
) -> tuple[Row, Line]:
    """A row that the engine keeps dying on is a bad row. An engine that stays down ends all."""

    async def attempt() -> Line | RequestError:
        try:
            return await answer(runner, row, defaults)
        except RequestError as error:
            if error.status == 503 and not isinstance(error, EngineLost):
                raise OkazuError(f"{error} Run the same command again to resume.") from None
            return error

    if isinstance(result := await attempt(), EngineLost):
        # In turn, or the row at fault would take its neighbours down each time.
        async with retrying:
            for _ in range(_RETRIES):
                if not isinstance(result := await attempt(), EngineLost):
                    break
    return row, line_of(row, digest(row), result)
