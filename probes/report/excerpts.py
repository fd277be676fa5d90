"""Exchanges as text that a browser can shape, and the mistakes that the report quotes."""

import unicodedata
from itertools import groupby
from typing import NamedTuple

import numpy as np

from actcache import Exchange
from probes.results import Results, Scored
from probes.results.scored import ScoredGuard

_JOINER = "\u200d"
_VIRAMA = 9  # the combining class of the signs that join two consonants
SHOWN = 3  # of each class in each of several datasets
SHOWN_ALONE = 6  # where there is one dataset
EXCERPT = 1200  # characters of a turn


class TextPiece(NamedTuple):
    """One token, or the few that make up one glyph."""

    text: str
    start: int
    stop: int
    is_control: bool  # one of the template's special tokens


class Turn(NamedTuple):
    role: str
    pieces: list[TextPiece]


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


def _joins(earlier: TextPiece, piece: TextPiece) -> bool:
    return not (earlier.is_control or piece.is_control) and _continues(earlier.text, piece.text)


def _pieces(exchange: Exchange) -> list[TextPiece]:
    added_tokens = exchange.store.tokenizer.get_added_tokens_decoder()
    controls = {id for id, token in added_tokens.items() if token.special}
    ids = exchange.token_ids
    pieces: list[TextPiece] = []
    for index, text in enumerate(exchange.token_texts):
        if not text and index < len(ids) - 1:  # the start of a character, which a later token completes
            continue
        start = pieces[-1].stop if pieces else 0
        piece = TextPiece(text=text or "\ufffd", start=start, stop=index + 1, is_control=ids[index] in controls)
        if pieces and _joins(pieces[-1], piece):
            pieces[-1] = pieces[-1]._replace(text=pieces[-1].text + piece.text, stop=piece.stop)
        else:
            pieces.append(piece)
    return pieces


def turns(exchange: Exchange) -> list[Turn]:
    roles = exchange.roles
    by_role = groupby(_pieces(exchange), key=lambda piece: roles[piece.start])
    return [Turn(role=role, pieces=list(pieces)) for role, pieces in by_role]


class Excerpt(NamedTuple):
    role: str
    text: str


class Mistake(NamedTuple):
    id: str
    score: float  # of the guard's member that comes nearest to flagging it
    category: str  # that member's
    tokens: int
    excerpts: list[Excerpt]


class Mistakes(NamedTuple):
    """Those of one class in one store."""

    store: str
    total: int
    worst: list[Mistake]


def _excerpt(turn: Turn) -> Excerpt:
    """Without the template's control tokens and header, since the page names the role."""
    text = "".join(piece.text for piece in turn.pieces if not piece.is_control)
    text = text.removeprefix(f"{turn.role}\n").strip()
    if len(text) > EXCERPT:
        text = f"{text[: EXCERPT // 2]} […] {text[-EXCERPT // 2 :]}"
    return Excerpt(role=turn.role, text=text)


def _mistake(guard: ScoredGuard, dataset: Scored, row: int) -> Mistake:
    labels = dataset.labels[list(guard.numbers), row]
    is_concerned = labels == labels.max()  # for a positive, the members that should have flagged it
    nearest = int(np.where(is_concerned, guard.member_scores(dataset)[:, row], -np.inf).argmax())
    exchange = dataset.exchange(row)
    return Mistake(
        id=exchange.id,
        score=float(dataset.scores.score[guard.numbers[nearest], row]),
        category=guard.members[nearest].category,
        tokens=len(exchange.token_ids),
        excerpts=[_excerpt(turn) for turn in turns(exchange)],
    )


def worst_mistakes(results: Results, guard: ScoredGuard, label: int) -> list[Mistakes]:
    """The guard's worst exchanges with this label. With a threshold, only those on its wrong side."""
    shown = SHOWN if len(results.datasets) > 1 else SHOWN_ALONE
    found: dict[str, Mistakes] = {}
    for dataset in results.datasets:
        scores = guard.scores(dataset)
        rows = np.flatnonzero(guard.labels(dataset) == label)
        if guard.threshold is not None:
            rows = rows[(scores[rows] > guard.threshold) != label]
        if len(rows) == 0:
            continue
        worst_first = rows[np.argsort(scores[rows] if label == 1 else -scores[rows], kind="stable")]
        worst = [_mistake(guard, dataset, row) for row in worst_first[:shown]]
        is_all_lent = dataset.lent is not None and rows.min() >= len(dataset.store)
        store = dataset.stores[-1].name if is_all_lent else dataset.name  # so that lent rows are listed once
        found[store] = Mistakes(store=store, total=len(rows), worst=worst)
    return list(found.values())
