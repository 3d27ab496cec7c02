"""A whole table in one JSON object, as pandas' `to_json` and a dataset's `to_dict` write it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from okazu.errors import OkazuError
from okazu.records.row import is_message


def frame_records(value: object, *, is_alone: bool) -> Iterable[object] | None:
    """The table's records, or None if the value is itself a record.

    A record's fields may be lists or objects too. So only row numbers mark a table in a file that
    holds other values as well.
    """
    if not isinstance(value, dict) or not value:
        return None
    if _are_row_numbers(value):  # orient="index", or a Series
        return value.values()
    if (index := _shared_keys(value)) and _are_row_numbers(index):  # orient="columns"
        return ({name: column[key] for name, column in value.items()} for key in index)
    if not is_alone:
        return None
    if len(index) > 1 and len(value) > 1:
        raise OkazuError(
            "This JSON object could be one record, or a table with named rows. Put the records in "
            "a list, as pandas does with `to_json(orient='records')`."
        )
    if isinstance(data := value.get("data"), list):
        if value.keys() == {"schema", "data"}:  # orient="table"
            return data
        is_split = value.keys() - {"index"} == {"columns", "data"}  # orient="split"
        if is_split and _are_even([value["columns"], *data]):
            return _named(value["columns"], data)
    columns = list(value.values())
    if _are_even(columns) and columns[0]:
        top = [column[0] for column in columns]
        if any(isinstance(cell, str | list) for cell in top) and not any(map(is_message, top)):
            return _named(value, zip(*columns, strict=True))
    return None


def _are_row_numbers(keys: Iterable[str]) -> bool:
    return all(key.isdecimal() for key in keys)


def _shared_keys(value: Mapping[str, Any]) -> Collection[str]:
    first, *others = (each.keys() if isinstance(each, dict) else () for each in value.values())
    return first if all(each == first for each in others) else ()


def _are_even(lists: list[Any]) -> bool:
    return all(isinstance(each, list) and len(each) == len(lists[0]) for each in lists)


def _named(names: Iterable[object], rows: Iterable[Iterable[object]]) -> Iterable[object]:
    return (dict(zip(map(str, names), row, strict=True)) for row in rows)
