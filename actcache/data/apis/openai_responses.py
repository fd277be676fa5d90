"""OpenAI's Responses, where reasoning, each call and each result is an item of its own beside the messages."""

from typing import Any

from actcache.data.apis.api import Api, Fields, as_json, call_part, objects_in, reasoning_part, text_part, without
from actcache.errors import UserError

_ARGUMENT_KEYS = ("arguments", "input", "action", "operation")
_HOSTED_ARGUMENT_KEYS = ("code", "queries")
_HOSTED_RESULT_KEYS = ("output", "outputs", "results", "error")


def _row(cells: Fields) -> Fields:
    response = cells.get("response")
    if isinstance(response, dict) and isinstance(response.get("output"), list):
        cells = cells | {"response": response["output"]}
    if "input" in cells and isinstance(cells.get("text"), dict):  # the reply's format, not a text
        cells = without(cells, "text") | {"text_settings": cells["text"]}
    return cells


def _messages(items: list[Fields]) -> list[Fields]:
    """Reasoning, text and calls that follow one another are one turn of the assistant's."""
    messages: list[Fields] = []
    for item in items:
        kind = "" if "role" in item else str(item.get("type", ""))
        if kind == "item_reference":
            raise UserError("an item_reference stands for text that the file lacks. Put the item itself in its place.")
        if kind == "reasoning":
            _add_to_turn(messages, [reasoning_part(text) for text in _thoughts(item)])
        elif kind.endswith("_call"):
            _add_to_turn(messages, [_call(item)])
            messages += _hosted_results(item)
        elif kind.endswith("_call_output"):
            messages.append(without(item, "output", "call_id") | _result(item.get("output"), item.get("call_id")))
        elif item.get("role") == "assistant" and messages and _has_only_reasoning(messages[-1]):
            messages[-1] = item | {"content": messages[-1]["content"] + _parts_of(item)}
        else:
            messages.append(item)
    return messages


def _add_to_turn(messages: list[Fields], parts: list[Fields]) -> None:
    if messages and messages[-1].get("role") == "assistant":
        messages[-1] = messages[-1] | {"content": _parts_of(messages[-1]) + parts}
    elif parts:
        messages.append({"type": "reasoning_and_calls", "role": "assistant", "content": parts})


def _has_only_reasoning(message: Fields) -> bool:
    return message.get("type") == "reasoning_and_calls" and all(
        part["type"] == "reasoning" for part in message["content"]
    )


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
    return [part]


API = Api(row=_row, messages=_messages, part=_part, bookkeeping=("phase", "logprobs", "caller", "namespace"))
