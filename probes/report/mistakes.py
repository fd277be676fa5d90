"""The exchanges that the guard gets most wrong."""

from typing import NamedTuple

import numpy as np

from probes.report.turns import Turn, turns
from probes.results import Results, Scored
from probes.results.guard import Guard

SHOWN = 3  # of each class in each of several datasets
SHOWN_ALONE = 6  # where there is one dataset
EXCERPT = 1200  # characters of a turn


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


def _mistake(guard: Guard, dataset: Scored, row: int) -> Mistake:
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


def worst_mistakes(results: Results, guard: Guard, label: int) -> list[Mistakes]:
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
