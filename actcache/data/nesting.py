"""Rows and fields that lie inside other fields, named by a path such as `results.0.text`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from actcache.data.record import Record, listed, shown
from actcache.data.written import parsed_if_written
from actcache.errors import UserError


def nested_rows(record: Record, path: str) -> Iterator[Record]:
    """A row for each item of the lists along the path. Each keeps the fields round it, unless it has its own."""
    key, _, rest = path.partition(".")
    if not isinstance(record.cells, Mapping) or key not in record.cells:
        found = listed(record.cells) if isinstance(record.cells, Mapping) else shown(record.cells)
        raise UserError(f"{record.place}: --rows names {shown(key)}, but the fields there are {found}.")
    outer = {name: value for name, value in record.cells.items() if name != key}
    nested = parsed_if_written(record.cells[key])
    items = nested if isinstance(nested, list) else [nested]
    for number, item in enumerate(items, 1):
        inner = Record(f"{record.place}, {key} {number}", outer | _as_cells(item, key))
        if rest:
            yield from nested_rows(inner, rest)
        else:
            yield inner


def _as_cells(item: Any, key: str) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    return {"messages": item} if isinstance(item, list) else {key: item}


def with_nested_fields(cells: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """The cells, with what each path leads to moved into a column of that name."""
    for path in paths:
        if path not in cells:
            value, rest = _taken(cells, path.split("."))
            if value is not None:
                cells = rest | {path: value}
    return cells


def _taken(holder: Any, keys: list[str]) -> tuple[Any, Any]:
    """The value that the keys lead to, or None; and a copy of the holder without it."""
    if not keys:
        return holder, None
    holder = parsed_if_written(holder)
    key: Any = keys[0]
    if isinstance(holder, list) and key.isdecimal() and int(key) < len(holder):
        key = int(key)
    elif not (isinstance(holder, dict) and key in holder):
        return None, holder
    rest = holder.copy()
    value, rest[key] = _taken(holder[key], keys[1:])
    return value, rest
