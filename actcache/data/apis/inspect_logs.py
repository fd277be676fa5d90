"""The samples of Inspect's eval logs. `messages` is the whole exchange; `input` and `output` repeat parts of it."""

import re
from typing import Any

from actcache.data.apis.api import (
    Api,
    Fields,
    as_json,
    call_part,
    object_in,
    objects_in,
    reasoning_part,
    result_part,
    without,
)
from actcache.data.values import json_value

# These repeat the exchange, or trace how it was run, and can be far larger than it is.
_LEFT_OUT = ("input", "output", "choices", "events", "events_data", "timelines", "attachments", "store")
_ATTACHMENT = re.compile("^(attachment|tc)://")


def _row(sample: Fields) -> Fields:
    if not sample.keys() >= {"id", "epoch", "input", "messages"}:
        return sample
    attachments = object_in(sample, "attachments")
    row = {"group": str(sample["id"])} | without(sample, *_LEFT_OUT)  # the epochs of a sample share its prompt
    if str(sample["epoch"]) != "1":
        row["id"] = f"{sample['id']}/epoch-{sample['epoch']}"
    messages = json_value(sample["messages"])
    if messages in ([], "[]"):  # the sample failed before the model was called
        messages = json_value(sample["input"])
    row["messages"] = _resolved(messages, attachments)
    row["tools"] = _resolved(json_value(_offered_tools(sample)), attachments) or sample.get("tools")
    return row


def _offered_tools(sample: Fields) -> list[Fields]:
    """Only the events record them. Those of the first call are the solver's; a later one may be a grader's."""
    for event in objects_in(sample.get("events")):
        if event.get("event") == "model":
            return [without(tool, "options") for tool in objects_in(event.get("tools"))]
    return []


def _resolved(value: Any, attachments: Fields) -> Any:
    """A log keeps long texts once, and refers to them by a hash."""
    if isinstance(value, dict):
        return {key: _resolved(item, attachments) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, attachments) for item in value]
    if isinstance(value, str) and _ATTACHMENT.match(value):
        return attachments.get(_ATTACHMENT.sub("", value), value)
    return value


def _message(message: Fields) -> Fields:
    if message.get("source") in ("input", "generate", "operator"):
        message = without(message, "source")
    if message.get("role") == "user" and isinstance(message.get("tool_call_id"), list):
        return without(message, "tool_call_id")
    if message.get("role") != "tool":
        return message
    if isinstance(message.get("function"), str):
        message = without(message, "function") | {"name": message["function"]}
    if isinstance(message.get("error"), dict):  # the model is shown the error in place of the content
        message = without(message, "error") | {"content": f"Error: {message['error'].get('message')}"}
    return message


def _part(part: Fields) -> list[Fields]:
    if part.get("type") == "reasoning" and part.get("redacted"):
        return [reasoning_part(part.get("summary") or "")]
    if part.get("type") == "reasoning" and not isinstance(part.get("summary"), list):
        return [without(part, "summary")]
    if part.get("type") == "text" and isinstance(part.get("refusal"), bool):
        return [without(part, "refusal")]
    if part.get("type") == "tool_use" and "tool_type" in part:  # a tool that the provider runs
        result = as_json(part.get("error") or part.get("result"))
        return [call_part(part.get("name"), part.get("arguments"), part.get("id")), result_part(result, part.get("id"))]
    return [part]


API = Api(
    row=_row,
    messages=lambda messages: [_message(message) for message in messages],
    part=_part,
    bookkeeping=("model", "metadata", "internal", "execution_id"),
    log_files=("*.eval", "????-??-??T*_*_*.json"),
)
