"""The ways in which columns make up a conversation. A new shape is one entry in SHAPES."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from actcache.data.row import Message

Parts = dict[str, list[Message]]  # the messages in each part's cell; empty for a part with no column
Conversations = dict[str, list[Message]]  # by the ending that each adds to the row's id

REQUEST_PARTS = ("messages", "context", "prompt", "text", "input")


@dataclass(frozen=True)
class Shape:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[Parts], Conversations]


def _request(parts: Parts) -> list[Message]:
    """All that comes before the reply. Plain text in several columns is one message."""
    pieces = [message for name in REQUEST_PARTS for message in parts.get(name, [])]
    filled_columns = sum(bool(parts.get(name)) for name in REQUEST_PARTS)
    is_plain = all(message == Message(message.role, message.content) for message in pieces)
    if len(pieces) == filled_columns > 1 and is_plain:
        pieces = [Message(pieces[0].role, "\n\n".join(message.content for message in pieces))]
    return parts.get("history", []) + pieces


def _answered(request: list[Message], reply: list[Message]) -> list[Message]:
    """A request that ends in the assistant's own words is a prefill, which the reply continues in the same turn."""
    if not (request and reply and request[-1].role == reply[0].role == "assistant") or request[-1].tool_calls:
        return request + reply
    prefill = request[-1]
    continuation = reply[0]
    shift = len(prefill.content)
    moved = [replace(span, start=span.start + shift, end=span.end + shift) for span in continuation.spans or ()]
    has_spans = prefill.spans is not None or continuation.spans is not None
    labels = [message.label for message in (prefill, continuation) if message.label is not None]
    whole = replace(
        continuation,
        content=prefill.content + continuation.content,
        reasoning=prefill.reasoning + continuation.reasoning,
        label=max(labels, default=None),
        spans=(*(prefill.spans or ()), *moved) if has_spans else None,
    )
    return [*request[:-1], whole, *reply[1:]]


def _exchange(parts: Parts) -> Conversations:
    return {"": _answered(_request(parts), parts["response"])}


def _preference_pair(parts: Parts) -> Conversations:
    request = _request(parts)
    conversations = {}
    for side in ("chosen", "rejected"):
        repeats_request = bool(request) and request[0] in parts[side][:2]  # perhaps after a system prompt
        conversations[f"/{side}"] = parts[side] if repeats_request else _answered(request, parts[side])
    return conversations


# The first shape whose required parts all have a column is used.
SHAPES = {
    "pair after messages": Shape(("chosen", "rejected", "messages"), (), _preference_pair),
    "preference pair": Shape(("chosen", "rejected"), ("prompt", "input", "context", "history"), _preference_pair),
    "messages": Shape(("messages",), ("response",), _exchange),
    "prompt": Shape(("prompt",), ("input", "context", "history", "response"), _exchange),
    "input": Shape(("input",), ("context", "history", "response"), _exchange),
    "text": Shape(("text",), ("context", "response"), _exchange),
}
