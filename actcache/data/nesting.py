"""Rows and fields that lie inside others: along a path, among the entries of a log, or written out in a cell."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from actcache.data.apis import common_row, entries_in, is_model_call
from actcache.data.options import DataOptions
from actcache.data.values import (
    Record,
    is_blank,
    listed,
    located,
    looks_written,
    parsed_if_written,
    plain_name,
    shown,
    split_off,
)
from actcache.errors import UserError
from actcache.support.terminal import log


def nested_rows(record: Record, path: str, around: Mapping[str, Any] | None = None) -> Iterator[Record]:
    """A row for each item of the lists along the path. Each keeps the fields round it, unless it has its own."""
    key, _, rest = path.partition(".")
    if not isinstance(record.cells, Mapping) or key not in record.cells:
        found = listed(record.cells) if isinstance(record.cells, Mapping) else shown(record.cells)
        raise UserError(f"{record.place}: --rows names {shown(key)}, but the fields there are {found}.")
    outer = dict(around or {}) | {name: value for name, value in record.cells.items() if name != key}
    nested = parsed_if_written(record.cells[key])
    items = nested if isinstance(nested, list) else [nested]
    for number, item in enumerate(items, 1):
        place = f"{record.place}, {key} {number}"
        if rest:
            yield from nested_rows(Record(place, _as_cells(item, key)), rest, outer)
        else:
            yield Record(place, outer | _as_cells(item, key))


def _as_cells(item: Any, key: str) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    return {"messages": item} if isinstance(item, list) else {key: item}


def with_nested_fields(record: Record, paths: Iterable[str]) -> Record:
    """The record, with what each path leads to moved into a column of that name."""
    cells = record.cells
    for path in paths if isinstance(cells, dict) else ():
        if path not in cells:
            value, rest = split_off(cells, path)
            if value is not None:
                cells = rest | {path: value}
    return Record(record.place, cells)


def model_calls(source: str, records: Iterable[Record]) -> Iterator[Record]:
    """A log also has entries for other things than calls of a model. They are rows only if it has no calls."""
    waiting: list[tuple[Record, bool | None]] = []
    left_out = 0
    has_calls = False
    for record in records:
        with located(record.place):
            is_call = is_model_call(record.cells) if isinstance(record.cells, dict) else None
        has_calls = has_calls or is_call is True
        waiting.append((record, is_call))
        if has_calls or waiting[0][1] is None:
            yield from (each for each, answer in waiting if answer is not False)
            left_out += sum(answer is False for _, answer in waiting)
            waiting.clear()
    yield from (record for record, _ in waiting)
    if left_out:
        log.warning(f"{source}: left out {left_out:,} entries of the log that are not finished calls of a model.")


def log_entries(record: Record) -> Iterator[Record]:
    with located(record.place):
        entries = entries_in(record.cells) if isinstance(record.cells, dict) else [record.cells]
    for number, cells in enumerate(entries, 1):
        yield Record(record.place if len(entries) == 1 else f"{record.place}, entry {number}", cells)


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
            known = _known_to_an_api(record.cells, parsed) if parsed else {}
        yield Record(record.place, record.cells | known) if known else record


def _cells(record: Record) -> Mapping[str, Any]:
    return record.cells if isinstance(record.cells, Mapping) else {}


def _is_plain_text(cell: Any) -> bool:
    return isinstance(cell, str) and not (is_blank(cell) or cell in ("[]", "{}") or looks_written(cell))


def _known_to_an_api(cells: dict[str, Any], parsed: dict[str, Any]) -> dict[str, Any]:
    """Those of the parsed cells that a translation opens or moves."""
    translated = common_row(cells | parsed)
    return {name: value for name, value in parsed.items() if translated.get(name) != value}
