"""Amazon Bedrock's Converse, whose blocks are told apart by their one field."""

from actcache.data.apis.api import (
    Api,
    Fields,
    as_json,
    call_part,
    object_in,
    objects_in,
    reasoning_part,
    result_part,
    text_part,
    without,
)


def _part(block: Fields) -> list[Fields]:
    match block:
        case {"type": _}:
            return [block]
        case {"toolUse": dict(call)}:
            return [call_part(call.get("name"), call.get("input"), call.get("toolUseId"))]
        case {"toolResult": dict(result)}:
            parts = [{"type": "text"} | part for inner in objects_in(result.get("content")) for part in _part(inner)]
            return [result_part(parts or result.get("content"), result.get("toolUseId"))]
        case {"reasoningContent": dict(thought)}:  # it has no text if it is redacted
            return [reasoning_part(object_in(thought, "reasoningText").get("text", ""))]
        case {"guardContent": {"text": {"text": text}}}:
            return [text_part(text)]
        case {"citationsContent": dict(cited)}:
            return objects_in(cited.get("content"))
        case {"json": value}:
            return [text_part(as_json(value))]
        case {"cachePoint": _}:
            return []
    return [{"type": media} for media in ("image", "document", "video", "audio") if media in block] or [block]


def _tool(tool: Fields) -> list[Fields]:
    if "toolSpec" not in tool:
        return [] if "cachePoint" in tool else [tool]
    function = object_in(tool, "toolSpec")
    return [without(function, "inputSchema") | {"parameters": object_in(function, "inputSchema").get("json")}]


API = Api(part=_part, tool=_tool, paths={"messages": ("modelInput",), "tools": ("toolConfig.tools",)})
