"""Tool calls and tool definitions."""

from contextlib import suppress
from typing import Any

from actcache.data.apis import common_tools
from actcache.data.record import shown
from actcache.data.row import ToolCall
from actcache.data.values import as_text, is_blank, parse_json
from actcache.data.written import parse_written
from actcache.errors import UserError

_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")
_CALL_KEYS = ("name", "id", "type", "index", "cache_control")


def read_tool_calls(value: Any) -> list[ToolCall]:
    return [_tool_call(call) for call in _objects(value, "tool calls", "Write each as {name, arguments}.")]


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """The definitions, with a bare function wrapped as chat templates expect it."""
    tools = _objects(value, "tools", "Correct them, or pass --tools-column '' if the column means something else.")
    return tuple(_wrapped(tool) for tool in common_tools(tools))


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
    unknown = [key for key, value in function.items() if key not in _CALL_KEYS and not is_blank(value)]
    if len(given) > 1 or (unknown and not given):
        raise UserError(f"the arguments of the tool call {shown(call)} are unclear. Put them all in 'arguments'.")
    arguments = given[0] if given else {}
    if isinstance(arguments, str):
        with suppress(UserError):  # models do write broken JSON, and a monitor must see it
            arguments = parse_json(arguments, "")
    call_id = as_text(call.get("id"), "a tool call's id")
    return ToolCall(as_text(function["name"], "a tool's name"), arguments, call_id or None)
