"""From one record's cells, once each column has a meaning, to its rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from actcache.data.cells import cell_messages
from actcache.data.layout import Layout
from actcache.data.options import DataOptions
from actcache.data.record import shown
from actcache.data.row import Message, Row
from actcache.data.shapes import REQUEST_PARTS, Parts, speaker_of
from actcache.data.tools import read_tools
from actcache.data.turn_labels import label_from_turns
from actcache.data.values import as_name
from actcache.data.written import parse_written
from actcache.errors import UserError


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
        raise UserError("the row's label is 0, but one of its turns or spans is marked. Correct one of the two.")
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
