"""The messages in one cell: a list, that list written as a string, a transcript, or plain text."""

import ast
import re
from typing import Any

from actcache.data.messages import ROLE_KEYS, read_messages
from actcache.data.row import Message
from actcache.data.values import as_text, is_blank, json_value, parse_json
from actcache.errors import UserError

_LIST_START = re.compile(r"""\s*\[\s*\{\s*(["'])""")
_MESSAGE_KEY = re.compile(rf"""["']({"|".join(ROLE_KEYS)}|content|parts)["']\s*:""", re.IGNORECASE)
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
_REMEDY = "If the cell was cut short, export it again; if it is meant as plain text, pass --text-column."


def is_written_conversation(cell: Any) -> bool:
    return isinstance(cell, str) and (_is_written_list(cell) or _is_transcript(cell))


def cell_messages(cell: Any, role: str, *, decode: bool, ignore_unknown_fields: bool) -> list[Message]:
    """Plain text is one message from `role`, and so is any other string unless `decode` is set."""
    if decode and isinstance(cell, str):
        if _is_transcript(cell):
            _, *pieces = _TRANSCRIPT_TURN.split("\n\n" + cell.lstrip())
            cell = [{"role": name, "content": text} for name, text in zip(pieces[::2], pieces[1::2], strict=True)]
        elif _is_written_list(cell) or cell.strip() == "[]":
            cell = _parse_list(cell)
    if role != "user" and _is_content(cell):
        cell = {"role": role, "content": cell}
    if isinstance(cell, list | dict):
        return read_messages(_unpaired(cell) if isinstance(cell, list) else [cell], ignore_unknown_fields)
    return [] if is_blank(cell) else [Message(role, as_text(cell, "a message"))]


def _is_content(cell: Any) -> bool:
    """Whether it is a message's parts without the message, as Anthropic's system prompts and replies are."""
    if not isinstance(cell, list) or not all(isinstance(part, dict) for part in cell):
        return False
    return any(
        part.get("type", "text") == "text" and "text" in part and part.keys().isdisjoint(ROLE_KEYS) for part in cell
    )


def _unpaired(items: list[Any]) -> list[Any]:
    """Alpaca's history is a list of [request, reply] pairs."""
    if not all(isinstance(item, list) and len(item) == 2 for item in items):
        return items
    return [{"role": role, "content": pair[turn]} for pair in items for turn, role in enumerate(("user", "assistant"))]


def _is_written_list(text: str) -> bool:
    return bool(_LIST_START.match(text) and _MESSAGE_KEY.search(text))


def _is_transcript(text: str) -> bool:
    # Spreadsheets and cleaning scripts trim the blank lines that open a transcript.
    return text.startswith("\n\nHuman:") or (text.lstrip().startswith("Human:") and "\n\nAssistant:" in text)


def _parse_list(text: str) -> Any:
    start = _LIST_START.match(text)
    if not start or start[1] == '"':
        return parse_json(text, _REMEDY)
    try:
        return json_value(ast.literal_eval(text.strip()))  # what pandas' to_csv makes of a list
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UserError(f"the messages are neither JSON nor a Python list. {_REMEDY}") from error
