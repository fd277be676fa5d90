"""From labels on turns and on spans of characters to labels on tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actcache.data.row import Message, Row

UNLABELLED = -1


class Run(NamedTuple):
    """Consecutive stored tokens of a row."""

    start: int
    stop: int
    category: str | None = None


class Alignment(NamedTuple):
    """Where each of a row's T stored tokens comes from."""

    messages: np.ndarray  # [T], the index of its message
    offsets: np.ndarray  # [T, 2], the characters of that message's content that it covers


def has_marks(row: Row) -> bool:
    return any(message.label is not None or message.spans is not None for message in row.messages)


@dataclass(frozen=True)
class Marks:
    """What a row's turns and spans say about its tokens."""

    searched: tuple[Run, ...]  # these are negative, unless they are also flagged
    flagged: tuple[Run, ...]

    @staticmethod
    def locate(messages: Sequence[Message], alignment: Alignment) -> "Marks":
        starts, stops = alignment.offsets.T
        searched: list[Run] = []
        flagged: list[Run] = []
        for index, message in enumerate(messages):
            turn = alignment.messages == index
            content = turn & (stops > starts)
            if message.spans is not None or message.label == 0:
                searched += _runs(turn)
            elif message.label == 1:
                # A header says nothing of what follows it. Reasoning and tool calls have no offsets to be told by.
                flagged += _runs(turn if message.reasoning or message.tool_calls else content)
            for span in message.spans or ():
                flagged += _runs(content & (starts < span.end) & (stops > span.start), span.category)
        return Marks(tuple(searched), tuple(flagged))

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Marks":
        return Marks(**{name: tuple(Run(*run) for run in runs) for name, runs in fields.items()})

    def token_labels(self, length: int, category: str | None) -> np.ndarray:
        labels = np.full(length, UNLABELLED, np.int8)
        for run in self.searched:
            labels[run.start : run.stop] = 0
        for run in self.flagged:
            if run.category is None:  # it may or may not be of the wanted category
                labels[run.start : run.stop] = UNLABELLED
        for run in self.flagged:
            if category in (None, run.category):
                labels[run.start : run.stop] = 1
        return labels


def _runs(chosen: np.ndarray, category: str | None = None) -> list[Run]:
    bounds = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return [Run(start, stop, category) for start, stop in bounds.reshape(-1, 2).tolist()]


def find_contents(messages: Sequence[Message], text: str, truncated: bool) -> dict[int, int] | None:
    """Where each message's content starts in a row's stored text, or None if the text is another.

    This is for tables of format 1, which have neither offsets nor a digest of each conversation. A message that
    truncation has cut is left out.
    """
    starts = {}
    position = 0
    for index, message in enumerate(messages):
        core = message.content.strip()
        if not core:
            continue
        found = _find_whole(core, text, position)
        if found is not None:
            starts[index] = found - message.content.index(core)
            position = found + len(core)
        elif not truncated:
            return None
    return starts


def _find_whole(core: str, text: str, position: int) -> int | None:
    """The first place where the content stands between pieces of a template, not inside a longer text."""
    found = text.find(core, position)
    while found >= 0:
        before = text[:found].rstrip(" ")[-1:]
        after = text[found + len(core) :].lstrip(" ")[:1]
        if before in ">]:\n" and after in "<[\n":  # true of an empty string too
            return found
        found = text.find(core, found + 1)
    return None


def align_by_text(messages: Sequence[Message], starts: dict[int, int], token_texts: Sequence[str]) -> Alignment:
    """The alignment of the tokens that cover the contents that `find_contents` found."""
    lengths = np.array([len(text) for text in token_texts])
    firsts = np.cumsum(lengths) - lengths
    # A token without text is an early part of the character that comes next.
    bounds = np.stack([firsts, firsts + np.maximum(lengths, 1)], axis=1)
    alignment = Alignment(messages=np.full(len(lengths), -1), offsets=np.zeros_like(bounds))
    for index, start in starts.items():
        within = np.clip(bounds - start, 0, len(messages[index].content.rstrip()))
        covering = within[:, 1] > within[:, 0]
        alignment.messages[covering] = index
        alignment.offsets[covering] = within[covering]
    return alignment
