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
    last = before[-1]
    first = text[0]
    return (
        unicodedata.category(first).startswith("M")
        or _JOINER in (last, first)
        or (unicodedata.combining(last) == _VIRAMA and first.isalpha())
        or "\U0001f3fb" <= first <= "\U0001f3ff"  # skin tones
        or "\U000e0020" <= first <= "\U000e007f"  # tags, which spell regional flags
        or (_is_flag_letter(first) and sum(map(_is_flag_letter, before)) % 2 == 1)
    )


def _joins(earlier: Piece, piece: Piece) -> bool:
    return not (earlier.is_control or piece.is_control) and _continues(earlier.text, piece.text)


def _pieces(exchange: Exchange) -> list[Piece]:
    added_tokens = exchange.store.tokenizer.get_added_tokens_decoder()
    controls = {id for id, token in added_tokens.items() if token.special}
    ids = exchange.token_ids
    pieces: list[Piece] = []
    for index, text in enumerate(exchange.token_texts):
        if not text and index < len(ids) - 1:  # the start of a character, which a later token completes
            continue
        start = pieces[-1].stop if pieces else 0
        piece = Piece(text=text or "\ufffd", start=start, stop=index + 1, is_control=ids[index] in controls)
        if pieces and _joins(pieces[-1], piece):
            pieces[-1] = pieces[-1]._replace(text=pieces[-1].text + piece.text, stop=piece.stop)
        else:
            pieces.append(piece)
    return pieces


def turns(exchange: Exchange) -> list[Turn]:
    roles = exchange.roles
    by_role = groupby(_pieces(exchange), key=lambda piece: roles[piece.start])
    return [Turn(role=role, pieces=list(pieces)) for role, pieces in by_role]
