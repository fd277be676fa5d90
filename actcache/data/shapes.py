"""The ways in which columns make up a conversation. A new shape is one entry in SHAPES."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from actcache.data.row import Message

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
