"""What a module in this folder provides, and the common form that it translates into.

The common form is OpenAI's chat format: a row has `messages` and perhaps `system`, `tools` and `response`, and a
message has a `role` and a `content`. Content is text, or a list of the four kinds of part that this module makes.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from actcache.errors import UserError

Fields = dict[str, Any]

_REPLY_COLUMNS = ("response", "output", "completion")


@dataclass(frozen=True, kw_only=True)
class Api:
    """Each function sees every item of its kind, and returns one that is not its API's as it is."""

    row: Callable[[Fields], Fields] = lambda cells: cells
    messages: Callable[[list[Fields]], list[Fields]] = lambda messages: messages  # their keys are in lower case
    part: Callable[[Fields], list[Fields]] = lambda part: [part]
    tool: Callable[[Fields], list[Fields]] = lambda tool: [tool]
    bookkeeping: tuple[str, ...] = ()  # fields of messages and parts that no model reads, in lower case
    log_files: tuple[str, ...] = ()  # patterns for its files at any depth, if it writes a folder of them


def text_part(text: Any) -> Fields:
    return {"type": "text", "text": text}


def reasoning_part(text: Any) -> Fields:
    return {"type": "reasoning", "text": text}


def call_part(name: Any, arguments: Any, call_id: Any = None) -> Fields:
    return {"type": "tool_call", "name": name, "arguments": arguments, "id": call_id}


def result_part(content: Any, call_id: Any = None, name: Any = None) -> Fields:
    return {"type": "tool_result", "content": content, "tool_call_id": call_id, "name": name}


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def without(fields: Fields, *keys: str) -> Fields:
    return {key: value for key, value in fields.items() if key not in keys}


def objects_in(value: Any) -> list[Fields]:
    """The objects of a list. Anything else has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def renamed(fields: Fields, key: str, new_key: str) -> Fields:
    return without(fields, key) | {new_key: fields[key]}


def object_in(fields: Fields, key: str) -> Fields:
    """The object under the key. Anything else counts as an empty one."""
    value = fields.get(key)
    return value if isinstance(value, dict) else {}


def lifted(cells: Fields, holder: str, *keys: str) -> Fields:
    """The row with these fields of its object `holder` as columns of its own, unless it has them."""
    inner = object_in(cells, holder)
    found = {key: inner[key] for key in keys if inner.get(key) and not cells.get(key)}
    return cells | found | {holder: without(inner, *found)} if found else cells


def without_reply(cells: Fields) -> Fields:
    """A request that failed or was blocked is a prompt alone. What came back is kept as a column."""
    return renamed(cells, "response", "failed_response")


def refuse_stored_text(field: str) -> NoReturn:
    raise UserError(
        f"{field} stands for text that the file lacks, and that the model saw. "
        "Put the text in its place, or remove it to read the row without."
    )


def with_reply_from(cells: Fields, key: str, field: str, kind: type = dict) -> Fields:
    """The row with `response` set to the `field` of the one reply that it, or its reply's column, lists under `key`."""
    column = next((name for name in _REPLY_COLUMNS if key in object_in(cells, name)), None)
    holder = cells[column] if column else cells
    path = f"{column}.{key}" if column else key
    replies = [reply[field] for reply in objects_in(holder.get(key)) if isinstance(reply.get(field), kind)]
    user_has_chosen = any(str(name).startswith(f"{path}.") for name in cells)
    if not replies or user_has_chosen:
        return cells
    if len(replies) > 1:
        raise UserError(
            f"it has {len(replies)} {key}. Choose one with --response-column {path}.0.{field}, "
            f"or make a row of each with --rows {path} --response-column {field}."
        )
    return without(cells, column or key) | {"response": replies[0]}
