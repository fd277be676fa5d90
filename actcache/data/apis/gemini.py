"""Gemini's `contents`, whose parts are told apart by their one field. The REST API and the SDKs spell names apart."""

import re
from typing import Any

from actcache.data.apis.api import (
    Api,
    Fields,
    as_json,
    call_part,
    objects_in,
    reasoning_part,
    result_part,
    with_reply_from,
    without,
)


def _snake_case(fields: Fields) -> Fields:
    return {
        re.sub("(?<=[a-z])([A-Z])", r"_\1", key).lower(): value for key, value in fields.items() if value is not None
    }


def _row(cells: Fields) -> Fields:
    config = cells.get("config")
    if "contents" in cells and isinstance(config, dict):  # the SDKs keep these among the settings
        lifted = {key: config[key] for key in ("system_instruction", "systemInstruction", "tools") if key in config}
        cells = cells | lifted | {"config": without(config, *lifted)}
    return with_reply_from(cells, key="candidates", field="content")


def _messages(contents: list[Fields]) -> list[Fields]:
    """A content may leave out its role, which is then the user's."""
    return [{"role": "user"} | content if content.keys() == {"parts"} else content for content in contents]


def _part(part: Fields) -> list[Fields]:
    if "type" in part:
        return [part]
    fields = _snake_case(part)
    if fields.get("thought") is True:
        return [reasoning_part(fields.get("text", ""))]
    if "function_call" in fields:
        call = _object(fields["function_call"])
        return [call_part(call.get("name"), call.get("args"), call.get("id"))]
    if "function_response" in fields:
        result = _object(fields["function_response"])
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


def _object(value: Any) -> Fields:
    return value if isinstance(value, dict) else {}


def _tool(tool: Fields) -> list[Fields]:
    declarations = objects_in(_snake_case(tool).get("function_declarations"))
    return [_declaration(_snake_case(each)) for each in declarations] or [tool]


def _declaration(fields: Fields) -> Fields:
    if "parameters_json_schema" in fields:
        return without(fields, "parameters_json_schema") | {"parameters": fields["parameters_json_schema"]}
    return fields


API = Api(row=_row, messages=_messages, part=_part, tool=_tool, bookkeeping=("thoughtsignature", "thought_signature"))
