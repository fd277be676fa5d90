"""The rows that a store is given, and finding those that it has already."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from actcache.storage.data_file import DataFile, pair_rows
from actcache.storage.labels import Annotation
from actcache.storage.manifest import Source
from actcache.storage.snapshot import Snapshot
from actcache.storage.table import RenderedRow, RowTable

NOT_FOUND = -1


@dataclass(frozen=True, kw_only=True)
class NewSource:
    """Rows as tokens, to be added to a store. They may come from a data file, or from another store."""

    source: Source  # as it begins, with no table
    rows: list[RenderedRow]
    annotate: Callable[[RowTable], list[Annotation]]  # the labels for each row of the finished table
    unanswered: Sequence[int] = ()  # the rows that end in the header of a reply, which the model is to write
    other_kind: Collection[int] = ()  # the rows whose reply is of the other kind than the store's: sampled or greedy

    def most_tokens(self, reply_tokens: int | None) -> int:
        """An upper bound for the tokens that it adds to a store."""
        return sum(row.tokens.length for row in self.rows) + len(self.unanswered) * (reply_tokens or 0)


class RowKey(NamedTuple):
    conversation: int
    id: str


def row_keys(conversations: np.ndarray, ids: Sequence[str]) -> list[RowKey]:
    return list(map(RowKey, conversations.tolist(), ids))


def file_keys(file: DataFile) -> list[RowKey]:
    return row_keys(file.conversations, [row.id for row in file.rows])


def stored_keys(snapshot: Snapshot) -> list[RowKey]:
    return row_keys(snapshot.array("conversation"), snapshot.ids)


def match_rows(stored: Sequence[RowKey], given: Sequence[RowKey]) -> np.ndarray:
    """For each given row, a stored one with its conversation that no other has taken, or `NOT_FOUND`.

    Ids only tell equal conversations apart, since a file without any numbers its rows anew whenever it changes.
    """
    pairs = pair_rows(stored, given, [lambda key: key, lambda key: key.conversation])
    return np.array([pairs.get(row, NOT_FOUND) for row in range(len(given))], int)
