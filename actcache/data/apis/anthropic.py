"""Anthropic's Messages, where calls, results and thinking are blocks of a message's content."""

from actcache.data.apis.api import (
    Api,
    Fields,
    as_json,
    objects_in,
    reasoning_part,
    result_part,
    text_part,
    without,
)


def _part(block: Fields) -> list[Fields]:
    kind = str(block.get("type"))
    if kind == "thinking" and "thinking" in block:
        return [reasoning_part(block["thinking"])]
    if kind == "redacted_thinking":  # encrypted, so there is no text to read
        return []
    if kind.endswith("tool_use"):
        return [without(block, "server_name", "toolset_name", "caller") | {"type": "tool_call"}]
    if kind in ("tool_result", "mcp_tool_result") and "tool_use_id" in block:
        return [result_part(block.get("content"), block["tool_use_id"])]
    if kind.endswith("_tool_result"):  # of a tool that the provider runs
        return [result_part(as_json(_readable(block.get("content"))), block.get("tool_use_id"))]
    if kind == "search_result":
        return [*_headings(block), *objects_in(block.get("content"))]
    if kind == "document" and isinstance(block.get("source"), dict) and block["source"].get("type") == "text":
        return [*_headings(block), text_part(block["source"].get("data"))]
    return [block]


def _readable(content: object) -> object:
    return [without(result, "encrypted_content") for result in objects_in(content)] or content


def _headings(block: Fields) -> list[Fields]:
    return [text_part(block[key]) for key in ("title", "context") if block.get(key)]


def _tool(tool: Fields) -> list[Fields]:
    if "input_schema" not in tool:
        return [tool]
    return [without(tool, "input_schema", "cache_control") | {"parameters": tool["input_schema"]}]


_OF_A_REPLY = ("model", "stop_reason", "stop_sequence", "stop_details", "usage", "container")
API = Api(part=_part, tool=_tool, bookkeeping=("cache_control", "signature", "citations", *_OF_A_REPLY))
