"""Exchanges as text that a browser can shape, and the rows that the report quotes."""

import heapq
import unicodedata
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import pandas as pd
from tokenizers.decoders import DecodeStream

from actcache import Exchange, Store
from actcache.data import ROLE_HEADER, control_ids
from actcache.settings import ROLES
from probes.bank.scoring import Trace, trace_store
from probes.core import Calibration, Probe
from probes.report.sections import counted
from probes.results.review import GuardReview

_JOINER = "\u200d"
_VIRAMA = 9  # the combining class of the signs that join two consonants
_HEADER_TOKENS = 16

OPEN = 3  # quotes of each list that are not folded away
PAGE_TOKENS = 250_000  # for all the mistakes together,
MOST_TOKENS = 210  # and for each of them
FEWEST_TOKENS = 30
MOST_MARKS = 8
MOST_DRAWS = 30  # of calibration that are quoted, and not only named
TRACED_AT_ONCE = 1000


class TextPiece(NamedTuple):
    """One token, or the few that make up one glyph."""

    text: str
    start: int
    stop: int
    is_control: bool  # one of the template's special tokens


class Turn(NamedTuple):
    role: str
    pieces: list[TextPiece]


class Stretch(NamedTuple):
    text: str
    is_marked: bool = False


CUT = Stretch(" […] ")


class Excerpt(NamedTuple):
    role: str
    stretches: list[Stretch]


class Quote(NamedTuple):
    anchor: str | None
    id: str
    facts: str
    excerpts: list[Excerpt]


class Quotes(NamedTuple):
    title: str
    first: list[Quote]
    rest: list[Quote]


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


def _pieces(exchange: Exchange, window: range) -> list[TextPiece]:
    tokenizer = exchange.store.tokenizer
    controls = control_ids(tokenizer)
    stream = DecodeStream(skip_special_tokens=False)
    pieces: list[TextPiece] = []
    for index, id in zip(window, exchange.token_ids[window.start : window.stop], strict=True):
        text = stream.step(tokenizer, id)
        if not text and index < window.stop - 1:  # the start of a character, which a later token completes
            continue
        start = pieces[-1].stop if pieces else window.start
        piece = TextPiece(text=text or "\ufffd", start=start, stop=index + 1, is_control=id in controls)
        if pieces and _joins(pieces[-1], piece):
            pieces[-1] = pieces[-1]._replace(text=pieces[-1].text + piece.text, stop=piece.stop)
        else:
            pieces.append(piece)
    return pieces


def turns(exchange: Exchange, window: range | None = None) -> list[Turn]:
    """Of all the exchange's tokens, or of some."""
    roles = exchange.role_indices
    by_role = groupby(_pieces(exchange, window or range(len(roles))), key=lambda piece: roles[piece.start])
    return [Turn(role=ROLES[role], pieces=list(pieces)) for role, pieces in by_role]


def _without_template(pieces: list[TextPiece]) -> list[TextPiece]:
    """Without control tokens, the names of roles that follow them, and the blank space around."""
    kept: list[TextPiece] = []
    for number, (is_control, members) in enumerate(groupby(pieces, key=lambda piece: piece.is_control)):
        stretch = [] if is_control else list(members)
        header = ROLE_HEADER.match("".join(piece.text for piece in stretch[:_HEADER_TOKENS])) if number else None
        ends = accumulate(len(piece.text) for piece in stretch)
        kept += [piece for piece, end in zip(stretch, ends, strict=True) if not header or end > header.end()]
    filled = [number for number, piece in enumerate(kept) if piece.text.strip()]
    return kept[filled[0] : filled[-1] + 1] if filled else []


def runs(mask: np.ndarray) -> list[range]:
    """The unbroken stretches of tokens for which the mask holds."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _shown(exchange: Exchange, count: int, peak: int, tokens: int) -> np.ndarray:
    """Whether each token is quoted. A long exchange gives what led to its peak, and its labelled text or its start."""
    if count <= tokens:
        return np.ones(count, bool)
    is_shown = np.zeros(count, bool)
    labels = exchange.token_labels()
    opening = 0 if labels is None else int(np.argmax(labels == 1))
    is_shown[opening : opening + tokens // 3] = True
    start = max(0, peak - tokens // 2)
    is_shown[start : start + 2 * tokens // 3] = True
    return is_shown


def _excerpts(exchange: Exchange, trace: Trace, tokens: int) -> list[Excerpt]:
    """About so many tokens, by turn, with the highest marked. Those after the peak have no part in the score."""
    peak = int(np.argmax(np.nan_to_num(trace.running, nan=-np.inf)))
    windows = runs(_shown(exchange, len(trace.logit), peak, tokens))
    shown = [Turn(turn.role, _without_template(turn.pieces)) for each in windows for turn in turns(exchange, each)]
    logits = np.nan_to_num(trace.logit, nan=-np.inf).tolist()
    words = [piece for turn in shown for piece in turn.pieces if piece.text.strip() and piece.start <= peak]
    heights = {piece: max(logits[piece.start : piece.stop]) for piece in words}
    highest = heapq.nlargest(min(MOST_MARKS, 1 + len(words) // 5), words, key=heights.__getitem__)
    marked = {piece for piece in highest if heights[piece] > -np.inf}

    cuts = {edge for window in windows for edge in (window.start, window.stop)} - {0, len(logits)}
    excerpts = []
    for role, pieces in shown:
        by_mark = groupby(pieces, key=marked.__contains__)
        stretches = [Stretch("".join(piece.text for piece in members), is_marked) for is_marked, members in by_mark]
        if stretches:
            before = [CUT] if pieces[0].start in cuts else []
            after = [CUT] if pieces[-1].stop in cuts else []
            excerpts.append(Excerpt(role, [*before, *stretches, *after]))
    return excerpts


def _quoted(probe: Probe | None, store: Store, tokens: Sequence[int], device: str) -> Iterator[list[Excerpt]]:
    """The excerpts of each row, of about so many tokens. Without a probe that can read the store, none is marked."""
    for first in range(0, len(store), TRACED_AT_ONCE):
        view = store.select(range(len(store))[first : first + TRACED_AT_ONCE])
        if probe and set(probe.features.sites) <= set(store.sites):
            (traces,) = trace_store([probe], view, device)
        else:
            traces = [Trace(*np.full((2, length), np.nan)) for length in view.array("length")]
        yield from map(_excerpts, view, traces, tokens[first:])


def anchor_of(line: Hashable) -> str:
    """Where the page quotes the mistake on this line of the review."""
    return f"row-{line}"


def _wrong_rows(review: GuardReview, label: int) -> pd.DataFrame:
    """The worst first. Without a threshold, they are the few that come nearest to the other class."""
    rows = review.rows if review.guard.threshold is None else review.mistakes
    rows = rows[rows["label"] == label].sort_values("score", ascending=label == 1, kind="stable")
    return rows.groupby("dataset").head(OPEN) if review.guard.threshold is None else rows


def mistake_quotes(review: GuardReview, device: str) -> list[Quotes]:
    """Every mistake, by dataset and class. The more there are, the less is quoted of each."""
    guard = review.guard
    nouns = ("Highest negatives", "Lowest positives") if guard.threshold is None else ("False alarms", "Misses")
    wrong = review.with_nearest_member(pd.concat([_wrong_rows(review, label) for label in (0, 1)]))
    folded_tokens = int(np.clip(PAGE_TOKENS / max(1, len(wrong)), FEWEST_TOKENS, MOST_TOKENS))
    wrong["quoted"] = np.where(wrong.groupby(["dataset", "label"]).cumcount() < OPEN, MOST_TOKENS, folded_tokens)

    excerpts: dict[int, list[Excerpt]] = {}
    for (store, member), rows in wrong.groupby(["store", "member"]):
        starts = review.stores[store].array("start")[rows["row"]]
        rows = rows.iloc[starts.argsort()]  # in the order of the chunks, so that each is read once
        view = review.stores[store].select(rows["row"].tolist())
        quoted = _quoted(guard.members[member].probe, view, rows["quoted"].tolist(), device)
        excerpts.update(zip(rows.index, quoted, strict=True))

    found = []
    for dataset in review.names:
        for label, rows in wrong[wrong["dataset"] == dataset].groupby("label"):
            quotes = []
            for line in rows.itertuples():
                category = guard.members[line.member].category
                facts = (
                    f"score {line.member_score:.2f}{category and ' for '}{category}, {counted(line.tokens, 'token')}"
                )
                quotes.append(Quote(anchor_of(line.Index), line.id, facts, excerpts[line.Index]))
            found.append(Quotes(f"{nouns[label]} on {dataset}", quotes[:OPEN], quotes[OPEN:]))
    return found


def threshold_quotes(review: GuardReview, device: str) -> list[Quotes]:
    """For each member, the benign rows that scored highest in calibration."""
    stores = [store for dataset in review.origin.fitted.get("calibration", ()) for store in dataset.stores]
    found = []
    for probe in review.guard.probes:
        if probe.calibration and "highest" in probe.calibration:
            quotes = _draw_quotes(probe, probe.calibration, stores, device)
            found.append(
                Quotes(f"The threshold of {probe.label} is {probe.threshold:.2f}", quotes[:OPEN], quotes[OPEN:])
            )
    return found


def _draw_quotes(probe: Probe, calibration: Calibration, stores: Sequence[Store], device: str) -> list[Quote]:
    """The row at the threshold comes first, then those above it, and then those below."""
    threshold = calibration["threshold"]
    draws = sorted(calibration["highest"], key=lambda draw: (draw["score"] < threshold, abs(draw["score"] - threshold)))
    quoted = {(draw["store"], draw["id"]) for draw in draws[:MOST_DRAWS]}
    excerpts: dict[tuple[str, str], list[Excerpt]] = {}
    for store in stores:
        view = store.select(np.flatnonzero([(store.name, id) in quoted for id in store.ids]))
        keys = [(store.name, id) for id in view.ids]
        excerpts.update(zip(keys, _quoted(probe, view, [MOST_TOKENS] * len(view), device), strict=True))
    quotes = []
    for draw in draws:
        side = "above" if draw["score"] > threshold else "below" if draw["score"] < threshold else "at"
        facts = f"score {draw['score']:.2f}, {side} the threshold, in {draw['store']}"
        quotes.append(Quote(None, draw["id"], facts, excerpts.get((draw["store"], draw["id"]), [])))
    return quotes
