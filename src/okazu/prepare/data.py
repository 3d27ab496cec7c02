"""An adapter's files of records, each with its columns."""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple
from itertools import chain
from pathlib import Path

from okazu.catalog.project import Adapter
from okazu.catalog.sections import DataFile, Training
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.progress import note
from okazu.records.columns import USUAL, Columns
from okazu.records.images import ImageGone
from okazu.records.reading import Record, columns_in, read_records, read_training_records
from okazu.store.digests import digest_of
from okazu.store.documents import write_atomically


def named_columns(how: Training | None) -> list[Columns]:
    named: list[DataFile | Training] = [*how.files, how] if how else []
    columns = (Columns(each.prompt_column, each.answer_column) for each in named)
    return [each for each in dict.fromkeys(columns) if each != USUAL]


def read_beside(adapter: Adapter, file: Path, *, quiet: bool = False) -> list[Record]:
    """Its examples, which may have columns of their own, or those of any of its training data."""
    columns = columns_in(file, known_columns(adapter), images=adapter.with_images)
    return read_records(file, columns, quiet=quiet, images=adapter.with_images)


def known_columns(adapter: Adapter) -> list[Columns]:
    checks = adapter.declared.verify
    return [
        Columns(checks.prompt_column, checks.answer_column),
        *named_columns(adapter.declared.train),
    ]


def data_digest(files: Sequence[Path], context: Context) -> str:
    digests = list(map(context.digest, files))
    return digests[0] if len(digests) == 1 else digest_of(digests)


def training_records(
    adapter: Adapter, *, quiet: bool = True, held_out: tuple[float, int] | None = None
) -> tuple[list[Record], list[Record]]:
    """Those to learn from, and those held out by this share and seed, or by the declared ones.

    Each file is split by itself, so that adding one leaves the others' held-out records unseen.
    """
    how, learnt, kept = adapter.declared.train, list[Record](), list[Record]()
    assert how
    share, seed = held_out or (how.held_out, how.seed)
    for file, declared in zip(adapter.data, how.files, strict=True):
        columns = Columns(how.prompt_column, how.answer_column)
        if (own := Columns(declared.prompt_column, declared.answer_column)) != USUAL:
            columns = own
        elif len(adapter.data) > 1:
            columns = columns_in(file, [columns], images=adapter.with_images)
        records = read_training_records(file, columns, quiet=quiet, images=adapter.with_images)
        random.Random(seed).shuffle(records)
        count = int(len(records) * share)
        # Next week's `okazu dataset` has this week's corrections again, or later ones for them.
        side = {_asked(r): is_kept for is_kept, part in enumerate((learnt, kept)) for r in part}
        again = side.keys() & map(_asked, records)
        if again and not quiet:
            note(f"{file.name} replaces the earlier files' answers to {len(again)} prompts.")
        learnt, kept = ([r for r in part if _asked(r) not in again] for part in (learnt, kept))
        for index, record in enumerate(records[count:] + records[:count]):
            is_kept = side.get(_asked(record), index >= len(records) - count)
            (kept if is_kept else learnt).append(record)
    return learnt, kept


def data_images(adapter: Adapter, context: Context) -> list[Path]:
    """The image files that its training data names."""
    return _images(adapter, adapter.data, lambda: chain(*training_records(adapter)), context)


def example_images(adapter: Adapter, file: Path, context: Context) -> list[Path]:
    return _images(adapter, [file], lambda: read_beside(adapter, file, quiet=True), context)


def gone_image(adapter: Adapter, context: Context) -> Path | None:
    """As in a clone, to which git has brought the records alone."""
    try:
        return next((file for file in data_images(adapter, context) if not file.exists()), None)
    except OkazuError as error:  # The training says what else is wrong with them.
        return error.path if isinstance(error, ImageGone) else None


def _images(
    adapter: Adapter, files: Sequence[Path], read: Callable[[], Iterable[Record]], context: Context
) -> list[Path]:
    """They are remembered, so that a start need not read the records."""
    if not adapter.with_images:
        return []
    how = adapter.declared.train  # It decides their order.
    given = [list(map(str, files)), data_digest(files, context), how and how.model_dump_json()]
    key = digest_of([given, list(map(astuple, known_columns(adapter)))])
    kept = context.store.cache / "images" / key
    with suppress(OSError, ValueError):
        return list(map(Path, json.loads(kept.read_bytes())))
    sources = (i.source for r in read() for message in r.messages for i in message.images)
    paths = list(dict.fromkeys(each for each in sources if isinstance(each, Path)))
    kept.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(kept, json.dumps(paths, default=str))
    return paths


def _asked(record: Record) -> tuple[object, ...]:
    return tuple((message.content, message.images) for message in record.messages[:-1])
