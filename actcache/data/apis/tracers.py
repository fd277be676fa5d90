"""What tracers record: calls of a model, among the other steps of a program.

OpenTelemetry's spans follow its GenAI conventions, their older numbered form, or OpenInference's.
"""

import re
from typing import Any

from actcache.data.apis.api import (
    Api,
    Fields,
    as_json,
    call_part,
    is_content,
    object_in,
    objects_in,
    renamed,
    result_part,
    without,
)
from actcache.data.values import parsed_if_written, split_off

_ATTRIBUTES = {
    "messages": ("gen_ai.input.messages", "gen_ai.prompt", "llm.input_messages"),
    "response": ("gen_ai.output.messages", "gen_ai.completion", "llm.output_messages"),
    "system": ("gen_ai.system_instructions", "gen_ai.system.instructions"),
    "tools": ("gen_ai.tool.definitions", "llm.request.functions", "llm.tools"),
}
_PATHS = {part: (*(f"attributes.{name}" for name in names), *names) for part, names in _ATTRIBUTES.items()}
_SPAN_KEYS = ("span_id", "spanId", "context.span_id", "attributes", "gen_ai.operation.name")
_NUMBERED_CONTENT = re.compile(r"gen_ai\.(prompt|completion)\.\d+\.content")
_OBSERVATIONS = "GENERATION SPAN EVENT AGENT TOOL CHAIN RETRIEVER EVALUATOR EMBEDDING GUARDRAIL"


def _spans(cells: Fields) -> list[Fields]:
    """An OTLP export has many spans in one document."""
    if "resourceSpans" not in cells:
        return [_with_plain_attributes(cells)]
    scopes = [scope for each in objects_in(cells["resourceSpans"]) for scope in objects_in(each.get("scopeSpans"))]
    return [_with_plain_attributes(span) for scope in scopes for span in objects_in(scope.get("spans"))]


def _with_plain_attributes(span: Fields) -> Fields:
    attributes = span.get("attributes")
    if span.keys() >= {"spanId", "attributes"} and isinstance(attributes, list):
        attributes = _typed_value({"kvlistValue": {"values": attributes}})
    if not isinstance(attributes, dict):
        return span
    # The numbered form has only strings, so a content of several parts is written out.
    contents = {key: parsed_if_written(text) for key, text in attributes.items() if _NUMBERED_CONTENT.fullmatch(key)}
    return span | {"attributes": attributes | {key: parts for key, parts in contents.items() if is_content(parts)}}


def _typed_value(typed: Any) -> Any:
    """OTLP writes 7 as {"intValue": 7}, and an object as a list of its keys and values."""
    match typed:
        case {"kvlistValue": dict(inner)}:
            return {str(pair.get("key")): _typed_value(pair.get("value")) for pair in objects_in(inner.get("values"))}
        case {"arrayValue": dict(inner)}:
            return [_typed_value(item) for item in objects_in(inner.get("values"))]
    return next(iter(typed.values()), None) if isinstance(typed, dict) else typed


def _is_chat_span(cells: Fields) -> bool | None:
    if cells.keys().isdisjoint(_SPAN_KEYS):
        return None
    return any(split_off(cells, path)[0] for path in _PATHS["messages"])


def _message(message: Fields) -> Fields:
    """OpenInference puts each call and each part inside an object of its own."""
    calls = [object_in(call, "tool_call") for call in objects_in(message.get("tool_calls"))]
    if any(calls):
        message = message | {"tool_calls": calls}
    parts = [object_in(part, "message_content") for part in objects_in(message.get("contents"))]
    return without(message, "contents") | {"parts": parts} if any(parts) else message


def _part(part: Fields) -> list[Fields]:
    kind = part.get("type")
    if kind == "server_tool_call":
        return [call_part(part.get("name"), part.get(kind), part.get("id"))]
    if kind in ("tool_call_response", "server_tool_call_response"):
        result = next((part[key] for key in ("response", "result", kind) if part.get(key) is not None), "")
        return [result_part(result if is_content(result) else as_json(result), part.get("id"), part.get("name"))]
    return [part]


def _tool(tool: Fields) -> list[Fields]:
    """An attribute holds a schema as text."""
    schema = parsed_if_written(split_off(tool, "tool.json_schema")[0])
    if isinstance(schema, dict):
        return [schema]
    if isinstance(tool.get("arguments"), str) and "parameters" not in tool:
        tool = renamed(tool, "arguments", "parameters")
    return [tool | {key: parsed_if_written(tool[key]) for key in ("parameters", "input_schema") if key in tool}]


def _is_generation(observation: Fields) -> bool | None:
    kind = observation.get("type")
    is_traced = not observation.keys().isdisjoint(("traceId", "trace_id"))
    return kind == "GENERATION" if is_traced and kind in _OBSERVATIONS.split() else None


OPENTELEMETRY = Api(
    entries=_spans,
    is_model_call=_is_chat_span,
    paths=_PATHS,
    messages=lambda messages: [_message(message) for message in messages],
    part=_part,
    tool=_tool,
    bookkeeping=("finish_reason",),
)
LANGSMITH = Api(
    is_model_call=lambda run: run["run_type"] == "llm" if run.keys() >= {"run_type", "inputs"} else None,
    paths={"tools": ("extra.invocation_params.tools", "extra.invocation_params.functions")},
)
LANGFUSE = Api(is_model_call=_is_generation)
