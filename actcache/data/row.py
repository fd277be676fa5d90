"""One exchange, in the single form that every input format is brought to."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from actcache.support.seals import digest


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # parsed JSON, or the text as given where it is not JSON
    id: str | None = None


@dataclass(frozen=True)
class Span:
    """Characters of a message's content that belong to the class to flag. `end` is excluded."""

    start: int
    end: int
    category: str | None = None


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant, tool, or any other name that the data uses
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    name: str | None = None
    tool_call_id: str | None = None
    label: int | None = None  # of the whole turn
    spans: tuple[Span, ...] | None = None  # empty if it was searched and has none; None if it was not searched

    def as_read(self) -> dict[str, Any]:
        """The fields that the model reads, as JSON values."""
        fields = vars(self) | {"tool_calls": tuple(map(asdict, self.tool_calls))}  # asdict(self) is slow
        del fields["label"], fields["spans"]
        return fields


# For finding out how a template writes a tool's turns. Mistral's takes only an id of nine letters and digits.
SAMPLE_CALL = Message("assistant", tool_calls=(ToolCall("f", {"x": "1"}, id="abc123xyz"),))
SAMPLE_RESULT = Message("tool", "1", tool_call_id="abc123xyz")


class OwnStart(NamedTuple):
    """Where a row's own text begins, after the context that it was placed in."""

    message: int
    character: int
    lead_in: int  # how many of the context's last tokens are stored with it


@dataclass(frozen=True)
class Row:
    id: str
    messages: tuple[Message, ...]
    label: int | None = None  # 1 is the class to flag
    tools: tuple[dict[str, Any], ...] = ()
    columns: dict[str, Any] = field(default_factory=dict)  # the other columns, as JSON values
    label_column: str | None = field(default=None, compare=False)  # where the label was read from
    label_value: Any = field(default=None, compare=False)  # the label as it was written there
    template_options: dict[str, Any] = field(default_factory=dict)  # the row's `chat_template_kwargs`
    own_start: OwnStart | None = None

    def conversation_json(self) -> str:
        """The messages and tools, with keys in their own order, since the model sees that order."""
        return json.dumps([[message.as_read() for message in self.messages], self.tools])


def prompt_of(row: Row) -> Row:
    """The row without its final reply."""
    messages = list(row.messages)
    while len(messages) > 1 and messages[-1].role == "assistant":
        messages.pop()
    return replace(row, messages=tuple(messages))


def has_reply(row: Row) -> bool:
    return row.messages[-1].role == "assistant"


def conversation_digest(row: Row) -> str:
    """Equal for two rows that show the model the same thing, whatever their ids, labels and columns."""
    return digest(row.conversation_json(), row.template_options, *(row.own_start or ()))


def digest_of(rows: Iterable[Row]) -> str:
    """Of the rows' ids, conversations, labels and columns. Store format 1 knows a data file by this digest."""
    digests = []
    for row in rows:
        messages = [message.as_read() for message in row.messages]
        fields = {"id": row.id, "messages": messages, "label": row.label, "tools": row.tools, "columns": row.columns}
        digests.append(digest(fields, row.conversation_json()))
    return digest(digests)
