"""Anthropic's Messages, where calls, results and thinking are blocks of a message's content."""

from actcache.data.apis.api import (
    Api,
    Fields,
    as_json,
    object_in,
    objects_in,
    reasoning_part,
    result_part,
    text_part,
    without,
)


def _row(cells: Fields) -> Fields:
    """A log may merge a request with its reply, which is itself a message."""
    if cells.keys() >= {"messages", "content"} and cells.get("role") == "assistant":
        return without(cells, "role", "content") | {"response": {"role": "assistant", "content": cells["content"]}}
    return cells


def _message(message: Fields) -> Fields:
    """A reply that cites is cut into a block for each claim, even in mid-sentence."""
    blocks = objects_in(message.get("content"))
    if blocks != message.get("content") or not any(_is_text(block) and block.get("citations") for block in blocks):
        return message
    joined: list[Fields] = []
    for block in blocks:
        if joined and _is_text(joined[-1]) and _is_text(block):
            joined[-1] = block | joined[-1] | {"text": joined[-1]["text"] + block["text"]}
        else:
            joined.append(block)
    return message | {"content": joined}


def _is_text(block: Fields) -> bool:
    return block.get("type") == "text" and isinstance(block.get("text"), str)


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
    source = object_in(block, "source") if kind == "document" else {}
    if source.get("type") == "text":
        return [*_headings(block), text_part(source.get("data"))]
    if source.get("type") == "content":
        return [*_headings(block), *(objects_in(source.get("content")) or [text_part(source.get("content"))])]
    return [block]


def _readable(content: object) -> object:
    return [without(result, "encrypted_content") for result in objects_in(content)] or content


def _headings(block: Fields) -> list[Fields]:
    return [text_part(block[key]) for key in ("title", "context") if block.get(key)]


def _tool(tool: Fields) -> list[Fields]:
    if "input_schema" not in tool:
        return [tool]
    return [without(tool, "input_schema", "cache_control") | {"parameters": tool["input_schema"]}]


_OF_A_REPLY = ("model", "stop_reason", "stop_sequence", "stop_details", "usage", "container", "diagnostics")
API = Api(
    row=_row,
    messages=lambda messages: [_message(message) for message in messages],
    part=_part,
    tool=_tool,
    bookkeeping=("cache_control", "signature", "citations", *_OF_A_REPLY),
)
