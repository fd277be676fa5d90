"""An API's requests and replies in a table, whose cells hold them as text."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from actcache.data.apis import common_row
from actcache.data.names import plain_name
from actcache.data.nesting import with_nested_fields
from actcache.data.options import DataOptions
from actcache.data.record import Record, located
from actcache.data.values import is_blank
from actcache.data.written import looks_written, parsed_if_written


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
