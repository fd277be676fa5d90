"""The rows that `extract` is given, and the digests by which a store recognises them."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from actcache.data.row import Row, conversation_digest, digest_of
from actcache.model.record import RENDERING
from actcache.storage.labels import has_marks
from actcache.storage.manifest import Source
from actcache.support.seals import digest

_T = TypeVar("_T")


def conversation_number(row: Row) -> int:
    """56 bits of the digest of what the model reads."""
    return digest_number(conversation_digest(row))


def digest_number(digest: str) -> int:
    return int(digest[:14], 16)


def pair_rows(known: Sequence[_T], given: Sequence[_T], keys: Sequence[Callable[[_T], Hashable]]) -> dict[int, int]:
    """The known row for each given row that has one: by the first key, then among the rest by the second, and so on."""
    pairs: dict[int, int] = {}
    for key in keys:
        taken = set(pairs.values())
        free: dict[Hashable, deque[int]] = defaultdict(deque)
        for number, row in enumerate(known):
            if number not in taken:
                free[key(row)].append(number)
        for number, row in enumerate(given):
            if number not in pairs and (candidates := free.get(key(row))):
                pairs[number] = candidates.popleft()
    return pairs


@dataclass(frozen=True)
class DataFile:
    name: str
    rows: Sequence[Row]
    options: Mapping[str, str] = field(default_factory=dict)  # the columns that the user named for its text and ids

    @property
    def label_column(self) -> str | None:
        return next((row.label_column for row in self.rows if row.label_column), None)

    @cached_property
    def conversations(self) -> np.ndarray:
        return np.array([conversation_number(row) for row in self.rows], np.int64)

    @cached_property
    def conversations_digest(self) -> str:
        """The same whatever the rows' order, ids, labels and columns."""
        return digest(np.sort(self.conversations).tolist())

    @cached_property
    def digest(self) -> str:
        """Of everything in the rows."""
        described = []
        for row in self.rows:
            turns = [[turn.label, turn.spans and [astuple(span) for span in turn.spans]] for turn in row.messages]
            described.append(digest(row.id, row.label, row.label_column, row.label_value, row.columns, turns))
        return digest(self.conversations.tolist(), described)

    @cached_property
    def _format_1_digest(self) -> str:
        return digest_of(self.rows)

    def source(self, part_tokens: int | None, text_forms: int) -> Source:
        """Its source as it begins, with no table yet."""
        return Source(
            name=self.name,
            digest=self.digest,
            rows=len(self.rows),
            part_tokens=part_tokens,
            options=dict(self.options),
            rendering=RENDERING,
            text_forms=text_forms,
            conversations=self.conversations_digest,
            labels="",
            label_column=self.label_column,
        )

    def made(self, source: Source) -> bool:
        """Whether this is the very file that the source was first extracted from."""
        return source.digest == (self.digest if source.conversations else self._format_1_digest)

    def was_last_given(self, source: Source) -> bool:
        """Whether `extract` has nothing new to take from this file's labels and columns."""
        if source.last_given is not None:
            return source.last_given == self.digest
        if source.conversations is None and any(has_marks(row) for row in self.rows):
            return False  # format 1 dropped them
        return self.made(source)
