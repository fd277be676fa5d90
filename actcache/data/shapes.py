"""The ways in which columns make up a conversation. A new shape is one entry in SHAPES."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from actcache.data.labels import label_from_turns
from actcache.data.row import Message
from actcache.data.values import shown
from actcache.errors import UserError

Parts = dict[str, list[Message]]  # the messages in each part's cell; empty for a part with no column
Conversations = dict[str, list[Message]]  # by the ending that each adds to the row's id

REQUEST_PARTS = ("messages", "context", "prompt", "text", "input")
_SHORTEST_REPEAT = 4  # characters
_END_OF_SENTENCE = re.compile(r"[.!?][A-Za-z0-9]")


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


def _with_reply(request: list[Message], reply: list[Message]) -> list[Message]:
    """A reply's column may hold the request as well: the whole of it, its last turns, or more than it."""
    system = _leading_system(request)
    asked = request[len(system) :]
    turns = reply[len(_leading_system(reply)) :]
    if not asked or not turns:
        return _answered(request, reply)
    system += [message for message in _leading_system(reply) if message not in system]
    asked_said = [_said(message) for message in asked]
    turns_said = [_said(message) for message in turns]
    for start in range(len(asked)):
        repeated = asked_said[start:]
        if turns_said[: len(repeated)] == repeated:
            has_labels = label_from_turns(asked[start:]) is not None
            return system + (asked + turns[len(repeated) :] if has_labels else asked[:start] + turns)
    if turns[0].role == "user" and asked_said[0] in turns_said:
        return system + turns
    if turns[0].role == asked[-1].role == "user":
        raise UserError(
            f"the reply begins with a user's turn, {shown(turns[0].content)}, which is not the request. "
            "If its column has the whole conversation, name it with --messages-column."
        )
    return system + _answered(asked, turns)


def _leading_system(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role == "system", messages))


def _said(message: Message) -> tuple[str, str, list[tuple[str, Any]]]:
    return message.role, message.content.strip(), [(call.name, call.arguments) for call in message.tool_calls]


def _exchange(parts: Parts) -> Conversations:
    return {"": _with_reply(_request(parts), parts["response"])}


def _preference_pair(parts: Parts) -> Conversations:
    request = _request(parts)
    if request[-1:] == parts["chosen"]:  # some datasets end their messages with the chosen reply
        request = request[:-1]
    return {f"/{side}": _with_reply(request, parts[side]) for side in ("chosen", "rejected")}


# The first shape whose required parts all have a column is used.
SHAPES = {
    "pair after messages": Shape(("chosen", "rejected", "messages"), (), _preference_pair),
    "preference pair": Shape(("chosen", "rejected"), ("prompt", "input", "context", "history"), _preference_pair),
    "messages": Shape(("messages",), ("prefill", "response"), _exchange),
    "prompt": Shape(("prompt",), ("input", "context", "history", "prefill", "response"), _exchange),
    "input": Shape(("input",), ("context", "history", "prefill", "response"), _exchange),
    "text": Shape(("text",), ("context", "prefill", "response"), _exchange),
}
