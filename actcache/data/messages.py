"""A list of messages in the dialect of OpenAI, Anthropic or ShareGPT."""

import json
from typing import Any

from actcache.data.record import listed, located, shown
from actcache.data.row import Message
from actcache.data.tools import read_tool_calls
from actcache.data.turn_labels import TURN_LABEL_KEYS, with_turn_labels
from actcache.data.values import as_text, is_blank, unique_keys
from actcache.errors import UserError

ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_BOOKKEEPING_KEYS = ("id", "type", "status", "timestamp", "weight", "channel", "cache_control", "signature")
_KNOWN_KEYS = {
    *ROLE_KEYS,
    *_CONTENT_KEYS,
    *_REASONING_KEYS,
    *_CALL_KEYS,
    *_BOOKKEEPING_KEYS,
    *TURN_LABEL_KEYS,
    "name",
    "tool_call_id",
}

ROLE_ALIASES = {
    alias: role
    for role, aliases in {
        "system": ("developer",),
        "user": ("human", "prompter"),
        "assistant": ("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"),
        "tool": ("function", "observation", "ipython", "function_response"),
    }.items()
    for alias in (role, *aliases)
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")


def read_messages(items: list[Any], ignore_unknown_fields: bool) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        with located(f"message {number}"):
            messages += _read_message(_fields(item), ignore_unknown_fields)
    return messages


def _fields(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise UserError(f"{shown(item)} is not a message. Write it as {{role, content}}.")
    named = [(key.strip().lower(), value) for key, value in item.items() if value not in (None, "")]
    # An empty list of spans says something: the message was searched, and has none.
    return unique_keys([(key, value) for key, value in named if value != [] or key == "spans"])


def _read_message(fields: dict[str, Any], ignore_unknown_fields: bool) -> list[Message]:
    """The message, after any tool results that it carries as content parts."""
    speakers = [as_text(fields[key], "the role").strip() for key in ROLE_KEYS if not is_blank(fields.get(key))]
    if not speakers:
        raise UserError(
            f"no role among the fields {listed(fields)}. "
            "Add 'role' or, if the file is one list of rows, pass --file-format json."
        )
    if speakers[0].lower() == "function_call" and "value" in fields:  # ShareGPT writes a call as the text
        fields["function_call"] = fields.pop("value")
    if not ignore_unknown_fields:
        _refuse_unknown(fields)

    texts, results = [], []
    # Some servers send the same reasoning under two names.
    thoughts = list(dict.fromkeys(as_text(fields.get(key), key) for key in _REASONING_KEYS))
    calls = [call for key in _CALL_KEYS for call in read_tool_calls(fields.get(key))]
    role = ROLE_ALIASES.get(speakers[0].lower(), speakers[0])
    for part in (part for key in _CONTENT_KEYS for part in _parts(fields.get(key), role)):
        if part["type"] in (*_TEXT_PARTS, *_REASONING_PARTS) and not ignore_unknown_fields:
            _refuse_unknown(part)
        if part["type"] in _REASONING_PARTS:
            thoughts.append(_part_text(part))
        elif part["type"] == "tool_use":
            calls += read_tool_calls(part)
        elif part["type"] == "tool_result":
            result = _joined([_plain_text(inner) for inner in _parts(part.get("content"), "tool")])
            results.append(Message("tool", result, tool_call_id=_optional_text(part, "tool_use_id")))
        else:
            texts.append(_plain_text(part))

    messages = results
    if not results or texts or any(thoughts) or calls:
        name, call_id = _optional_text(fields, "name"), _optional_text(fields, "tool_call_id")
        messages.append(Message(role, _joined(texts), _joined(thoughts), tuple(calls), name, call_id))
    if len(messages) > 1 and fields.get("spans"):
        raise UserError("its spans could be in any of its tool results or in its text. Give each a message of its own.")
    return [with_turn_labels(message, fields) for message in messages]


def _refuse_unknown(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if key not in _KNOWN_KEYS and _holds_text(value):
            raise UserError(
                f"the field {shown(key)} holds text that would not reach the model. "
                "Move it into 'content', or pass --ignore-unknown-fields to leave it out."
            )


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not is_blank(value)


def _parts(content: Any, role: str) -> list[dict[str, Any]]:
    parts = [] if content is None else content if isinstance(content, list) else [content]
    if role == "tool" and isinstance(content, dict | list) and not all(map(_is_part, parts)):
        parts = [json.dumps(content, ensure_ascii=False)]  # a result that was stored parsed
    return [{"type": "text", **(part if isinstance(part, dict) else {"text": part})} for part in parts]


def _is_part(value: Any) -> bool:
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    return kind in _TEXT_PARTS or kind.removeprefix("input_") in ("image", "image_url", "audio", "file", "document")


def _plain_text(part: dict[str, Any]) -> str:
    if part["type"] not in _TEXT_PARTS:
        raise UserError(f"a content part of type {shown(part['type'])} is not text. Replace it, or remove the row.")
    return _part_text(part)


def _part_text(part: dict[str, Any]) -> str:
    keys = [key for key in (*_CONTENT_KEYS, *_REASONING_KEYS) if part.get(key) is not None]
    if not keys:
        raise UserError(f"the content part {shown(part)} has no 'text'. Replace it, or remove the row.")
    return _joined([as_text(part[key], "a content part") for key in keys])


def _optional_text(fields: dict[str, Any], key: str) -> str | None:
    return as_text(fields.get(key), key) or None


def _joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))
