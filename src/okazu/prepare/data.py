"""An adapter's files of records, each with its columns."""

import random
from collections.abc import Sequence
from pathlib import Path

from okazu.catalog.project import Adapter
from okazu.catalog.sections import DataFile, Training
from okazu.prepare.context import Context
from okazu.progress import note
from okazu.records.columns import USUAL, Columns
from okazu.records.reading import Record, columns_in, read_records, read_training_records
from okazu.store.digests import digest_of


def named_columns(how: Training | None) -> list[Columns]:
    named: list[DataFile | Training] = [*how.files, how] if how else []
    columns = (Columns(each.prompt_column, each.answer_column) for each in named)
    return [each for each in dict.fromkeys(columns) if each != USUAL]


def read_beside(adapter: Adapter, file: Path, *, quiet: bool = False) -> list[Record]:
    """Its examples, which may have columns of their own, or those of any of its training data."""
    return read_records(file, columns_in(file, known_columns(adapter)), quiet=quiet)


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
            columns = columns_in(file, [columns])
        random.Random(seed).shuffle(records := read_training_records(file, columns, quiet=quiet))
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


def _asked(record: Record) -> tuple[str, ...]:
    return tuple(message.content for message in record.messages[:-1])
