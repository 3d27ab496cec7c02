"""An adapter's files of records, each with its columns."""

import random
from collections.abc import Sequence
from pathlib import Path

from okazu.catalog.project import Adapter
from okazu.catalog.sections import DataFile, Training
from okazu.prepare.context import Context
from okazu.records.columns import USUAL, Columns
from okazu.records.reading import Record, columns_in, read_records, read_training_records
from okazu.store.digests import digest_of


def named_columns(how: Training | None) -> list[Columns]:
    named: list[DataFile | Training] = [*how.files, how] if how else []
    columns = (Columns(each.prompt_column, each.answer_column) for each in named)
    return [each for each in dict.fromkeys(columns) if each != USUAL]


def read_beside(adapter: Adapter, file: Path, *, quiet: bool = False) -> list[Record]:
    """Its examples, which may have the columns of any of its training data."""
    return read_records(file, columns_in(file, named_columns(adapter.declared.train)), quiet=quiet)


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
            columns = columns_in(file, [columns])
        random.Random(seed).shuffle(records := read_training_records(file, columns, quiet=quiet))
        count = int(len(records) * share)
        learnt, kept = learnt + records[count:], kept + records[:count]
    return learnt, kept
