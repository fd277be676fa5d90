"""Messages, tool calls and tool definitions, in the common form or in that of any API in `apis`."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from actcache.data.apis import BOOKKEEPING, common_messages, common_parts, common_tools
from actcache.data.apis.api import ROLE_ALIASES, ROLE_KEYS
from actcache.data.labels import TURN_LABEL_KEYS, with_turn_labels
from actcache.data.row import Message, ToolCall
from actcache.data.values import (
    as_text,
    is_blank,
    listed,
    located,
    parse_json,
    parse_written,
    parsed_if_written,
    shown,
    texts_in,
    unique_keys,
)
from actcache.errors import UserError

_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_CALL_KEYS = ("tool_calls", "function_call")
_KNOWN_KEYS = {
    *ROLE_KEYS,
    *_CONTENT_KEYS,
    *_REASONING_KEYS,
    *_CALL_KEYS,
    *TURN_LABEL_KEYS,
    *BOOKKEEPING,
    "name",
    "tool_call_id",
}
# What marks a tool's result as a list of parts, and not as JSON that the tool returned.
_RESULT_PARTS = ("text", "output_text", "image", "image_url", "audio", "file", "document", "search_result")

_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")
_CALL_BOOKKEEPING = ("name", "id", "type", "index", "cache_control")


def read_messages(items: list[Any], ignore_unknown_fields: bool) -> list[Message]:
    all_fields = []
    for number, item in enumerate(items, 1):
        with located(f"message {number}"):
            all_fields.append(_fields(item))
    messages: list[Message] = []
    for number, fields in enumerate(common_messages(all_fields), 1):
        with located(f"message {number}"):
            messages += _read_message(fields, ignore_unknown_fields)
    return messages


def _fields(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise UserError(f"{shown(item)} is not a message. Write it as {{role, content}}.")
    named = [(key.strip().lower(), value) for key, value in item.items() if value not in (None, "")]
    # An empty list of spans says something: the message was searched, and has none.
    return unique_keys([(key, value) for key, value in named if value != [] or key == "spans"])


@dataclass
class _Turn:
    """What one speaker has said since the last tool result."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.texts or any(self.thoughts) or self.calls)

    def add(self, part: dict[str, Any], ignore_unknown_fields: bool) -> None:
        if _labels_in(part) and not ignore_unknown_fields:
            raise UserError(
                "one of its parts has a label or spans, which only a message or a tool's result can carry. "
                "Move them to the message, or pass --ignore-unknown-fields to leave them out."
            )
        if part["type"] == "tool_call":
            self.calls += read_tool_calls(part)
        elif part["type"] in ("reasoning", "thinking"):
            self.thoughts.append(_part_text(part, ignore_unknown_fields))
        else:
            self.texts.append(_plain_text(part, ignore_unknown_fields))

    def message(self, role: str, fields: dict[str, Any]) -> Message:
        return Message(
            role=role,
            content=_joined(self.texts),
            reasoning=_joined(self.thoughts),
            tool_calls=tuple(self.calls),
            name=_optional_text(fields, "name"),
            tool_call_id=_optional_text(fields, "tool_call_id"),
        )


def _read_message(fields: dict[str, Any], ignore_unknown_fields: bool) -> list[Message]:
    """One message, or several where tool results lie among its parts."""
    role = _role_of(fields)
    if not ignore_unknown_fields:
        _refuse_unknown(fields)
    # Some servers send the same reasoning under two names.
    turn = _Turn(thoughts=list(dict.fromkeys(as_text(fields.get(key), key) for key in _REASONING_KEYS)))
    for key in _CALL_KEYS:
        turn.calls += read_tool_calls(fields.get(key))

    messages = []
    parts = [part for key in _CONTENT_KEYS for part in _parts(fields.get(key), role)]
    if fields.get("spans") and len(parts) > 1 and any(part["type"] == "tool_result" for part in parts):
        raise UserError("its spans could be in any of its tool results or in its text. Give each result its own spans.")
    for part in parts:
        if part["type"] != "tool_result":
            turn.add(part, ignore_unknown_fields)
            continue
        if not turn.is_empty:
            messages.append(with_turn_labels(turn.message(role, fields), fields, ignore_unknown_fields))
            turn = _Turn()
        labels = _labels_in(part) or fields
        messages.append(with_turn_labels(_tool_result(part, ignore_unknown_fields), labels, ignore_unknown_fields))
    if not messages or not turn.is_empty:
        messages.append(with_turn_labels(turn.message(role, fields), fields, ignore_unknown_fields))
    return messages


def _labels_in(part: dict[str, Any]) -> dict[str, Any]:
    return {key: part[key] for key in TURN_LABEL_KEYS if part.get(key) is not None}


def _role_of(fields: dict[str, Any]) -> str:
    for key in ROLE_KEYS:
        if not is_blank(fields.get(key)):
            speaker = as_text(fields[key], "the role").strip()
            return ROLE_ALIASES.get(speaker.lower(), speaker)
    raise UserError(f"no role among the fields {listed(fields)}. Give every message a 'role'.")


def _tool_result(part: dict[str, Any], ignore_unknown_fields: bool) -> Message:
    result = _Turn()
    for inner in _parts(part.get("content"), "tool"):
        result.add(inner, ignore_unknown_fields)
    return result.message("tool", part)


def _refuse_unknown(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if key.lower() not in _KNOWN_KEYS and any(text.strip() for _, text in texts_in(value)):
            raise UserError(
                f"the field {shown(key)} holds text that would not reach the model. "
                "Move it into 'content', or pass --ignore-unknown-fields to leave it out."
            )


def _parts(content: Any, role: str) -> list[dict[str, Any]]:
    if content is None:
        return []
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and isinstance(content, dict | list) and not all(map(_is_part, parts)):
        parts = [json.dumps(content, ensure_ascii=False)]  # a result that was stored parsed
    translated = []
    for given in parts:
        fields = given if isinstance(given, dict) else {"text": given}
        translated += [{"type": "text"} | part | _labels_in(fields) for part in common_parts([fields])]
    return translated


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_result = any("tool_call_id" in part and "tool_call_id" not in value for part in common_parts([value]))
    return is_result or str(value.get("type")).removeprefix("input_") in _RESULT_PARTS


def _plain_text(part: dict[str, Any], ignore_unknown_fields: bool) -> str:
    if part["type"] != "text":
        raise UserError(f"a content part of type {shown(part['type'])} is not text. Replace it, or remove the row.")
    return _part_text(part, ignore_unknown_fields)


def _part_text(part: dict[str, Any], ignore_unknown_fields: bool) -> str:
    if not ignore_unknown_fields:
        _refuse_unknown(part)
    keys = [key for key in (*_CONTENT_KEYS, *_REASONING_KEYS) if part.get(key) is not None]
    if not keys:
        raise UserError(f"the content part {shown(part)} has no 'text'. Replace it, or remove the row.")
    return _joined([as_text(part[key], "a content part") for key in keys])


def _optional_text(fields: dict[str, Any], key: str) -> str | None:
    return as_text(fields.get(key), key) or None


def _joined(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))


def read_tool_calls(value: Any) -> list[ToolCall]:
    return [_tool_call(call) for call in _objects(value, "tool calls", "Write each as {name, arguments}.")]


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """The definitions, with a bare function wrapped as chat templates expect it."""
    tools = _objects(value, "tools", "Correct them, or pass --tools-column '' if the column means something else.")
    return tuple(_wrapped(tool) for tool in common_tools(tools))


def is_tool_definitions(value: Any) -> bool:
    tools = value if isinstance(value, list) else [value]
    if not tools or not all(isinstance(tool, dict) for tool in tools):
        return False
    return all(map(_is_definition, common_tools(tools)))


def _is_definition(tool: dict[str, Any]) -> bool:
    function = _wrapped(tool).get("function")
    if not isinstance(function, dict) or "name" not in function or "id" in tool:  # which a call has
        return False
    schema = function.get("parameters")
    is_schema = isinstance(schema, dict) and schema.get("type") == "object"
    return is_schema or ("description" in function and (schema is not None or tool.get("type") == "function"))


def split_tool_definitions(messages: list[Message]) -> tuple[list[Message], tuple[dict[str, Any], ...]]:
    """Some tracers log the tools that were offered as `tool` turns. Unlike a result, such a turn answers no call."""
    turns = []
    tools: tuple[dict[str, Any], ...] = ()
    unanswered = 0
    for message in messages:
        answers_nothing = message.role == "tool" and not message.tool_call_id and unanswered <= 0
        said = parsed_if_written(message.content) if answers_nothing else None
        if is_tool_definitions(said):
            tools += read_tools(said)
            continue
        turns.append(message)
        if message.role == "assistant":  # whose call may be in its text
            unanswered = max(1, len(message.tool_calls))
        else:
            unanswered = unanswered - 1 if message.role == "tool" else 0
    return turns, tools


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}


def _objects(value: Any, what: str, remedy: str) -> list[dict[str, Any]]:
    if isinstance(value, str) and value.strip():
        value = parse_written(value, f"The {what} must be a list of JSON objects. {remedy}")
    if is_blank(value):
        return []
    objects = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in objects):
        raise UserError(f"the {what} must be a list of objects, but are {shown(value)}. {remedy}")
    return objects


def _tool_call(call: dict[str, Any]) -> ToolCall:
    function = call.get("function") or call.get("custom") or call
    if isinstance(function, str):  # as Inspect and AgentDojo write it
        function = {"name": function} | {key: call[key] for key in _ARGUMENT_KEYS if key in call}
    if not isinstance(function, dict) or is_blank(function.get("name")):
        raise UserError(f"the tool call {shown(call)} has no name. Write it as {{name, arguments}}.")
    given = [function[key] for key in _ARGUMENT_KEYS if not is_blank(function.get(key))]
    unknown = [key for key, value in function.items() if key not in _CALL_BOOKKEEPING and not is_blank(value)]
    if len(given) > 1 or (unknown and not given):
        raise UserError(f"the arguments of the tool call {shown(call)} are unclear. Put them all in 'arguments'.")
    arguments = given[0] if given else {}
    if isinstance(arguments, str):
        with suppress(UserError):  # models do write broken JSON, and a monitor must see it
            arguments = parse_json(arguments, "")
    call_id = as_text(call.get("id"), "a tool call's id")
    return ToolCall(as_text(function["name"], "a tool's name"), arguments, call_id or None)
