"""The prefixes that rows of token ids have in common, such as a system prompt, a context, or a chat's earlier turns."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from actcache.model.tokens import Tokens

SHORTEST_SHARED = 32  # tokens; many rows have fewer in common by chance, and such a prefix saves little


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens both begin with."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class _Branch(NamedTuple):
    """All the rows that begin with some prefix, in the order of their ids."""

    rows: np.ndarray
    common: np.ndarray  # the length that each row has in common with the next

    @staticmethod
    def root(rows: Sequence[np.ndarray]) -> "_Branch":
        order = sorted(range(len(rows)), key=lambda row: rows[row].tobytes())
        common = [common_length(rows[first], rows[second]) for first, second in pairwise(order)]
        return _Branch(rows=np.array(order, int), common=np.array(common, int))

    @property
    def forks(self) -> bool:
        return len(self.rows) > 1

    @property
    def length(self) -> int:
        """Of the prefix of a branch that forks."""
        return int(self.common.min())

    def children(self) -> list["_Branch"]:
        """The rows that go on to share a good deal more, and each other row by itself."""
        cuts = np.flatnonzero(self.common < self.length + SHORTEST_SHARED) + 1
        bounds = pairwise([0, *cuts.tolist(), len(self.rows)])
        return [_Branch(self.rows[start:stop], self.common[start : stop - 1]) for start, stop in bounds]


def running_order(rows: Sequence[np.ndarray]) -> list[int]:
    """The order in which rows cost least to run: those with a prefix in common together, and longest first."""
    lengths = np.array([len(ids) for ids in rows])
    order: list[int] = []
    waiting = [_Branch.root(rows)]
    while waiting:
        branch = waiting.pop()
        if branch.forks:
            waiting += sorted(branch.children(), key=lambda child: (lengths[child.rows].max(), -child.rows.min()))
        else:
            order += branch.rows.tolist()
    return order


def families(exchanges: Sequence[Tokens], most_tokens: int, seed: int) -> list[list[int]]:
    """Groups of exchanges that are best run together, in random order.

    Each stores at most `most_tokens`, or is one row. The groups that a larger family was cut into follow each other.
    """
    lengths = np.array([tokens.length for tokens in exchanges])
    ranks = np.argsort(np.random.default_rng(seed).permutation(len(exchanges)))
    found = []
    waiting = [_Branch.root([tokens.ids for tokens in exchanges])]
    while waiting:
        branch = waiting.pop()
        if branch.forks and lengths[branch.rows].sum() > most_tokens:
            waiting += sorted(branch.children(), key=lambda child: -ranks[child.rows[0]])
        else:
            found.append(sorted(branch.rows.tolist()))
    return found


def shared_lengths(rows: Sequence[np.ndarray]) -> np.ndarray:
    """For each row, the length of the one prefix whose reuse saves each of its rows most, or 0."""
    shared = np.zeros(len(rows), np.int64)
    waiting = [(_Branch.root(rows), 0.0)]
    while waiting:
        branch, most_saved = waiting.pop()
        if not branch.forks:
            continue
        saved = (1 - 1 / len(branch.rows)) * branch.length
        if branch.length >= SHORTEST_SHARED and saved >= most_saved:
            shared[branch.rows] = branch.length
            most_saved = saved
        waiting += [(child, most_saved) for child in branch.children()]
    return shared
