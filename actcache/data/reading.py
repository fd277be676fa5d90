"""From a file, a Hugging Face dataset or an iterable to checked rows."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from actcache.data.apis import common_row, with_usual_paths
from actcache.data.apis.api import ROLE_ALIASES, has_role, is_message, is_messages
from actcache.data.apis.envelopes import is_blocked, only_reply, request_in
from actcache.data.cells import cell_messages, decoded
from actcache.data.columns import Layout, find_layout, is_telling, usual_part, with_prompts_merged
from actcache.data.labels import CONTRADICTION, label_from_turns, read_labels
from actcache.data.messages import read_tools, split_tool_definitions
from actcache.data.nesting import log_entries, model_calls, nested_rows, with_envelopes_parsed, with_nested_fields
from actcache.data.options import DataOptions
from actcache.data.row import Message, Row
from actcache.data.shapes import REQUEST_PARTS, Parts, speaker_of
from actcache.data.sources import read_records, source_name
from actcache.data.unread import refuse_unread_text
from actcache.data.values import (
    Record,
    as_name,
    is_blank,
    is_texts,
    json_value,
    listed,
    located,
    longest_text,
    parse_written,
    shown,
    unique_keys,
)
from actcache.errors import UserError
from actcache.support.terminal import log

Data = str | os.PathLike | Iterable[Mapping[str, Any] | Row]

_OF_A_REQUEST = ("system", "tools", "template_options", "response")  # what it may hold besides its messages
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
    records = model_calls(source, (entry for record in records for entry in log_entries(record)))
    records = (with_nested_fields(record, options.named_columns) for record in records)
    checked = [_checked(record, options) for record in with_envelopes_parsed(records, options)]
    if not checked:
        raise UserError(f"{source} has no rows. A table needs a header with at least one row beneath it.")
    return checked if has_ready_rows(checked) else with_prompts_merged(checked, options)


def has_ready_rows(records: Sequence[Record]) -> bool:
    return any(isinstance(record.cells, Row) for record in records)


def rows_of_records(source: str, records: list[Record], options: DataOptions) -> list[Row]:
    if has_ready_rows(records):
        return _ready_rows(records, options)
    layout = find_layout(source, records, options)
    log.info("%s: %s", source, layout)
    labels = read_labels(records, layout.columns.get("label"), options)
    rows: list[Row] = []
    first_rows = []
    for number, (record, label) in enumerate(zip(records, labels, strict=True)):
        with located(record.place):
            built = build_rows(record.cells, layout, options, number=number, label=label)
        rows += built
        first_rows.append(built[0])
    refuse_unread_text(source, records, first_rows, layout, options)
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
        return build_rows(record.cells, layout, options, number=0, label=None, is_live=True)[0]


def _checked(record: Record, options: DataOptions) -> Record:
    """The record as JSON values in the common form, without its blank cells, which formats spell in different ways."""
    cells = record.cells
    with located(record.place):
        if isinstance(cells, Row):
            json_value(vars(cells) | {"messages": [message.as_read() for message in cells.messages]})
            return record
        if isinstance(cells, list):
            if cells and all(isinstance(item, dict) and _is_row(item, options) for item in cells):
                raise UserError("this is a list of rows. If it is the whole file, pass --file-format json.")
            cells = {"messages": cells}
        if not isinstance(cells, Mapping):
            raise UserError(
                f'{shown(cells)} is not a row. Write each as an object such as {{"text": ...}}; '
                "for a pandas DataFrame, pass frame.to_dict('records')."
            )
        cells = json_value(_translated(dict(cells), options))
        filled = [(_column_name(name), value) for name, value in cells.items() if not is_blank(value)]
        return Record(record.place, unique_keys(filled))


def _is_row(fields: dict[str, Any], options: DataOptions) -> bool:
    return not has_role(fields) and not is_message(fields) and any(is_telling(str(key), options) for key in fields)


def _translated(cells: dict[str, Any], options: DataOptions) -> dict[str, Any]:
    """What the user named is set aside first, so that no API's translation moves or drops it."""
    cells = {name: value for name, value in cells.items() if value is not None}
    named = {name: cells[name] for name in options.named_columns if name in cells}
    return with_usual_paths(cells if options.names_the_conversation else common_row(cells)) | named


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
    cells: dict[str, Any],
    layout: Layout,
    options: DataOptions,
    *,
    number: int,
    label: int | None,
    is_live: bool = False,
) -> list[Row]:
    """One row, or two for a preference pair. `number` is the id of a record that has none.

    A live prompt comes from no tracer, so its turns stay turns, whatever they say.
    """
    cell_of = _opened_cells(cells, layout, options)
    tools = read_tools(cell_of.get("tools"))
    parts = {}
    for part in ("system", *layout.shape.parts):
        messages = cell_messages(cell_of.get(part), speaker_of(part), options.ignore_unknown_fields)
        parts[part], logged_tools = (messages, ()) if is_live else split_tool_definitions(messages)
        tools += tuple(tool for tool in logged_tools if tool not in tools)
    conversations = layout.shape.build(parts)
    columns = {name: value for name, value in cells.items() if name not in layout.columns.values()}
    if len(conversations) > 1:
        if "label" in layout.columns:
            option = "--response-column" if layout.columns.keys() & set(REQUEST_PARTS) else "--messages-column"
            raise UserError(
                f"one label for two conversations is ambiguous. Pick one side, as with {option} "
                f"{shown(layout.columns['chosen'])}, or pass --label-column ''."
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
            tools=tools,
            columns=dict(columns),
            label_column=layout.columns.get("label"),
            label_value=None if label is None else cell_of.get("label"),
            template_options=_template_options(cell_of.get("template_options")),
        )
        rows.append(with_label_from_turns(row))
    return rows


def _opened_cells(cells: dict[str, Any], layout: Layout, options: DataOptions) -> dict[str, Any]:
    """Each part's cell, decoded and out of its wrappers. A request brings its system prompt and tools with it."""
    cell_of = {part: cells.get(column) for part, column in layout.columns.items()}
    for part in layout.decoded:
        cell_of[part] = decoded(cell_of[part], speaker_of(part))
    for part in layout.shape.parts:
        cell: Any = cell_of.get(part)
        column = layout.columns.get(part, part)
        if speaker_of(part) == "assistant":
            cell = [] if is_blocked(cell) else only_reply(cell, column) or cell
        elif part == "context" and is_texts(cell):
            cell = "\n\n".join(cell)
        elif request := request_in(cell):
            found = {usual_part(key): value for key, value in _translated(request, DataOptions()).items()}
            cell = found.get("messages") or found.get("input") or found.get("prompt")
            lacking = [each for each in _OF_A_REQUEST if options.column_of(each) is None and not cell_of.get(each)]
            cell_of |= {each: found.get(each) for each in lacking}
        _refuse_other_values(cell, part, column)
        cell_of[part] = cell
    return cell_of


def _refuse_other_values(cell: Any, part: str, column: str) -> None:
    """Of an object that is no message, or a list of replies, the user has to name the field to read."""
    if isinstance(cell, dict) and cell and not (is_message(cell) or has_role(cell)):
        paths = [f"{column}.{key}" for key, value in cell.items() if is_messages(value)]
    elif part == "response" and is_texts(cell):
        paths = [f"{column}.0"]
    else:
        return
    path = paths[0] if paths else longest_text(cell, column)[0]
    option = part if hasattr(DataOptions, f"{part}_column") else "messages"
    raise UserError(
        f"{shown(column)} holds {shown(cell)}, which is neither text nor a message. "
        f"Name the field to read, as with --{option}-column {path!r}."
    )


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
