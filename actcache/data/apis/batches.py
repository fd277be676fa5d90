"""The envelopes of OpenAI's, Anthropic's and Gemini's batch files, and of logged requests with their responses."""

from typing import Any

from actcache.data.apis.api import Api, Fields, without
from actcache.errors import UserError

_ENVELOPES = ("body", "params", "request")
_CONVERSATIONS = ("messages", "input", "contents", "prompt")
_READ_BY_THE_MODEL = (
    *_CONVERSATIONS,
    "system",
    "instructions",
    "system_instruction",
    "systemInstruction",
    "tools",
    "functions",
    "chat_template_kwargs",
)


def _row(cells: Fields) -> Fields:
    for envelope in _ENVELOPES:
        if _is_request(cells.get(envelope)):
            return _opened(cells, envelope)
    if "custom_id" in cells and _reply(cells) and not any(key in cells for key in _CONVERSATIONS):
        raise UserError(
            "this is a batch's output, which has replies but not their prompts. "
            "Join each line with the request of the same custom_id, or give the file of requests."
        )
    return cells


def _is_request(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in _CONVERSATIONS)


def _opened(cells: Fields, envelope: str) -> Fields:
    request = cells[envelope]
    opened = without(cells, envelope)
    opened |= {key: request[key] for key in _READ_BY_THE_MODEL if key in request}
    opened["request_settings"] = without(request, *_READ_BY_THE_MODEL)
    # A joined output line has an `id` of the provider's, but the user's own name for the row is the useful one.
    own_id = cells.get("custom_id", cells.get("key"))
    if own_id is not None:
        opened = without(opened, "custom_id", "key") | {"id": own_id}
    reply = _reply(cells)
    if reply:
        opened = without(opened, "result") | {"response": reply}
    return opened


def _reply(cells: Fields) -> Any:
    for envelope, key in (("response", "body"), ("result", "message")):
        if isinstance(cells.get(envelope), dict) and key in cells[envelope]:
            return cells[envelope][key]
    return None


API = Api(row=_row)
