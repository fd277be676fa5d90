"""Gemini's `contents`, whose parts are told apart by their one field. The REST API and the SDKs spell names apart."""

import re
from typing import Any

from actcache.data.apis.api import (
    Api,
    Fields,
    as_json,
    call_part,
    lacks_role,
    lifted,
    object_in,
    objects_in,
    reasoning_part,
    refuse_stored_text,
    renamed,
    result_part,
)
from actcache.data.values import without_nulls

_SYSTEM_KEYS = ("system_instruction", "systemInstruction")
_CACHE_KEYS = ("cached_content", "cachedContent")
_CONFIG_KEYS = ("config", "generation_config", "generationConfig")


def _snake_case(fields: Fields) -> Fields:
    """The fields that are set, by the SDK's names."""
    named = {re.sub("(?<=[a-z])([A-Z])", r"_\1", key).lower(): value for key, value in fields.items()}
    return {key: value for key, value in named.items() if value is not None}


def _row(cells: Fields) -> Fields:
    if "contents" not in cells:
        return cells
    for config in _CONFIG_KEYS:  # the SDKs keep these among the settings
        cells = lifted(cells, config, *_SYSTEM_KEYS, *_CACHE_KEYS, "tools")
    if any(cells.get(key) for key in _CACHE_KEYS):
        refuse_stored_text("the name of the cached content")
    if isinstance(cells.get("labels"), dict):  # for billing
        cells = renamed(cells, "labels", "request_labels")
    return cells | {key: _as_content(cells[key]) for key in ("contents", *_SYSTEM_KEYS) if key in cells}


def _as_content(value: Any) -> Any:
    """The SDKs take a part, or a list of strings and parts, for one content."""
    items = value if isinstance(value, list) else [value]
    are_parts = all(isinstance(item, str) or _is_text_part(item) for item in items)
    return {"parts": items} if items and are_parts and not isinstance(value, str) else value


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and without_nulls(value).keys() == {"text"}


def _messages(contents: list[Fields]) -> list[Fields]:
    """A content may leave out its role, which is then the user's."""
    return [{"role": "user"} | content if lacks_role(content) else content for content in contents]


def _part(part: Fields) -> list[Fields]:
    if "type" in part:
        return [part]
    fields = _snake_case(part)
    if fields.get("thought") is True:
        return [reasoning_part(fields.get("text", ""))]
    if "function_call" in fields:
        call = object_in(fields, "function_call")
        return [call_part(call.get("name"), call.get("args"), call.get("id"))]
    if "function_response" in fields:
        result = object_in(fields, "function_response")
        return [result_part(as_json(result.get("response")), result.get("id"), result.get("name"))]
    if "executable_code" in fields:
        return [call_part("code_execution", fields["executable_code"])]
    if "code_execution_result" in fields:
        return [result_part(as_json(fields["code_execution_result"]), name="code_execution")]
    for media in ("inline_data", "file_data"):
        if media in fields:
            return [{"type": media}]
    if fields.keys() == {"thought_signature"}:
        return []
    return [part]


def _tool(tool: Fields) -> list[Fields]:
    declarations = objects_in(_snake_case(tool).get("function_declarations"))
    return [_declaration(_snake_case(each)) for each in declarations] or [tool]


def _declaration(fields: Fields) -> Fields:
    if "parameters_json_schema" in fields:
        return renamed(fields, "parameters_json_schema", "parameters")
    return without_nulls(fields)


API = Api(row=_row, messages=_messages, part=_part, tool=_tool, bookkeeping=("thoughtsignature", "thought_signature"))
