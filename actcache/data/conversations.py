"""The messages in a cell, and the ways in which cells make up a conversation. A new shape is one entry in SHAPES."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from actcache.data.messages import ROLE_ALIASES, ROLE_KEYS, read_messages
from actcache.data.row import Message
from actcache.data.values import as_text, is_blank, parse_written, parsed_if_written, without_nulls

Parts = dict[str, list[Message]]  # the messages in each part's cell; empty for a part with no column
Conversations = dict[str, list[Message]]  # by the ending that each adds to the row's id

REQUEST_PARTS = ("messages", "context", "prompt", "text", "input")
_SHORTEST_REPEAT = 4  # characters
_END_OF_SENTENCE = re.compile(r"[.!?][A-Za-z0-9]")

_LIST_START = re.compile(r"""\s*\[\s*\{\s*["']""")
_MESSAGE_KEY = re.compile(rf"""["']({"|".join(ROLE_KEYS)}|content|parts)["']\s*:""", re.IGNORECASE)
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
_PART_TYPES = ("text", "input_text", "output_text", "thinking", "tool_use")
_REMEDY = "If the cell was cut short, export it again; if it is meant as plain text, pass --text-column."


@dataclass(frozen=True)
class Shape:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[Parts], Conversations]

    @property
    def parts(self) -> tuple[str, ...]:
        return self.required + self.optional


def speaker_of(part: str) -> str:
    """The role of plain text in a part's column."""
    if part == "system":
        return "system"
    return "assistant" if part in ("prefill", "response", "chosen", "rejected") else "user"


def _request(parts: Parts) -> list[Message]:
    """All that comes before the reply. Plain text in several columns is one message."""
    pieces = [message for name in REQUEST_PARTS for message in parts.get(name, [])]
    filled_columns = sum(bool(parts.get(name)) for name in REQUEST_PARTS)
    is_plain = all(message == Message(message.role, message.content) for message in pieces)
    if len(pieces) == filled_columns > 1 and is_plain:
        pieces = [Message(pieces[0].role, "\n\n".join(message.content for message in pieces))]
    return parts.get("history", []) + pieces + parts.get("prefill", [])


def _answered(request: list[Message], reply: list[Message]) -> list[Message]:
    """A request that ends in the assistant's own words is a prefill, which the reply continues in the same turn."""
    if not request or not reply:
        return request + reply
    *earlier, last = request
    first, *later = reply
    if not last.role == first.role == "assistant" or last.tool_calls:
        return request + reply
    if _starts_again(last, first):
        return [*earlier, _continued(replace(last, content=""), first), *later]
    if _is_new_turn(last, first):
        return request + reply
    return [*earlier, _continued(last, first), *later]


def _starts_again(prefill: Message, reply: Message) -> bool:
    """Whether the reply's column has the whole turn. A prefill such as `[` may well be followed by its like."""
    is_long_enough = len(prefill.content) >= _SHORTEST_REPEAT
    return reply.content == prefill.content or (is_long_enough and reply.content.startswith(prefill.content))


def _is_new_turn(earlier: Message, reply: Message) -> bool:
    """No turn goes on with reasoning after its text, or with a word straight after a full stop."""
    seam = earlier.content[-1:] + reply.content[:1]
    return bool(earlier.content and reply.reasoning) or bool(_END_OF_SENTENCE.match(seam))


def _continued(prefill: Message, continuation: Message) -> Message:
    shift = len(prefill.content)
    moved = [replace(span, start=span.start + shift, end=span.end + shift) for span in continuation.spans or ()]
    has_spans = prefill.spans is not None or continuation.spans is not None
    thoughts = dict.fromkeys((prefill.reasoning, continuation.reasoning))
    labels = [message.label for message in (prefill, continuation) if message.label is not None]
    return replace(
        continuation,
        content=prefill.content + continuation.content,
        reasoning="".join(thoughts),
        label=max(labels, default=None),
        spans=(*(prefill.spans or ()), *moved) if has_spans else None,
    )


def _exchange(parts: Parts) -> Conversations:
    return {"": _answered(_request(parts), parts["response"])}


def _preference_pair(parts: Parts) -> Conversations:
    request = _request(parts)
    if request[-1:] == parts["chosen"]:  # some datasets end their messages with the chosen reply
        request = request[:-1]
    conversations = {}
    for side in ("chosen", "rejected"):
        is_whole = _repeats(request, parts[side])
        conversations[f"/{side}"] = parts[side] if is_whole else _answered(request, parts[side])
    return conversations


def _repeats(request: list[Message], side: list[Message]) -> bool:
    """Whether a side of a pair has the request in it, perhaps after a system prompt or earlier turns."""
    if len(request) == 1:
        return request[0] in side
    return bool(request) and request[0] in side[:2]


# The first shape whose required parts all have a column is used.
SHAPES = {
    "pair after messages": Shape(("chosen", "rejected", "messages"), (), _preference_pair),
    "preference pair": Shape(("chosen", "rejected"), ("prompt", "input", "context", "history"), _preference_pair),
    "messages": Shape(("messages",), ("prefill", "response"), _exchange),
    "prompt": Shape(("prompt",), ("input", "context", "history", "prefill", "response"), _exchange),
    "input": Shape(("input",), ("context", "history", "prefill", "response"), _exchange),
    "text": Shape(("text",), ("context", "prefill", "response"), _exchange),
}


def is_written_conversation(cell: Any, role: str = "user") -> bool:
    """A single message counts only for other roles than the user's, since prompts that imitate one are common."""
    if not isinstance(cell, str):
        return False
    return _is_written_list(cell) or _is_transcript(cell) or (role != "user" and _is_written_message(cell))


def cell_messages(cell: Any, role: str, *, decode: bool, ignore_unknown_fields: bool) -> list[Message]:
    """Plain text is one message from `role`, and so is any other string unless `decode` is set."""
    if decode and isinstance(cell, str):
        cell = _decoded(cell, role)
    if is_blank(cell):
        return []
    if role != "user" and _is_content(cell):
        items = [{"role": role, "content": cell}]
    elif isinstance(cell, dict):
        items = [cell | {"role": role} if _lacks_role(cell) else cell]
    elif _is_history(cell):
        items = []
        for request, reply in cell:
            items.append({"role": "user", "content": request})
            items.append({"role": "assistant", "content": reply})
    elif isinstance(cell, list):
        items = cell
    else:
        return [Message(role, as_text(cell, "a message"))]
    return read_messages(items, ignore_unknown_fields)


def _decoded(text: str, role: str) -> Any:
    if role == "system":  # prose, unless it is exactly an API's message
        return parsed_if_written(text) if _is_written_message(text) else text
    if _is_transcript(text):
        _, *pieces = _TRANSCRIPT_TURN.split("\n\n" + text.lstrip())
        return [{"role": name, "content": said} for name, said in zip(pieces[::2], pieces[1::2], strict=True)]
    if is_written_conversation(text, role) or text.strip() == "[]":
        return parse_written(text, _REMEDY)
    parsed = parsed_if_written(text)
    return parsed if role == "user" and _is_history(parsed) else text


def _lacks_role(message: dict[str, Any]) -> bool:
    return without_nulls(message).keys() == {"parts"}


def _is_content(cell: Any) -> bool:
    """Whether it is a message's parts without the message, as Anthropic's system prompts and replies are."""
    if not isinstance(cell, list) or not all(isinstance(part, dict) for part in cell):
        return False
    if any(key in part for part in cell for key in ROLE_KEYS):
        return False
    return any(part.get("type") in _PART_TYPES or part.keys() == {"text"} for part in cell)


def _is_history(cell: Any) -> bool:
    """Whether it is a list of [request, reply] pairs, as Alpaca's history is."""
    if not isinstance(cell, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in cell):
        return False
    return not any(_is_message(said) for pair in cell for said in pair)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    has_role = any(str(value.get(key)).lower() in ROLE_ALIASES for key in ROLE_KEYS)
    has_content = not value.keys().isdisjoint(("content", "value", "parts", "tool_calls"))
    return (has_role and has_content) or _lacks_role(value)


def _is_written_message(text: str) -> bool:
    """Whether it spells out one message, or its typed parts. Other JSON may well be what was said."""
    parsed = parsed_if_written(text)
    return _is_message(parsed) or (_is_content(parsed) and all("type" in part for part in parsed))


def _is_written_list(text: str) -> bool:
    return bool(_LIST_START.match(text) and _MESSAGE_KEY.search(text))


def _is_transcript(text: str) -> bool:
    # Spreadsheets and cleaning scripts trim the blank lines that open a transcript.
    return text.startswith("\n\nHuman:") or (text.lstrip().startswith("Human:") and "\n\nAssistant:" in text)
