"""What a module in this folder provides, and the common form that it translates into.

The common form is OpenAI's chat format: a row has `messages` and perhaps `system`, `tools` and `response`, and a
message has a `role` and a `content`. Content is text, or a list of the four kinds of part that this module makes.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actcache.errors import UserError

Fields = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Api:
    """Each function sees every item of its kind, and returns one that is not its API's as it is."""

    row: Callable[[Fields], Fields] = lambda cells: cells
    messages: Callable[[list[Fields]], list[Fields]] = lambda messages: messages  # their keys are in lower case
    part: Callable[[Fields], list[Fields]] = lambda part: [part]
    tool: Callable[[Fields], list[Fields]] = lambda tool: [tool]
    bookkeeping: tuple[str, ...] = ()  # fields of messages and parts that no model reads, in lower case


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


def with_reply_from(cells: Fields, key: str, field: str) -> Fields:
    """The row with `response` set to the `field` of the one reply listed under `key`, in it or in its `response`."""
    holder = cells["response"] if isinstance(cells.get("response"), dict) else cells
    replies = [reply[field] for reply in objects_in(holder.get(key)) if isinstance(reply.get(field), dict)]
    if not replies or any(name.startswith((f"{key}.", f"response.{key}.")) for name in cells):  # the user chose one
        return cells
    if len(replies) > 1:
        path = key if holder is cells else f"response.{key}"
        raise UserError(
            f"it has {len(replies)} {key}. Choose one with --response-column {path}.0.{field}, "
            f"or make a row of each with --rows {path} --response-column {field}."
        )
    return without(cells, key) | {"response": replies[0]}
