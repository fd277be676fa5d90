"""Rows and fields that lie inside other fields: along a path such as `results.0.text`, or written out in a cell."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from actcache.data.apis import common_row
from actcache.data.options import DataOptions
from actcache.data.values import Record, is_blank, listed, located, looks_written, parsed_if_written, plain_name, shown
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


def with_envelopes_parsed(records: Iterator[Record], options: DataOptions) -> Iterator[Record]:
    """The records, with each column of written-out objects parsed if an API knows them.

    Every cell of the column must be one, so that a single prompt or reply cannot pass itself off as a log.
    """
    first = next(records, None)
    if first is None:
        return
    if options.names_the_conversation or not any(map(looks_written, _cells(first).values())):
        yield from chain([first], records)  # one by one, since a log's records can be far larger than its rows
        return
    table = [first, *records]
    as_typed = {plain_name(name) for name in options.named_columns}
    for record in table:
        as_typed.update(plain_name(name) for name, cell in _cells(record).items() if _is_plain_text(cell))
    for record in table:
        written = [name for name, cell in _cells(record).items() if looks_written(cell)]
        parsed = {name: parsed_if_written(record.cells[name]) for name in written if plain_name(name) not in as_typed}
        with located(record.place):
            known = _known_to_an_api(record.cells, parsed, options) if parsed else {}
        yield Record(record.place, record.cells | known) if known else record


def _cells(record: Record) -> Mapping[str, Any]:
    return record.cells if isinstance(record.cells, Mapping) else {}


def _is_plain_text(cell: Any) -> bool:
    return isinstance(cell, str) and not (is_blank(cell) or cell in ("[]", "{}") or looks_written(cell))


def _known_to_an_api(cells: dict[str, Any], parsed: dict[str, Any], options: DataOptions) -> dict[str, Any]:
    """Those of the parsed cells that a translation opens or moves."""
    translated = common_row(with_nested_fields(cells | parsed, options.named_columns))
    return {name: value for name, value in parsed.items() if translated.get(name) != value}
