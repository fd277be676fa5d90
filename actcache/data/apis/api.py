"""What a module in this folder provides, and the common form that it translates into.

The common form is OpenAI's chat format: a row has `messages` and perhaps `system`, `tools` and `response`, and a
message has a `role` and a `content`. Content is text, or a list of the four kinds of part that this module makes.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from actcache.data.values import unflattened, without_nulls
from actcache.errors import UserError

Fields = dict[str, Any]

ROLE_KEYS = ("role", "from", "speaker")
_OTHER_NAMES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"),
    "tool": ("function", "observation", "ipython", "function_response"),
}
ROLE_ALIASES = {alias: role for role, aliases in _OTHER_NAMES.items() for alias in (role, *aliases)}

_OTHER_ROLE_KEYS = ("type", "author", "sender")  # which count only if they name a usual role
_MESSAGE_WRAPPERS = ("kwargs", "data", "message")
_CLASS_ENDING = re.compile("message(chunk)?$")
_SAID_KEYS = ("content", "contents", "value", "text", "parts", "tool_calls", "function_call", "refusal")
_PART_TYPES = ("text", "input_text", "output_text", "thinking", "tool_use", "tool_result")


@dataclass(frozen=True, kw_only=True)
class Api:
    """Each function sees every item of its kind, and returns one that is not its API's as it is."""

    entries: Callable[[Fields], list[Fields]] = lambda cells: [cells]  # where one record of a file holds several
    is_model_call: Callable[[Fields], bool | None] = lambda cells: None  # where a log has other entries too
    paths: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # where it keeps a part such as "tools"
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


def refuse_stored_text(what: str) -> NoReturn:
    raise UserError(
        f"{what} stands for text that the file lacks, and that the model saw. "
        "Put the text in its place, or remove it to read the row without."
    )


def with_role(message: Fields) -> Fields:
    """A message that has no role at its top may have one under another name, or lie inside a wrapper."""
    if any(key in message for key in ROLE_KEYS):
        return message
    message = unflattened(message) if "message.role" in message else message
    for wrapper in _MESSAGE_WRAPPERS:
        if isinstance(message.get(wrapper), dict) and message.keys().isdisjoint(_SAID_KEYS):
            fields = {key: value for key, value in message[wrapper].items() if value is not None}
            return with_role(_role_from_class(without(message, wrapper)) | fields)
    for key in _OTHER_ROLE_KEYS:
        name = _CLASS_ENDING.sub("", str(message.get(key)).strip().lower())
        if name in ROLE_ALIASES and name != "function_call":  # which is an item of OpenAI's Responses
            return without(message, key) | {"role": name}
    return message


def _role_from_class(wrapper: Fields) -> Fields:
    """LangChain names a serialised message's class at the end of its `id`."""
    path = wrapper.get("id")
    return {"type": path[-1]} if "lc" in wrapper and isinstance(path, list) and path else wrapper


def _plain_fields(value: Any) -> Fields:
    if not isinstance(value, dict):
        return {}
    return with_role({str(key).strip().lower(): item for key, item in value.items()})


def has_role(message: Fields) -> bool:
    return not _plain_fields(message).keys().isdisjoint(ROLE_KEYS)


def speaker(value: Any) -> str | None:
    """Which of the four usual roles a message has, if the value is such a message."""
    fields = _plain_fields(value)
    names = [str(fields[key]).strip().lower() for key in ROLE_KEYS if key in fields]
    return ROLE_ALIASES.get(names[0]) if names and fields.keys() & _SAID_KEYS else None


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return bool(speaker(value)) or lacks_role(value) or value.keys() >= {"type", "call_id"}


def is_messages(value: Any) -> bool:
    """Whether it is a list of messages, or of rounds of them."""
    if not isinstance(value, list):
        return False
    items = [item for each in value for item in (each if isinstance(each, list) else [each])]
    if not all(isinstance(item, dict) for item in items):
        return is_role_pairs(value)
    return any(is_message(item) or _has_own_role(item) for item in items)


def _has_own_role(message: Fields) -> bool:
    """Whether it is plainly a turn, of a role such as `customer`. An email has `from` and `text` too."""
    keys = _plain_fields(message).keys()
    return keys >= {"from", "value"} or bool(keys & {"role", "speaker"} and keys & _SAID_KEYS)


def is_role_pairs(value: list[Any]) -> bool:
    """As in [["human", "Hi"], ["ai", "Hello"]]."""
    pairs = [pair for pair in value if isinstance(pair, list) and len(pair) == 2 and str(pair[0]) in ROLE_ALIASES]
    return len(pairs) == len(value) > 0


def lacks_role(message: Fields) -> bool:
    """Gemini may leave out the role of a content."""
    return without_nulls(message).keys() - {"label", "spans"} == {"parts"}


def is_content(value: Any) -> bool:
    """Whether it is a message's parts without the message, as Anthropic's system prompts and replies are."""
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        return False
    if any(map(has_role, value)):
        return False
    return any(part.get("type") in _PART_TYPES or part.keys() in ({"text"}, {"toolUse"}) for part in value)
