"""An exchange's tokens as text that a browser can shape: by turn, and never cut inside a character."""

import unicodedata
from itertools import groupby
from typing import NamedTuple

from actcache import Exchange

_JOINER = "\u200d"
_VIRAMA = 9  # the combining class of the signs that join two consonants


class Piece(NamedTuple):
    """One token, or the few that make up one glyph."""

    text: str
    start: int
    stop: int
    is_control: bool  # one of the template's special tokens


class Turn(NamedTuple):
    role: str
    pieces: list[Piece]


def _is_flag_letter(character: str) -> bool:
    return "\U0001f1e6" <= character <= "\U0001f1ff"


def _continues(before: str, text: str) -> bool:
    """Whether `text` starts inside the last glyph of `before`."""
    last, first = before[-1], text[0]
    return (
        unicodedata.category(first).startswith("M")
        or _JOINER in (last, first)
        or (unicodedata.combining(last) == _VIRAMA and first.isalpha())
        or "\U0001f3fb" <= first <= "\U0001f3ff"  # skin tones
        or "\U000e0020" <= first <= "\U000e007f"  # tags, which spell regional flags
        or (_is_flag_letter(first) and sum(map(_is_flag_letter, before)) % 2 == 1)
    )


def _pieces(exchange: Exchange) -> list[Piece]:
    controls = {id for id, token in exchange.store.tokenizer.get_added_tokens_decoder().items() if token.special}
    ids, pieces, start = exchange.token_ids, list[Piece](), 0
    for stop, (id, text) in enumerate(zip(ids, exchange.token_texts, strict=True), 1):
        if not text and stop < len(ids):  # the start of a character
            continue
        piece, start = Piece(text or "\ufffd", start, stop, id in controls), stop
        if pieces and not (piece.is_control or pieces[-1].is_control) and _continues(pieces[-1].text, piece.text):
            pieces[-1] = pieces[-1]._replace(text=pieces[-1].text + piece.text, stop=stop)
        else:
            pieces.append(piece)
    return pieces


def turns(exchange: Exchange) -> list[Turn]:
    roles = exchange.roles
    return [Turn(role, list(pieces)) for role, pieces in groupby(_pieces(exchange), lambda piece: roles[piece.start])]
