"""Splitting rows into sides, such as training and validation, so that each cluster of related rows stays whole.

A hash of the cluster's name decides its side, so a row stays where it is when other rows are added, removed,
reordered or relabelled.
"""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from actcache import UserError
from actcache.data import Row
from actcache.support import uniform
from probes.labels.clusters import RowKeys, cluster_names, keys_of
from probes.labels.views import RowsOrStores

ENOUGH_CLUSTERS = 5  # a side with this many clusters of a class is never given more
NO_SIDE = -1


def split_rows(rows: Sequence[Row], shares: Mapping[str, float], seed: int = 0) -> dict[str, list[Row]]:
    """Split rows into named sides of about these relative sizes, such as `{"train": 3, "test": 1}`.

    Rows with one group, one prompt or one conversation stay together. Each side gets both labels if there are enough
    such clusters. If there are not, the sides named first get them. A row that was placed in a context of another
    side is left out.
    """
    if not rows:
        raise UserError("There are no rows to split. Give a file with some.")
    classes_KE = np.array([[row.label == label for row in rows] for label in (1, 0)])
    sides = sides_of(rows, np.ones(len(rows), bool), list(shares.values()), classes_KE, seed)
    return {name: list(compress(rows, sides == side)) for side, name in enumerate(shares)}


def sides_of(
    data: RowsOrStores, wanted_E: np.ndarray, shares: Sequence[float], classes_KE: np.ndarray, seed: int
) -> np.ndarray:
    """Each row's index into `shares`, or NO_SIDE if it is not wanted or was placed in a context of another side.

    Clusters come from all the rows, so that the choice of rows does not change them.
    """
    keys = keys_of(data)
    draws_E = np.array([uniform(seed, name) for name in cluster_names(keys)])
    contexts = {context for row in keys for context in row.contexts}
    is_context_E = np.array([row.group in contexts for row in keys])
    classes_KE = np.vstack([classes_KE, is_context_E])  # so that each side gets some contexts too

    sides_E = np.full(len(keys), NO_SIDE)
    sides_E[wanted_E] = deal(draws_E[wanted_E], shares, classes_KE[:, wanted_E])
    context_sides = _context_sides(contexts, keys, sides_E, shares, seed)
    for number, row in enumerate(keys):
        if any(context_sides[context] != sides_E[number] for context in row.contexts):
            sides_E[number] = NO_SIDE
    return sides_E


def _context_sides(
    contexts: set[str], keys: Sequence[RowKeys], sides_E: np.ndarray, shares: Sequence[float], seed: int
) -> dict[str, int]:
    """A context is on the side of its own rows. Those that have none here are dealt by themselves."""
    sides = {row.group: side for row, side in zip(keys, sides_E.tolist(), strict=True) if row.group and side != NO_SIDE}
    absent = sorted(contexts.difference(sides))
    if absent:
        draws = np.array([uniform(seed, context) for context in absent])
        sides.update(zip(absent, deal(draws, shares, np.ones((1, len(absent)), bool)).tolist(), strict=True))
    return sides


def deal(draws: np.ndarray, shares: Sequence[float], classes_KE: np.ndarray) -> np.ndarray:
    """The side of each row, as an index into `shares`. Rows with equal draws are one cluster.

    `classes_KE` marks the rows of each of K classes. A small set may by chance leave a side short of a class, and
    then the nearest clusters of that class move there.
    """
    cluster_draws, cluster_of = np.unique(draws, return_inverse=True)
    fractions = np.array(shares) / sum(shares)
    ends = np.cumsum(fractions)
    sides = np.searchsorted(ends[:-1], cluster_draws, side="right")

    holds_KC = np.zeros((len(classes_KE), len(cluster_draws)), bool)
    for holds, rows in zip(holds_KC, classes_KE, strict=True):
        holds[cluster_of[rows]] = True
    half_expected_KS = holds_KC.sum(1, keepdims=True) * fractions / 2
    needed_KS = np.clip(half_expected_KS.astype(int), 1, ENOUGH_CLUSTERS)
    held_KS = np.stack([np.bincount(sides[holds], minlength=len(shares)) for holds in holds_KC])
    spare_KS = held_KS - needed_KS  # below 0 where a side is short of a class

    middles = ends - fractions / 2
    for side in np.flatnonzero(fractions).tolist():
        nearest_first = np.argsort(np.abs(cluster_draws - middles[side]))
        for kind in range(len(holds_KC)):
            _top_up(sides, side, kind, nearest_first, holds_KC, spare_KS)
    return sides[cluster_of]


def _top_up(
    sides: np.ndarray, side: int, kind: int, order: np.ndarray, holds_KC: np.ndarray, spare_KS: np.ndarray
) -> None:
    """Move clusters of one class to `side` until it has enough, without leaving an earlier side short."""
    candidates = order[holds_KC[kind, order] & (sides[order] != side)]
    for leave_later_sides_short in (False, True):
        for cluster in candidates.tolist():
            if spare_KS[kind, side] >= 0:
                return
            giver = sides[cluster]
            is_spare = (spare_KS[holds_KC[:, cluster], giver] > 0).all()
            if is_spare or (leave_later_sides_short and giver > side):
                spare_KS[holds_KC[:, cluster], giver] -= 1
                spare_KS[holds_KC[:, cluster], side] += 1
                sides[cluster] = side
