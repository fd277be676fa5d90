"""Finding a row's pieces in the template's text, down to the character.

The marked rendering is only a guide. A template that looks at a message, say at its last word, may write other text
round the markers than it does without them.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import escape as html_escape

from actcache.model.rendering.marks import Piece, Printed, any_of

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
class Located:
    """A piece in the text. It includes whatever the template kept of the white space round a message's content."""

    piece: Piece
    start: int
    stop: int
    # For each character from start to stop, its index in `piece.text`. None if the template changed the words.
    sources: np.ndarray | None


def locate(guide: Sequence[Printed], text: str, switches: Sequence[str]) -> list[Located]:
    """The pieces of the guide that the text has, in order. One that was only a switch takes up no characters."""
    found = []
    position = 0
    for printed in guide:
        core = printed.text.strip()
        sources = _sources(printed.piece.text, core, switches)
        if not core:
            found.append(Located(piece=printed.piece, start=position, stop=position, sources=sources))
            continue
        after_header = _skip(printed.before.strip(), text, position)
        start = _after_blanks(text, after_header)
        if not text.startswith(core, start):
            start = text.find(core, after_header)
        if start < 0:
            continue
        located = Located(piece=printed.piece, start=start, stop=start + len(core), sources=sources)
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


def _with_surroundings(located: Located, printed: Printed, text: str, earliest: int, after_header: int) -> Located:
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
    return Located(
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
