"""The envelopes round a request and its reply: in batch files, in logs, and in OpenAI's preference files."""

from actcache.data.apis.api import Api, Fields, object_in, without, without_reply
from actcache.errors import UserError

_ENVELOPES = ("body", "params", "request")
_CONVERSATIONS = ("messages", "input", "contents", "prompt")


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
    openai_reply = object_in(object_in(cells, "response"), "body")
    anthropic_reply = object_in(object_in(cells, "result"), "message")
    if openai_reply:
        cells = cells | {"response": openai_reply}
    elif anthropic_reply:
        cells = without(cells, "result") | {"response": anthropic_reply}
    reply = object_in(cells, "response")
    is_failure = object_in(reply, "error") and not reply.get("output")
    return without_reply(cells) if is_failure else cells


API = Api(row=_row)
