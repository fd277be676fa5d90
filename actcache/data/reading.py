"""From a file, a Hugging Face dataset or an iterable to checked rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from actcache.data.apis import common_row
from actcache.data.building import build_rows, require_text, with_label_from_turns
from actcache.data.envelopes import with_envelopes_parsed
from actcache.data.labels import read_labels
from actcache.data.layout import find_layout
from actcache.data.messages import ROLE_ALIASES
from actcache.data.nesting import nested_rows, with_nested_fields
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed, located, shown
from actcache.data.row import Row
from actcache.data.sources import read_records, source_name
from actcache.data.values import is_blank, json_value, unique_keys
from actcache.errors import UserError
from actcache.support.terminal import log

Data = str | os.PathLike | Iterable[Mapping[str, Any] | Row]

_MEANINGFUL_COLUMNS = ("group", "language", "source")


def read_rows(data: Data, options: DataOptions | None = None) -> list[Row]:
    """Read and check every row, and log how the columns and the labels were understood."""
    options = options or DataOptions()
    return rows_of_records(source_name(data), checked_records(data, options), options)


def checked_records(data: Data, options: DataOptions) -> list[Record]:
    """Each row's cells by column, as JSON values, before any column has a meaning."""
    records: Iterator[Record] = read_records(data, options)
    if options.rows:
        records = (inner for record in records for inner in nested_rows(record, options.rows))
    checked = [_checked(record, options) for record in with_envelopes_parsed(records, options)]
    if not checked:
        raise UserError(f"{source_name(data)} has no rows. A table needs a header with at least one row beneath it.")
    return checked


def rows_of_records(source: str, records: list[Record], options: DataOptions) -> list[Row]:
    if any(isinstance(record.cells, Row) for record in records):
        return _ready_rows(records, options)
    layout = find_layout(source, records, options)
    log.info("%s: %s", source, layout)
    labels = read_labels(records, layout.columns.get("label"), options)
    rows: list[Row] = []
    for number, (record, label) in enumerate(zip(records, labels, strict=True)):
        with located(record.place):
            rows += build_rows(record.cells, layout, options, number=number, label=label)
    unusual_roles = {message.role for row in rows for message in row.messages} - ROLE_ALIASES.keys()
    if unusual_roles:
        log.info("Roles other than system, user, assistant and tool, kept as typed: %s", listed(sorted(unusual_roles)))
    return rows


def read_row(cells: Mapping[str, Any]) -> Row:
    """One row, without a note on how it was understood."""
    options = DataOptions()
    record = _checked(Record("the prompt", cells), options)
    layout = find_layout(record.place, [record], options)
    with located(record.place):
        return build_rows(record.cells, layout, options, number=0, label=None)[0]


def _checked(record: Record, options: DataOptions) -> Record:
    """The record as JSON values in the common form, without its blank cells, which formats spell in different ways."""
    cells = record.cells
    with located(record.place):
        if isinstance(cells, Row):
            json_value(asdict(cells))
            return record
        if isinstance(cells, list):
            cells = {"messages": cells}
        if not isinstance(cells, Mapping):
            raise UserError(
                f'{shown(cells)} is not a row. Write each as an object such as {{"text": ...}}; '
                "for a pandas DataFrame, pass frame.to_dict('records')."
            )
        cells = json_value(_translated(dict(cells), options))
        filled = [(_column_name(name), value) for name, value in cells.items() if not is_blank(value)]
        return Record(record.place, unique_keys(filled))


def _translated(cells: dict[str, Any], options: DataOptions) -> dict[str, Any]:
    """What the user named is set aside first, so that no API's translation moves or drops it."""
    cells = {name: value for name, value in cells.items() if value is not None}
    cells = with_nested_fields(cells, options.named_columns)
    if options.names_the_conversation:
        return cells
    named = {name: cells[name] for name in options.named_columns if name in cells}
    return common_row(cells) | named


def _column_name(name: str) -> str:
    name = name.strip()
    return name.lower() if name.lower() in _MEANINGFUL_COLUMNS else name


def _ready_rows(records: list[Record], options: DataOptions) -> list[Row]:
    """Rows that a program made as `Row` objects need only their checks, and any label options."""
    for record in records:
        with located(record.place):
            if not isinstance(record.cells, Row):
                raise UserError("Row objects and mappings are mixed. Pass one kind.")
            require_text(record.cells.messages)
    rows = [record.cells for record in records]
    if options != DataOptions() or any(row.label not in (0, 1, None) for row in rows):
        has_labels = options.label_column != "" and any(row.label is not None for row in rows)
        label_cells = [Record(record.place, {"label": record.cells.label}) for record in records]
        labels = read_labels(label_cells, "label" if has_labels else None, options)
        rows = [replace(row, label=label) for row, label in zip(rows, labels, strict=True)]
    return [with_label_from_turns(row) for row in rows]
