"""The messages in one cell: a list, a request or a reply round one, any of those written out, or plain text."""

import re
from typing import Any

from actcache.data.apis.api import ROLE_KEYS, is_content, is_message, is_messages, is_role_pairs, lacks_role, speaker
from actcache.data.apis.envelopes import replies_in, request_in
from actcache.data.messages import read_messages
from actcache.data.row import Message
from actcache.data.values import as_text, is_blank, parse_written, parsed_if_written
from actcache.errors import UserError

_LIST_START = re.compile(r"""\s*\[\s*\{\s*["']""")
_MESSAGE_KEY = re.compile(rf"""["']({"|".join(ROLE_KEYS)}|content|parts)["']\s*:""", re.IGNORECASE)
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def written_messages(text: str, role: str) -> Any:
    """What the text spells out, if that is a known shape of messages for a column of that role, and otherwise None."""
    parsed = parsed_if_written(text)
    is_parts = is_content(parsed) and all("type" in part for part in parsed)
    if role == "user":  # prompts that imitate one message of another role are common
        is_known = is_parts or is_messages(parsed) or request_in(parsed) or speaker(parsed) == "user"
    elif role == "system":
        is_known = is_message(parsed) or is_content(parsed) or speakers(parsed) == {"system"}
    else:
        is_known = is_parts or replies_in(parsed)
    return parsed if is_known else None


def is_written_conversation(cell: Any, role: str = "user") -> bool:
    """Whether it is text that spells out messages, or a transcript, or a list of messages that was cut short."""
    if not isinstance(cell, str):
        return False
    if _is_transcript(cell) or written_messages(cell, role) is not None:
        return True
    return _begins_like_messages(cell) and parsed_if_written(cell) is cell


def speakers(value: Any) -> set[str | None]:
    """The roles of a message, or of a list of them."""
    return {speaker(message) for message in (value if isinstance(value, list) else [value])}


def decoded(cell: Any, role: str) -> Any:
    """The messages that a cell spells out, or else the cell as it is."""
    if not isinstance(cell, str):
        return cell
    written = written_messages(cell, role)
    if written is not None or role == "system":
        return written or cell
    if _is_transcript(cell):
        _, *pieces = _TRANSCRIPT_TURN.split("\n\n" + cell.lstrip())
        return [{"role": name, "content": said} for name, said in zip(pieces[::2], pieces[1::2], strict=True)]
    parsed = parsed_if_written(cell)
    if cell.strip() == "[]" or (_begins_like_messages(cell) and (role == "user" or parsed is cell)):
        option = "--text-column" if role == "user" else "--response-column"
        remedy = f"If the cell was cut short, export it again; if it is meant as plain text, name it with {option}."
        return parse_written(cell, remedy)
    return parsed if role == "user" and _is_history(parsed) else cell


def cell_messages(cell: Any, role: str, ignore_unknown_fields: bool) -> list[Message]:
    """Plain text is one message from `role`."""
    if is_blank(cell):
        return []
    if isinstance(cell, dict):
        items = [cell | {"role": role} if lacks_role(cell) else cell]
    elif not isinstance(cell, list):
        return [Message(role, as_text(cell, "a message"))]
    elif is_content(cell) and (role != "user" or all("type" in part for part in cell)):
        items = [{"role": role, "content": cell}]
    elif is_role_pairs(cell):
        items = [{"role": name, "content": said} for name, said in cell]
    elif all(map(is_messages, cell)):
        items = _joined_rounds(cell)
    elif _is_history(cell):
        items = []
        for request, reply in cell:
            items.append({"role": "user", "content": request})
            items.append({"role": "assistant", "content": reply})
    else:
        items = cell
    return read_messages(items, ignore_unknown_fields)


def _joined_rounds(rounds: list[list[Any]]) -> list[Any]:
    if len(rounds) > 1 and all(each[0] == rounds[0][0] for each in rounds):
        raise UserError(f"it has {len(rounds)} conversations that begin alike. Name their column with --rows.")
    return [message for each in rounds for message in each]


def _is_history(cell: Any) -> bool:
    """Whether it is a list of [request, reply] pairs, as Alpaca's history is."""
    return isinstance(cell, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in cell)


def _begins_like_messages(text: str) -> bool:
    return bool(_LIST_START.match(text) and _MESSAGE_KEY.search(text))


def _is_transcript(text: str) -> bool:
    # Spreadsheets and cleaning scripts trim the blank lines that open a transcript.
    return text.startswith("\n\nHuman:") or (text.lstrip().startswith("Human:") and "\n\nAssistant:" in text)
