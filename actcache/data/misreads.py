"""Refusing data that could be read without an error, but not as it was meant."""

import re
from collections.abc import Sequence
from typing import Any

from actcache.data.cells import is_written_conversation
from actcache.data.messages import ROLE_ALIASES, ROLE_KEYS
from actcache.data.names import MAIN_PARTS, plain_name, usual_part
from actcache.data.options import DataOptions
from actcache.data.record import Record, shown
from actcache.errors import UserError

_LIKE_CONTEXT = re.compile("context|passage|document|article|paragraph|background")
_CONTEXT_WORDS = 6  # fewer make a title or a tag
_WORD = re.compile(r"[\u2e80-\u9fff]{1,2}|[^\s\u2e80-\u9fff]+")  # Chinese and Japanese have no spaces
_TEXT_FIELDS = ("content", "value", "text", "parts", "choices", "candidates", "output")


def refuse_single_messages(source: str, records: Sequence[Record]) -> None:
    """Read as rows, the turns of one conversation would each lose the others."""
    roles: set[str | None] = set()
    for record in records:
        cells = [cell for name, cell in record.cells.items() if usual_part(name) in (*MAIN_PARTS, "input", "chosen")]
        if any(isinstance(cell, list) or is_written_conversation(cell) for cell in cells):
            return
        fields = cells[0] if cells and isinstance(cells[0], dict) else record.cells
        speakers = [str(value) for key, value in fields.items() if plain_name(key) in ROLE_KEYS]
        roles.update(ROLE_ALIASES.get(speaker.strip().lower()) for speaker in speakers)
    if {"user", "assistant"} <= roles:
        raise UserError(
            f"{source} has one message in each row, and a row must be a whole conversation. Gather each "
            "conversation's messages in one list, or pass --text-column to read every message alone."
        )


def refuse_unread_text(
    source: str, records: Sequence[Record], others: Sequence[str], unread_parts: Sequence[str], options: DataOptions
) -> None:
    """Refuse any of the other columns that seems to hold a part for which no column was found."""
    if options.text_column:
        return
    for name in others:
        part = _likely_part(name, records)
        if part in unread_parts and options.column_of(part) is None:
            raise UserError(
                f"{source}: {shown(name)} looks like text of the conversation, and would not reach the model. "
                f"Pass --{part}-column {shown(name)} to read it, or --{part}-column '' to leave it out."
            )


def _likely_part(name: str, records: Sequence[Record]) -> str:
    path = name.split(".")  # pandas' json_normalize spreads a message over columns such as response.content
    if len(path) > 1 and path[-1] in _TEXT_FIELDS:
        outer = usual_part(path[0])
        if outer == "system":
            return "system"
        if outer in ("response", "chosen"):
            return "response"
    is_like_context = _LIKE_CONTEXT.search(name.lower()) and not usual_part(name)
    if is_like_context and any(_is_prose(record.cells.get(name)) for record in records):
        return "context"
    return ""


def _is_prose(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_is_prose, cell))
    return isinstance(cell, str) and len(_WORD.findall(cell)) >= _CONTEXT_WORDS
