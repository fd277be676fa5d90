"""From a file, a Hugging Face dataset or an iterable to checked rows."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from actcache.data.apis import common_row
from actcache.data.columns import Layout, find_layout
from actcache.data.conversations import REQUEST_PARTS, Parts, cell_messages, speaker_of
from actcache.data.labels import CONTRADICTION, label_from_turns, read_labels
from actcache.data.messages import ROLE_ALIASES, read_tools
from actcache.data.nesting import nested_rows, with_envelopes_parsed, with_nested_fields
from actcache.data.options import DataOptions
from actcache.data.row import Message, Row
from actcache.data.sources import read_records, source_name
from actcache.data.values import (
    Record,
    as_name,
    is_blank,
    json_value,
    listed,
    located,
    parse_written,
    shown,
    unique_keys,
)
from actcache.errors import UserError
from actcache.support.terminal import log

Data = str | os.PathLike | Iterable[Mapping[str, Any] | Row]

_MEANINGFUL_COLUMNS = ("group", "language", "source")


def read_rows(data: Data, options: DataOptions | None = None) -> list[Row]:
    """Read and check every row, and log how the columns and the labels were understood."""
    options = options or DataOptions()
    source = source_name(data)
    return rows_of_records(source, checked_records(source, read_records(data, options), options), options)


def checked_records(source: str, records: Iterator[Record], options: DataOptions) -> list[Record]:
    """Each row's cells by column, as JSON values, before any column has a meaning."""
    if options.rows:
        records = (inner for record in records for inner in nested_rows(record, options.rows))
    checked = [_checked(record, options) for record in with_envelopes_parsed(records, options)]
    if not checked:
        raise UserError(f"{source} has no rows. A table needs a header with at least one row beneath it.")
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


def build_rows(
    cells: dict[str, Any], layout: Layout, options: DataOptions, *, number: int, label: int | None
) -> list[Row]:
    """One row, or two for a preference pair. `number` is the id of a record that has none."""
    cell_of = {part: cells.get(column) for part, column in layout.columns.items()}
    cell_of["context"] = _joined_passages(cell_of.get("context"))
    parts = {
        part: cell_messages(
            cell_of.get(part),
            speaker_of(part),
            decode=part in layout.decoded,
            ignore_unknown_fields=options.ignore_unknown_fields,
        )
        for part in ("system", *layout.shape.parts)
    }
    conversations = layout.shape.build(parts)
    columns = {name: value for name, value in cells.items() if name not in layout.columns.values()}
    if len(conversations) > 1:
        if "label" in layout.columns:
            raise UserError(
                "one label for two conversations is ambiguous. Pick one side with --messages-column or "
                "--response-column, or pass --label-column ''."
            )
        columns.setdefault("group", _group_of(next(iter(conversations.values()))))

    # Gemini gives its system instruction the role of the user.
    system = [replace(message, role="system") for message in parts["system"]]
    rows = []
    for ending, messages in conversations.items():
        require_text(messages)
        _require_request(parts, layout, messages)
        row = Row(
            id=(as_name(cell_of.get("id"), "the id") or str(number)) + ending,
            messages=(*(message for message in system if message != messages[0]), *messages),
            label=label,
            tools=read_tools(cell_of.get("tools")),
            columns=dict(columns),
            label_column=layout.columns.get("label"),
            label_value=None if label is None else cell_of.get("label"),
            template_options=_template_options(cell_of.get("template_options")),
        )
        rows.append(with_label_from_turns(row))
    return rows


def _joined_passages(cell: Any) -> Any:
    is_passages = isinstance(cell, list) and all(isinstance(item, str) for item in cell)
    return "\n\n".join(cell) if is_passages else cell


def with_label_from_turns(row: Row) -> Row:
    implied = label_from_turns(row.messages)
    if row.label == 0 and implied == 1:
        raise UserError(CONTRADICTION)
    return replace(row, label=implied) if row.label is None else row


def require_text(messages: Sequence[Message]) -> None:
    if not any(message.content.strip() or message.reasoning.strip() or message.tool_calls for message in messages):
        raise UserError("the conversation has no text. Fill it in, or remove the row.")


def _require_request(parts: Parts, layout: Layout, messages: Sequence[Message]) -> None:
    """A blank prompt beside a reply is a slip in the file, not an exchange that the assistant opens."""
    request_parts = [part for part in REQUEST_PARTS if part in layout.columns]
    is_unasked = bool(request_parts) and not any(parts[part] for part in request_parts)
    side_has_request = "chosen" in parts and messages[0].role != "assistant"
    if is_unasked and not side_has_request and messages[-1].role == "assistant":
        column = layout.columns[request_parts[0]]
        raise UserError(f"{shown(column)} is blank, so the reply answers nothing. Fill it in, or remove the row.")


def _template_options(cell: Any) -> dict[str, Any]:
    remedy = 'Write chat_template_kwargs as an object, such as {"enable_thinking": false}.'
    given = parse_written(cell, remedy) if isinstance(cell, str) else cell or {}
    if not isinstance(given, dict):
        raise UserError(f"{shown(cell)} is not a set of template options. {remedy}")
    return given


def _group_of(messages: Sequence[Message]) -> str:
    """Named after the opening request: row numbers would tie unrelated pairs in different files together."""
    opening = next((message.content for message in messages if message.role == "user"), "")
    return hashlib.sha256(opening.encode()).hexdigest()[:16]
