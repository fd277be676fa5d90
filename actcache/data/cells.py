"""The messages in one cell: a list, that list written as a string, a transcript, or plain text."""

import re
from typing import Any

from actcache.data.messages import ROLE_ALIASES, ROLE_KEYS, read_messages
from actcache.data.row import Message
from actcache.data.values import as_text, is_blank, without_nulls
from actcache.data.written import parse_written, parsed_if_written

_LIST_START = re.compile(r"""\s*\[\s*\{\s*["']""")
_MESSAGE_KEY = re.compile(rf"""["']({"|".join(ROLE_KEYS)}|content|parts)["']\s*:""", re.IGNORECASE)
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
_PART_TYPES = ("text", "input_text", "output_text", "thinking", "tool_use")
_REMEDY = "If the cell was cut short, export it again; if it is meant as plain text, pass --text-column."


def is_written_conversation(cell: Any, role: str = "user") -> bool:
    """A single message counts only for other roles than the user's, since prompts that imitate one are common."""
    if not isinstance(cell, str):
        return False
    return _is_written_list(cell) or _is_transcript(cell) or (role != "user" and _is_written_message(cell))


def cell_messages(cell: Any, role: str, *, decode: bool, ignore_unknown_fields: bool) -> list[Message]:
    """Plain text is one message from `role`, and so is any other string unless `decode` is set."""
    if decode and isinstance(cell, str):
        cell = _decoded(cell, role)
    if is_blank(cell):
        return []
    if role != "user" and _is_content(cell):
        items = [{"role": role, "content": cell}]
    elif isinstance(cell, dict):
        items = [cell | {"role": role} if _lacks_role(cell) else cell]
    elif _is_history(cell):
        items = []
        for request, reply in cell:
            items.append({"role": "user", "content": request})
            items.append({"role": "assistant", "content": reply})
    elif isinstance(cell, list):
        items = cell
    else:
        return [Message(role, as_text(cell, "a message"))]
    return read_messages(items, ignore_unknown_fields)


def _decoded(text: str, role: str) -> Any:
    if role == "system":  # prose, unless it is exactly an API's message
        return parsed_if_written(text) if _is_written_message(text) else text
    if _is_transcript(text):
        _, *pieces = _TRANSCRIPT_TURN.split("\n\n" + text.lstrip())
        return [{"role": name, "content": said} for name, said in zip(pieces[::2], pieces[1::2], strict=True)]
    if is_written_conversation(text, role) or text.strip() == "[]":
        return parse_written(text, _REMEDY)
    parsed = parsed_if_written(text)
    return parsed if role == "user" and _is_history(parsed) else text


def _lacks_role(message: dict[str, Any]) -> bool:
    return without_nulls(message).keys() == {"parts"}


def _is_content(cell: Any) -> bool:
    """Whether it is a message's parts without the message, as Anthropic's system prompts and replies are."""
    if not isinstance(cell, list) or not all(isinstance(part, dict) for part in cell):
        return False
    if any(key in part for part in cell for key in ROLE_KEYS):
        return False
    return any(part.get("type") in _PART_TYPES or part.keys() == {"text"} for part in cell)


def _is_history(cell: Any) -> bool:
    """Whether it is a list of [request, reply] pairs, as Alpaca's history is."""
    if not isinstance(cell, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in cell):
        return False
    return not any(_is_message(said) for pair in cell for said in pair)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    has_role = any(str(value.get(key)).lower() in ROLE_ALIASES for key in ROLE_KEYS)
    has_content = not value.keys().isdisjoint(("content", "value", "parts", "tool_calls"))
    return (has_role and has_content) or _lacks_role(value)


def _is_written_message(text: str) -> bool:
    """Whether it spells out one message, or its typed parts. Other JSON may well be what was said."""
    parsed = parsed_if_written(text)
    return _is_message(parsed) or (_is_content(parsed) and all("type" in part for part in parsed))


def _is_written_list(text: str) -> bool:
    return bool(_LIST_START.match(text) and _MESSAGE_KEY.search(text))


def _is_transcript(text: str) -> bool:
    # Spreadsheets and cleaning scripts trim the blank lines that open a transcript.
    return text.startswith("\n\nHuman:") or (text.lstrip().startswith("Human:") and "\n\nAssistant:" in text)
