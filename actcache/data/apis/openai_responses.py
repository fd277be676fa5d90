"""OpenAI's Responses, where reasoning, each call and each result is an item of its own beside the messages."""

from typing import Any

from actcache.data.apis.api import (
    Api,
    Fields,
    as_json,
    call_part,
    lifted,
    object_in,
    objects_in,
    reasoning_part,
    refuse_stored_text,
    renamed,
    text_part,
    without,
)
from actcache.errors import UserError

_ARGUMENT_KEYS = ("arguments", "input", "action", "operation")
_HOSTED_ARGUMENT_KEYS = ("code", "queries")
_HOSTED_RESULT_KEYS = ("output", "outputs", "results", "tools", "error")
_JOINED_ITEMS = "joined_items"  # the type of a turn that was made here, of reasoning and calls


def _row(cells: Fields) -> Fields:
    if isinstance(object_in(cells, "response").get("output"), list):  # a response repeats its request's settings
        cells = lifted(cells, "response", "instructions", "tools", "previous_response_id")
        cells = cells | {"response": cells["response"]["output"]}
    if "input" not in cells:
        if cells.get("object") == "response" and "messages" not in cells:
            raise UserError("this is a response without its request. Add the request's 'input' to each row.")
        return cells
    if cells.get("previous_response_id"):
        refuse_stored_text("'previous_response_id'")
    if "id" in object_in(cells, "prompt"):
        refuse_stored_text("the id under 'prompt'")
    if "id" in object_in(cells, "conversation") or str(cells.get("conversation")).startswith("conv_"):
        refuse_stored_text("the id under 'conversation'")
    if isinstance(cells.get("text"), dict):  # the reply's format, not a text
        cells = renamed(cells, "text", "text_settings")
    if "output_text" in cells and cells.keys().isdisjoint(("output", "response")):
        cells = renamed(cells, "output_text", "output")
    return cells


def _messages(items: list[Fields]) -> list[Fields]:
    """Reasoning, then text, then calls, are one turn of the assistant's."""
    messages: list[Fields] = []
    for item in items:
        kind = "" if "role" in item else str(item.get("type", ""))
        is_thinking = bool(messages) and _has_only_reasoning(messages[-1])
        if kind == "item_reference":
            refuse_stored_text("an item_reference")
        elif kind == "reasoning":
            thoughts = [reasoning_part(text) for text in _thoughts(item)]
            _add_to_turn(messages, thoughts, item, goes_on=is_thinking)
        elif kind.endswith("_call") or kind in ("mcp_list_tools", "mcp_approval_request"):
            is_speaking = bool(messages) and messages[-1].get("role") == "assistant"
            _add_to_turn(messages, [_call(item)], item, goes_on=is_speaking)
            messages += _hosted_results(item)
        elif kind.endswith("_call_output"):
            messages.append(without(item, "output", "call_id") | _result(item.get("output"), item.get("call_id")))
        elif kind == "mcp_approval_response":
            answer = without(item, "type", "id", "approval_request_id")
            messages.append(_result(as_json(answer), item.get("approval_request_id")))
        elif item.get("role") == "assistant" and is_thinking:
            thinking = messages.pop()
            messages.append(item | {"content": thinking["content"] + _parts_of(item)})
            _take_label(messages[-1], thinking)
        else:
            messages.append(item)
    return messages


def _add_to_turn(messages: list[Fields], parts: list[Fields], item: Fields, *, goes_on: bool) -> None:
    if not parts:
        return
    if item.get("spans"):
        raise UserError("reasoning and calls cannot have spans, which mark a message's text. Give the item a label.")
    turn = messages.pop() if goes_on else {"type": _JOINED_ITEMS, "role": "assistant"}
    messages.append(turn | {"content": _parts_of(turn) + parts})
    _take_label(messages[-1], item)


def _take_label(turn: Fields, item: Fields) -> None:
    """A turn is marked if any of its items is."""
    if "label" in item and not turn.get("label"):
        turn["label"] = item["label"]


def _has_only_reasoning(message: Fields) -> bool:
    return message.get("type") == _JOINED_ITEMS and all(part["type"] == "reasoning" for part in message["content"])


def _parts_of(message: Fields) -> list[Any]:
    content = message.get("content", [])
    return content if isinstance(content, list) else [text_part(content)]


def _thoughts(item: Fields) -> list[Any]:
    """The reasoning itself where the log has it, or else its summary. Encrypted reasoning has no text."""
    pieces = objects_in(item.get("content")) or objects_in(item.get("summary"))
    return [piece.get("text") for piece in pieces]


def _call(item: Fields) -> Fields:
    given = [item[key] for key in _ARGUMENT_KEYS if key in item]
    arguments = given[0] if given else {key: item[key] for key in _HOSTED_ARGUMENT_KEYS if key in item}
    return call_part(item.get("name") or item["type"].removesuffix("_call"), arguments, _call_id(item))


def _hosted_results(item: Fields) -> list[Fields]:
    """A tool that the provider runs has its result inside the call's item."""
    return [_result(as_json(item[key]), _call_id(item)) for key in _HOSTED_RESULT_KEYS if key in item]


def _call_id(item: Fields) -> Any:
    return item.get("call_id", item.get("id"))


def _result(content: Any, call_id: Any) -> Fields:
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def _part(part: Fields) -> list[Fields]:
    if part.get("type") in ("input_text", "output_text", "refusal"):
        return [part | {"type": "text"}]
    if part.get("type") == "reasoning" and isinstance(part.get("summary"), list):
        return [reasoning_part(text) for text in _thoughts(part)]
    return [part]


API = Api(row=_row, messages=_messages, part=_part, bookkeeping=("phase", "logprobs", "caller", "namespace"))
