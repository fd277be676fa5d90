"""ShareGPT and LLaMA-Factory, which write a call as JSON inside the text of a message or of a part."""

from actcache.data.apis.api import Api, Fields, objects_in, without
from actcache.data.values import parse_json


def _message(message: Fields) -> Fields:
    if str(message.get("from", message.get("role"))).strip().lower() != "function_call":
        return message
    key = "value" if "value" in message else "content"
    return without(message, key) | {"tool_calls": message.get(key, message.get("tool_calls"))}


def _part(part: Fields) -> list[Fields]:
    if part.get("type") != "tool_call" or "value" not in part:
        return [part]
    calls = part["value"]
    if isinstance(calls, str):
        calls = parse_json(calls, "A tool_call part holds {name, arguments} as JSON.")
    calls = [calls] if isinstance(calls, dict) else objects_in(calls)
    return [call | {"type": "tool_call"} for call in calls] or [part]


API = Api(messages=lambda messages: [_message(message) for message in messages], part=_part)
