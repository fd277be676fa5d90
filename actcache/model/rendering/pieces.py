"""Finding where a template puts each piece of a row, down to the character.

The row is rendered a second time with markers round its pieces. That is only a guide, since a template that looks at
a message may write other text round the markers than it does without them. Markers, and the stand-ins that hide
control strings from the template, are runs of digits, which pass unchanged through any escaping or change of case.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
from markupsafe import escape as html_escape

_NONCE = str(10**19 + secrets.randbelow(9 * 10**19))  # in no one's text
_STAND_IN = re.compile(f"{_NONCE}0([0-9]{{7}})")
_MARKER = re.compile(f"{_NONCE}([12])([0-9]{{7}})")
_BEGIN = "1"
_END = "2"


class PieceKind(Enum):
    """The kinds of piece in a row. The values are shown to users."""

    CONTENT = "message text"
    REASONING = "reasoning"
    CALL = "tool calls"
    TOOL = "tool definitions"
    NAME = "speakers' names"


@dataclass(frozen=True, eq=False)  # two pieces with the same text are still two
class RowPiece:
    """A stretch of a row's text, without the white space round it, which many templates trim."""

    kind: PieceKind
    message: int  # index into `row.messages`, or NO_MESSAGE
    text: str = ""
    tool: int = 0  # for a tool definition, its index
    required: bool = True  # whether the row has lost something if the template does not print it
    start: int | None = None  # its place in the message's content, if it is part of that
    lead: str = ""  # the white space before it and after it
    trail: str = ""
    tags: str = ""  # what stands before it in a content with a think block, such as "</think>"


@dataclass(frozen=True)
class PrintedPiece:
    """A piece as it came out of the template."""

    piece: RowPiece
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


class PieceWriter:
    """Writes a row's text for a template, with its control strings hidden."""

    def __init__(self, stand_ins: StandIns) -> None:
        self.hide = stand_ins.hide

    def write(self, text: str, piece: RowPiece, hidden: str | None = None) -> str:
        """`hidden` is the text with its stand-ins, if some control strings are to be left in it."""
        return self.hide(text) if hidden is None else hidden


class MarkingWriter(PieceWriter):
    """Also puts markers round each piece, and keeps a list of the pieces."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__(stand_ins)
        self.pieces: list[RowPiece] = []

    def write(self, text: str, piece: RowPiece, hidden: str | None = None) -> str:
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

    def find(self, marked: str) -> list[PrintedPiece]:
        """The pieces that kept both their markers, in the order in which the template printed them."""
        found: list[PrintedPiece] = []
        position = 0
        begin = None
        for marker in _MARKER.finditer(marked):
            if marker[1] == _END and begin and begin[2] == marker[2]:
                before = _MARKER.sub("", marked[position : begin.start()])
                text = marked[begin.end() : marker.start()]
                found.append(PrintedPiece(piece=self.pieces[int(marker[2])], text=text, before=before))
                position = marker.end()
            begin = marker if marker[1] == _BEGIN else None
        afters = [printed.before for printed in found[1:]] + [marked[position:]]
        return [replace(printed, after=after) for printed, after in zip(found, afters, strict=False)]


_BLANK = re.compile(r"\s|\\[nrt]")  # one character of white space, perhaps escaped
_BLANKS = re.compile(rf"(?:{_BLANK.pattern})+")

# The ways in which templates write one character.
ESCAPES: list[Callable[[str], str]] = [
    lambda character: json.dumps(character, ensure_ascii=False)[1:-1],
    lambda character: json.dumps(character)[1:-1],
    lambda character: repr(character)[1:-1],
    lambda character: repr(character + '"')[1:-2],  # as in a string with both kinds of quote
    lambda character: str(html_escape(character)),
]


@dataclass(frozen=True)
class LocatedPiece:
    """A piece in the text. It includes whatever the template kept of the white space round a message's content."""

    piece: RowPiece
    start: int
    stop: int
    # For each character from start to stop, its index in `piece.text`. None if the template changed the words.
    sources: np.ndarray | None


def locate(guide: Sequence[PrintedPiece], text: str, switches: Sequence[str]) -> list[LocatedPiece]:
    """The pieces of the guide that the text has, in order. One that was only a switch takes up no characters."""
    found = []
    position = 0
    for printed in guide:
        core = printed.text.strip()
        sources = _sources(printed.piece.text, core, switches)
        if not core:
            found.append(LocatedPiece(piece=printed.piece, start=position, stop=position, sources=sources))
            continue
        after_header = _skip(printed.before.strip(), text, position)
        start = _after_blanks(text, after_header)
        if not text.startswith(core, start):
            start = text.find(core, after_header)
        if start < 0:
            continue
        located = LocatedPiece(piece=printed.piece, start=start, stop=start + len(core), sources=sources)
        found.append(_with_surroundings(located, printed, text, position, after_header))
        position = found[-1].stop
    return found


def _skip(own_text: str, text: str, position: int) -> int:
    """The position after the template's own text, or after as much of its end as can be found."""
    start = _after_blanks(text, position)
    if own_text and text.startswith(own_text, start):
        return start + len(own_text)
    # All of it might be found in a later turn, and a very short ending anywhere.
    for ending in (own_text[-12:], own_text[-4:]):
        start = text.find(ending, position)
        if start >= 0:
            return start + len(ending)
    return position


def _with_surroundings(
    located: LocatedPiece, printed: PrintedPiece, text: str, earliest: int, after_header: int
) -> LocatedPiece:
    """Take in the think tags and the white space that came from the content and not from the template."""
    piece = located.piece
    if located.sources is None or not (piece.tags or piece.lead or piece.trail):
        return located

    if piece.tags and text.endswith(piece.tags + piece.lead, earliest, located.start):
        lead = list(piece.tags + piece.lead)
    else:
        own_lead = len(printed.before) - len(printed.before.rstrip())
        kept = _BLANK.findall(text, after_header + own_lead, located.start)
        lead = kept[max(0, len(kept) - len(piece.lead)) :]
        if not text.endswith("".join(lead), earliest, located.start):
            lead = []

    following = _blanks_at(text, located.stop)
    kept_count = len(following) - len(_blanks_at(printed.after, 0))
    trail = following[: max(0, min(kept_count, len(piece.trail)))]

    lead_sources = np.repeat(np.arange(-len(lead), 0), [len(form) for form in lead])
    trail_sources = np.repeat(len(piece.text) + np.arange(len(trail)), [len(form) for form in trail])
    return LocatedPiece(
        piece=piece,
        start=located.start - len(lead_sources),
        stop=located.stop + len(trail_sources),
        sources=np.concatenate([lead_sources, located.sources, trail_sources]),
    )


def _after_blanks(text: str, position: int) -> int:
    blanks = _BLANKS.match(text, position)
    return blanks.end() if blanks else position


def _blanks_at(text: str, position: int) -> list[str]:
    return _BLANK.findall(text, position, _after_blanks(text, position))


def _sources(original: str, printed: str, switches: Sequence[str]) -> np.ndarray | None:
    """For each printed character, the original one that it stands for. None if words were lost or changed."""
    if printed == original:
        return np.arange(len(original))
    for escape in ESCAPES:
        table = {character: escape(character) for character in set(original)}
        forms = [table[character] for character in original]
        if "".join(forms) == printed:
            return np.repeat(np.arange(len(original)), [len(form) for form in forms])
    return _sources_after_edits(original, printed, switches)


def _sources_after_edits(original: str, printed: str, switches: Sequence[str]) -> np.ndarray | None:
    """A template may take out its switches, and change white space."""
    obeyed = any_of(switch for switch in switches if printed.count(switch) < original.count(switch))
    blanked = obeyed.sub(lambda match: " " * len(match[0]), original)
    if "".join(blanked.split()) != "".join(printed.split()):
        return None
    visible = (index for index, character in enumerate(blanked) if not character.isspace())
    sources = [-1]
    for character in printed:
        if not character.isspace():
            sources.append(next(visible))
        elif original[sources[-1] + 1].isspace():
            sources.append(sources[-1] + 1)
        else:
            sources.append(sources[-1])
    return np.array(sources[1:], int)
