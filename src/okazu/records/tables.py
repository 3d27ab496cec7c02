"""The rows of a Parquet file or of an Excel workbook."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.images import data_url
from okazu.records.csv_rows import column_names
from okazu.records.files import MAX_BYTES
from okazu.records.headers import WITHIN_LINES, NamesFit
from okazu.records.row import Row, row_of

SUFFIXES = (".parquet", ".pq", ".xlsx", ".xlsm")
_MOST_UNPACKED = 4 * MAX_BYTES


def table_rows(path: Path, fits: NamesFit, no_header: str) -> Iterator[Row]:
    is_excel = path.suffix.lower().startswith(".xls")
    return _excel_rows(path, fits, no_header) if is_excel else _parquet_rows(path)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _check_size(path, sum(group.total_byte_size for group in groups))
            records = chain.from_iterable(each.to_pylist() for each in file.iter_batches(64))
            for number, record in enumerate(records, 1):
                row = row_of(number, _plain(record))
                yield Row(number, row.fields, row.problem, row.given, counted=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise OkazuError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None


def _excel_rows(path: Path, fits: NamesFit, no_header: str) -> Iterator[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(each.file_size for each in archive.infolist()))
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise OkazuError(
            f"{path} is not an Excel workbook ({error}). Save it again as .xlsx, with no password."
        ) from None
    try:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs write a size that is too small.
        shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        found = {sheet: top for sheet in shown if (top := _header_row(sheet, fits))}
        if not found:
            raise OkazuError(f"{path}: {no_header}")
        if len(found) > 1:
            titles = " and ".join(sheet.title for sheet in found)
            raise OkazuError(f"{path}: The sheets {titles} each hold a table. Keep one of them.")
        [(sheet, top)] = found.items()
        rows = sheet.iter_rows(min_row=top, values_only=True)
        names = column_names(_texts(next(rows)), f"{path}:{top}")
        for number, cells in enumerate(rows, top + 1):
            if any(text.strip() for text in _texts(cells)):
                yield row_of(
                    number, dict(zip(names, chain(_texts(cells), repeat("")), strict=False))
                )
    finally:
        book.close()


def _header_row(sheet: Any, fits: NamesFit) -> int | None:
    """A title may hold a column's name too, so a wider row right below it wins."""
    top = islice(sheet.iter_rows(values_only=True), WITHIN_LINES)
    rows = [{key_spelling(text) for text in _texts(cells) if text.strip()} for cells in top]
    fitting = [number for number, names in enumerate(rows, 1) if fits(names)]
    if len(fitting) > 1 and len(rows[fitting[0] - 1]) == 1 < len(rows[fitting[1] - 1]):
        return fitting[1]
    return next(iter(fitting), None)


def _texts(cells: Sequence[object]) -> list[str]:
    """As a CSV of the same sheet would hold them."""

    def text(cell: object) -> str:
        if isinstance(cell, datetime) and cell.time() == time():
            cell = cell.date()
        return "" if cell is None else str(cell).upper() if isinstance(cell, bool) else str(cell)

    return list(map(text, cells))


def _plain(record: dict[str, Any]) -> Any:
    """Parquet gives every object in a column the same keys, with nulls for those that it lacked."""
    text = json.dumps(record, default=lambda v: (isinstance(v, bytes) and data_url(v)) or str(v))
    value = json.loads(
        text, object_hook=lambda each: {k: v for k, v in each.items() if v is not None}
    )
    return dict.fromkeys(record) | value


def _check_size(path: Path, size: int) -> None:
    if size > _MOST_UNPACKED:
        raise OkazuError(f"{path} unpacks to over {_MOST_UNPACKED // 10**9} GB. Use a part of it.")
