"""The envelopes round a request and its reply: in batch files, in logs, and in OpenAI's preference files."""

from typing import Any

from actcache.data.apis.api import Api, Fields, has_role, is_message, is_messages, object_in, without, without_reply
from actcache.data.values import texts_in
from actcache.errors import UserError

_ENVELOPES = ("body", "params", "request")
_CONVERSATIONS = ("messages", "input", "contents", "prompt")
_REQUEST_WRAPPERS = (*_ENVELOPES, "inputBodyJson", "kwargs", "input")
_REPLY_WRAPPERS = ("body", "outputBodyJson", "output", "message", "messages", "content", "completion")
_ALTERNATIVES = ("choices", "candidates", "generations", "completions")
_OF_AN_ANSWER = (*_ALTERNATIVES, "promptFeedback", "prompt_feedback")
_REPLY_COLUMNS = ("response", "output", "completion")
_PERHAPS_REPLY_COLUMNS = ("outputs", "result", "modelOutput")


def request_in(value: Any) -> Fields:
    """The request that an object is or wraps, if it is plainly one."""
    if not isinstance(value, dict):
        return {}
    is_of_one_text = value.keys() & {"model", "instructions"} and isinstance(value.get("input"), str)
    if is_of_one_text or any(is_messages(value.get(key)) for key in _CONVERSATIONS):
        return value
    return next(filter(None, (request_in(value.get(key)) for key in _REQUEST_WRAPPERS)), {})


def replies_in(value: Any, path: str = "") -> dict[str, Any]:
    """The replies that a value is or wraps, by their paths: messages, lists of them, or a completion's text."""
    if is_messages(value) and len(value) > 1 and all(map(_is_finished, value)):
        return {f"{path}.{number}": reply for number, reply in enumerate(value)}
    if is_messages(value) or (is_message(value) and "message" not in value):
        return {path: value}
    if not isinstance(value, dict):
        return {}
    if not has_role(value) and value.keys() & {"tool_calls", "additional_kwargs"}:  # which only a reply has
        return {path: value | {"role": "assistant"}}
    inner = [_alternatives(value[key], f"{path}.{key}") for key in _ALTERNATIVES if key in value]
    inner += [replies_in(value[key], f"{path}.{key}") for key in _REPLY_WRAPPERS if key in value]
    return next(filter(None, inner), {})


def _is_finished(message: Any) -> bool:
    return isinstance(message, dict) and message.get("finish_reason") in ("stop", "length")


def _alternatives(value: Any, path: str) -> dict[str, Any]:
    if isinstance(value, list):
        each = [_alternatives(item, f"{path}.{number}") for number, item in enumerate(value)]
        return {inner: reply for replies in each for inner, reply in replies.items()}
    # The options of a quiz are `choices` with a `text` too, but say nothing of how they ended.
    is_text = isinstance(value, dict) and value.get("text") and value.keys() & {"finish_reason", "generation_info"}
    return replies_in(value, path) or ({f"{path}.text": value["text"]} if is_text else {})


def only_reply(value: Any, path: str) -> Any:
    """The one reply that the value at this path is or wraps, or None."""
    replies = replies_in(value, path)
    if len(replies) < 2:
        return next(iter(replies.values()), None)
    first = next(iter(replies)).removeprefix(".")
    holder, _, field = first.partition(".0.")
    can_be_rows = field and not field[0].isdecimal()
    rows = f", or make a row of each with --rows {holder} --response-column {field}" if can_be_rows else ""
    raise UserError(f"it has {len(replies)} replies. Choose one with --response-column {first}{rows}.")


def is_blocked(reply: Any) -> bool:
    """Whether it is an API's answer with nothing said in it."""
    if not isinstance(reply, dict) or reply.keys().isdisjoint(_OF_AN_ANSWER) or replies_in(reply):
        return False
    return not any(text and path.endswith(("content", "text")) for path, text in texts_in(reply))


def _row(cells: Fields) -> Fields:
    cells = _with_request_opened(cells)
    cells = _with_reply_opened(cells)
    has_request = any(key in cells for key in _CONVERSATIONS)
    if not has_request and object_in(cells, "response") and cells.keys() & {"custom_id", "key"}:
        raise UserError(
            "this is a batch's output, which has replies but not their prompts. "
            "Join each line with the request of the same custom_id or key, or give the file of requests."
        )
    return cells


def _with_request_opened(cells: Fields) -> Fields:
    envelopes = ("input",) if "preferred_output" in cells else _ENVELOPES
    for envelope in envelopes:
        request = object_in(cells, envelope)
        outer = without(cells, envelope)
        if _has_conversation(request) and not _has_conversation(outer):
            return _named(request | {key: value for key, value in outer.items() if value is not None})
    return cells


def _has_conversation(fields: Fields) -> bool:
    return any(fields.get(key) for key in _CONVERSATIONS)


def _named(cells: Fields) -> Fields:
    """A joined output line has an `id` of the provider's, but the user's own name for the row is the useful one."""
    for key in ("custom_id", "key"):
        if key in cells:
            return without(cells, key) | {"id": cells[key]}
    return cells


def _with_reply_opened(cells: Fields) -> Fields:
    """A reply in a column of a usual name is opened when its cell is read."""
    body = object_in(object_in(cells, "response"), "body")
    if body and not replies_in({"choices": body.get("choices")}):
        cells = cells | {"response": body}
    reply = object_in(cells, "response")
    if (object_in(reply, "error") and not reply.get("output")) or is_blocked(reply):
        return without_reply(cells)
    if not cells.keys().isdisjoint(_REPLY_COLUMNS):
        return cells
    for name in (*_ALTERNATIVES, *_PERHAPS_REPLY_COLUMNS):
        if name in cells and not any(str(chosen).startswith(f"{name}.") for chosen in cells):
            reply = only_reply({name: cells[name]}, "") if name in _ALTERNATIVES else only_reply(cells[name], name)
            if reply is not None:
                return without(cells, name) | {"response": reply}
    return cells


API = Api(row=_row)
