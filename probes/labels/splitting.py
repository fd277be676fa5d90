"""Splitting rows into sides, such as training and validation, so that related rows stay together.

A cluster is a set of rows that are linked by the same `group` or by the same exchange. A hash of the cluster decides
its side, so a row stays where it is when other rows are added or any label changes.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from actcache import Store, UserError
from actcache.data import Row, conversation_digest
from actcache.storage import cell_text
from actcache.support import digest
from probes.labels.views import joined, joined_column

ENOUGH_CLUSTERS = 5  # a side with this many clusters of a class is never given more


def groups(stores: Sequence[Store]) -> np.ndarray:
    """A cluster's number for each row of the stores. Rows with the same `group`, tokens or text share one."""
    return _clusters(joined_column(stores, "group"), joined(stores, "fingerprint").tolist(), _conversations(stores))


def _conversations(stores: Sequence[Store]) -> list[int | None]:
    """A hash of each row as its file had it, before the model wrote any reply. Format 1 has none."""
    hashes: list[int | None] = []
    for store in stores:
        has_hashes = all(source.conversations is not None for source in store.manifest.sources)
        hashes += store.array("conversation").tolist() if has_hashes else [None] * len(store)
    return hashes


def row_groups(rows: Sequence[Row]) -> np.ndarray:
    """A cluster's number for each row of a data file. Rows with the same `group` or conversation share one."""
    return _clusters([row.columns.get("group") for row in rows], [conversation_digest(row) for row in rows])


def draws_of(stores: Sequence[Store], seed: int) -> np.ndarray:
    """A number from 0 to 1 for each row of the stores, the same throughout a cluster."""
    return _cluster_draws(groups(stores), joined_column(stores, "group"), joined(stores, "fingerprint").tolist(), seed)


def split_rows(rows: Sequence[Row], shares: Mapping[str, float], seed: int = 0) -> dict[str, list[Row]]:
    """Split rows into named sides of about these relative sizes, such as `{"train": 3, "test": 1}`.

    Each side gets both labels if there are enough clusters. If there are not, the sides named first get them.
    """
    if not rows:
        raise UserError("There are no rows to split. Give a file with some.")
    named_groups = [row.columns.get("group") for row in rows]
    conversations = [conversation_digest(row) for row in rows]
    draws = _cluster_draws(_clusters(named_groups, conversations), named_groups, conversations, seed)
    classes_KE = np.array([[row.label == label for row in rows] for label in (1, 0)])
    sides = deal(draws, list(shares.values()), classes_KE)
    return {name: list(compress(rows, sides == side)) for side, name in enumerate(shares)}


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


def draw(key: Any, seed: int) -> float:
    """A number from 0 to 1 that depends only on a JSON value and the seed."""
    return int(digest(seed, key)[:13], 16) / 16**13


def _cluster_draws(
    clusters: np.ndarray, named_groups: Sequence[Any], exchanges: Sequence[Any], seed: int
) -> np.ndarray:
    """A cluster is known by its first row, which appended rows do not change."""
    _, first_rows, cluster_of = np.unique(clusters, return_index=True, return_inverse=True)
    draws = [draw(cell_text(named_groups[row]) or exchanges[row], seed) for row in first_rows]
    return np.array(draws)[cluster_of]


def _clusters(named_groups: Sequence[Any], *hashes: Sequence[Any]) -> np.ndarray:
    """The connected parts of a graph that links each row to the first with its group, and with each of its hashes."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    group_names = [cell_text(group) or None for group in named_groups]
    links = []
    for keys in (group_names, *hashes):
        first_with: dict[Any, int] = {}
        links += [(row, first_with.setdefault(key, row)) for row, key in enumerate(keys) if key is not None]
    starts, ends = np.array(links).T
    graph = coo_array((np.ones(len(links)), (starts, ends)), shape=(len(group_names), len(group_names)))
    _, cluster_of = connected_components(graph, directed=False)
    return cluster_of
