"""ShareGPT and LLaMA-Factory, which write a call as JSON inside the text of a message or of a part."""

import re

from actcache.data.apis.api import Api, Fields, objects_in, without
from actcache.data.values import parse_json

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def _row(cells: Fields) -> Fields:
    """The tools' definitions may be a part of the first message."""
    messages = objects_in(cells.get("messages"))
    parts = objects_in(messages[0].get("content")) if messages else []
    tools = [part for part in parts if part.get("type") == "tools"]
    if len(tools) != 1 or cells.get("tools"):
        return cells
    rest = [part for part in messages[0]["content"] if part not in tools]
    first = [messages[0] | {"content": rest}] if rest else []
    return cells | {"tools": tools[0].get("value"), "messages": first + cells["messages"][1:]}


def _message(message: Fields) -> Fields:
    """A function_call turn is its calls, perhaps after a thought. With tags round the calls it may have text too."""
    if str(message.get("from", message.get("role"))).strip().lower() != "function_call":
        return message
    key = "value" if "value" in message else "content"
    text = message.get(key, message.get("tool_calls"))
    turn = without(message, key)
    if not isinstance(text, str):
        return turn | {"tool_calls": text}
    thought = _THOUGHT.match(text)
    if thought:
        turn["reasoning"] = thought[1].strip()
        text = text[thought.end() :]
    if text.lstrip().startswith(("{", "[")):
        return turn | {"tool_calls": text}
    calls = [{"type": "tool_call", "value": call} for call in _TAGGED_CALL.findall(text)]
    said = _TAGGED_CALL.sub("", text).strip()
    return turn | {"content": [said, *calls]} if calls else turn | {"tool_calls": text}


def _part(part: Fields) -> list[Fields]:
    if part.get("type") not in ("tool_call", "tool_calls") or "value" not in part:
        return [part]
    calls = part["value"]
    if isinstance(calls, str):
        calls = parse_json(calls, "A tool_call part holds {name, arguments} as JSON.")
    calls = [calls] if isinstance(calls, dict) else objects_in(calls)
    return [call | {"type": "tool_call"} for call in calls] or [part]


API = Api(row=_row, messages=lambda messages: [_message(message) for message in messages], part=_part)
