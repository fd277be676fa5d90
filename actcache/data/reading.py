"""From a file, a Hugging Face dataset or an iterable to checked rows."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from actcache.data.cells import cell_messages
from actcache.data.labels import read_labels
from actcache.data.layout import Layout, find_layout
from actcache.data.messages import ROLE_ALIASES
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed, located, shown
from actcache.data.row import Message, Row
from actcache.data.sources import read_records, source_name
from actcache.data.tools import read_tools
from actcache.data.turn_labels import label_from_turns
from actcache.data.values import as_name, is_blank, json_value, unique_keys
from actcache.errors import UserError
from actcache.support.terminal import log

_SPEAKERS = {"system": "system", "response": "assistant", "chosen": "assistant", "rejected": "assistant"}
_MEANINGFUL_COLUMNS = ("group", "language", "source")


def read_rows(
    data: str | os.PathLike | Iterable[Mapping[str, Any] | Row], options: DataOptions | None = None
) -> list[Row]:
    """Read and check every row, and log how the columns and the labels were understood."""
    options = options or DataOptions()
    source = source_name(data)
    records = [_checked(record) for record in read_records(data, options)]
    if not records:
        raise UserError(f"{source} has no rows. A table needs a header with at least one row beneath it.")
    if any(isinstance(record.cells, Row) for record in records):
        return _ready_rows(records, options)

    layout = find_layout(source, records, options)
    log.info("%s: %s", source, layout)
    labels = read_labels(records, layout.columns.get("label"), options)
    rows: list[Row] = []
    for number, (record, label) in enumerate(zip(records, labels, strict=True)):
        with located(record.place):
            rows += _rows_of(record.cells, number, label, layout, options)
    if unusual := {message.role for row in rows for message in row.messages} - ROLE_ALIASES.keys():
        log.info("Roles other than system, user, assistant and tool, kept as typed: %s", listed(sorted(unusual)))
    return rows


def read_row(cells: Mapping[str, Any]) -> Row:
    """One unlabelled row, without a note on how it was understood."""
    options, record = DataOptions(), _checked(Record("the prompt", cells))
    with located(record.place):
        return next(_rows_of(record.cells, 0, None, find_layout(record.place, [record], options), options))


def _checked(record: Record) -> Record:
    """The record as JSON values, without its blank cells, which formats spell in different ways."""
    place, cells = record
    with located(place):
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
        filled = [(_column_name(name), value) for name, value in json_value(cells).items() if not is_blank(value)]
        return Record(place, unique_keys(filled))


def _column_name(name: str) -> str:
    name = name.strip()
    return name.lower() if name.lower() in _MEANINGFUL_COLUMNS else name


def _rows_of(
    cells: dict[str, Any], number: int, label: int | None, layout: Layout, options: DataOptions
) -> Iterator[Row]:
    cell_of = {part: cells.get(column) for part, column in layout.columns.items()}
    parts = {
        part: cell_messages(
            cell_of.get(part),
            _SPEAKERS.get(part, "user"),
            decode=part in layout.decoded,
            ignore_unknown_fields=options.ignore_unknown_fields,
        )
        for part in ("system", *layout.shape.required, *layout.shape.optional)
    }
    conversations = layout.shape.build(parts)
    row_id = as_name(cell_of.get("id"), "the id") or str(number)
    tools = read_tools(cell_of.get("tools"))
    used = set(layout.columns.values())
    columns = {name: value for name, value in cells.items() if name not in used}
    if len(conversations) > 1:
        if "label" in layout.columns:
            raise UserError(
                "one label for two conversations is ambiguous. Pick one side with --messages-column or "
                "--response-column, or pass --label-column ''."
            )
        columns.setdefault("group", _group_of(next(iter(conversations.values()))))
    for ending, messages in conversations.items():
        _require_text(messages)
        system = [message for message in parts["system"] if [message] != messages[:1]]
        row = Row(
            id=row_id + ending,
            messages=(*system, *messages),
            label=label,
            tools=tools,
            columns=dict(columns),
            label_column=layout.columns.get("label"),
            label_value=cell_of.get("label"),
        )
        yield _with_label_from_turns(row)


def _with_label_from_turns(row: Row) -> Row:
    implied = label_from_turns(row.messages)
    if row.label == 0 and implied == 1:
        raise UserError("the row's label is 0, but one of its turns or spans is marked. Correct one of the two.")
    return replace(row, label=implied) if row.label is None else row


def _group_of(messages: Sequence[Message]) -> str:
    """Named after the opening request: row numbers would tie unrelated pairs in different files together."""
    opening = next((message.content for message in messages if message.role == "user"), "")
    return hashlib.sha256(opening.encode()).hexdigest()[:16]


def _require_text(messages: Sequence[Message]) -> None:
    if not any(message.content.strip() or message.reasoning.strip() or message.tool_calls for message in messages):
        raise UserError("the conversation has no text. Fill it in, or remove the row.")


def _ready_rows(records: list[Record], options: DataOptions) -> list[Row]:
    for place, row in records:
        with located(place):
            if not isinstance(row, Row):
                raise UserError("Row objects and mappings are mixed. Pass one kind.")
            _require_text(row.messages)
    if options == DataOptions() and all(row.label in (0, 1) for _, row in records):
        return [row for _, row in records]  # there is no mapping to report
    labelled = options.label_column != "" and any(row.label is not None for _, row in records)
    label_cells = [Record(place, {"label": row.label}) for place, row in records]
    labels = read_labels(label_cells, "label" if labelled else None, options)
    return [_with_label_from_turns(replace(row, label=label)) for (_, row), label in zip(records, labels, strict=True)]
