"""Markers that show where a template puts each piece of a row, and stand-ins that hide control strings from it.

Both are runs of digits, which pass unchanged through any escaping or change of case.
"""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

_NONCE = str(10**19 + secrets.randbelow(9 * 10**19))  # in no one's text
_STAND_IN = re.compile(f"{_NONCE}0([0-9]{{7}})")
_MARKER = re.compile(f"{_NONCE}([12])([0-9]{{7}})")
_BEGIN = "1"
_END = "2"


class Kind(Enum):
    """The kinds of piece in a row. The values are shown to users."""

    CONTENT = "message text"
    REASONING = "reasoning"
    CALL = "tool calls"
    TOOL = "tool definitions"
    NAME = "speakers' names"


@dataclass(frozen=True, eq=False)  # two pieces with the same text are still two
class Piece:
    """A stretch of a row's text, without the white space round it, which many templates trim."""

    kind: Kind
    message: int  # index into `row.messages`, or NO_MESSAGE
    text: str = ""
    tool: int = 0  # for a tool definition, its index
    required: bool = True  # whether the row has lost something if the template does not print it
    start: int | None = None  # its place in the message's content, if it is part of that
    lead: str = ""  # the white space before it and after it
    trail: str = ""
    tags: str = ""  # what stands before it in a content with a think block, such as "</think>"


@dataclass(frozen=True)
class Printed:
    """A piece as it came out of the template."""

    piece: Piece
    text: str
    before: str  # the template's own text since the piece before
    after: str = ""  # and up to the next


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the strings, and nothing if there are none."""
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class StandIns:
    """Swaps the control strings that the data contains for stand-ins, so that the only ones left are the template's."""

    def __init__(self, controls: Iterable[str]) -> None:
        self._strings = sorted(set(controls))
        self._numbers = {string: number for number, string in enumerate(self._strings)}
        self._pattern = any_of(self._strings)

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda match: f"{_NONCE}0{self._numbers[match[0]]:07}", text)

    def restore(self, text: str) -> str:
        return _STAND_IN.sub(lambda match: self._strings[int(match[1])], text)

    def places(self, text: str) -> list[range]:
        """Where the hidden strings are, once the text is restored."""
        places = []
        shift = 0
        for match in _STAND_IN.finditer(text):
            length = len(self._strings[int(match[1])])
            places.append(range(match.start() + shift, match.start() + shift + length))
            shift += length - len(match[0])
        return places


class Pen:
    """Writes a row's text for a template, with its control strings hidden."""

    def __init__(self, stand_ins: StandIns) -> None:
        self.hide = stand_ins.hide

    def write(self, text: str, piece: Piece, hidden: str | None = None) -> str:
        """`hidden` is the text with its stand-ins, if some control strings are to be left in it."""
        return self.hide(text) if hidden is None else hidden


class MarkingPen(Pen):
    """Also puts markers round each piece, and keeps a list of the pieces."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__(stand_ins)
        self.pieces: list[Piece] = []

    def write(self, text: str, piece: Piece, hidden: str | None = None) -> str:
        hidden = super().write(text, piece, hidden)
        core = text.strip()
        if not core:
            return hidden
        if piece.start is not None:
            lead = text[: len(text) - len(text.lstrip())]
            piece = replace(piece, start=piece.start + len(lead), lead=lead, trail=text[len(lead) + len(core) :])
        number = len(self.pieces)
        self.pieces.append(replace(piece, text=core))
        # The outer white space is left out, so that all the white space round the markers is the template's.
        return f"{_NONCE}{_BEGIN}{number:07}{hidden.strip()}{_NONCE}{_END}{number:07}"

    def find(self, marked: str) -> list[Printed]:
        """The pieces that kept both their markers, in the order in which the template printed them."""
        found: list[Printed] = []
        position = 0
        begin = None
        for marker in _MARKER.finditer(marked):
            if marker[1] == _END and begin and begin[2] == marker[2]:
                before = _MARKER.sub("", marked[position : begin.start()])
                text = marked[begin.end() : marker.start()]
                found.append(Printed(piece=self.pieces[int(marker[2])], text=text, before=before))
                position = marker.end()
            begin = marker if marker[1] == _BEGIN else None
        afters = [printed.before for printed in found[1:]] + [marked[position:]]
        return [replace(printed, after=after) for printed, after in zip(found, afters, strict=False)]
