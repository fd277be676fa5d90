"""The exchanges of some stores as one list, and which of their tokens a probe reads.

Exchanges are numbered through the stores in turn, and so are their N stored tokens.
"""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from actcache import Store, UserError
from actcache.settings import ROLES
from actcache.storage import Chunk
from probes.core.features import Features
from probes.core.threshold import prompt_length


class Corpus:
    """With `prompts_only`, each exchange ends at its last token that is not an assistant's."""

    def __init__(self, stores: Sequence[Store], features: Features, prompts_only: bool = False) -> None:
        self.stores = stores
        self.features = features
        self.store_of = np.repeat(np.arange(len(stores)), [len(store) for store in stores])
        self.start = self.joined("start")  # on its store's token axis
        self.stored = self.joined("length")
        self.part = self.joined("part")
        self.first_token = np.cumsum(self.stored) - self.stored  # among the N
        chunk_tokens = np.array([store.chunk_tokens for store in stores])[self.store_of]
        self.first_chunk = self.start // chunk_tokens
        self.last_chunk = (self.start + self.stored - 1) // chunk_tokens
        self.is_read_N: np.ndarray | None = None  # None if every token is
        self.lengths = self.stored  # how many of each exchange's tokens are read
        if features.roles != ROLES:
            self._restrict(features.keeps(self.roles_N))
            self._refuse_empty(f"no token with the role {' or '.join(features.roles)}. Fit with more --roles, or leave")
        if prompts_only:
            self._restrict(self._prompt_tokens())
            self._refuse_empty("no prompt that the probe reads, so a prompts-only probe cannot score them. Leave")

    def __len__(self) -> int:
        return len(self.start)

    def joined(self, name: str) -> np.ndarray:
        """One of the stores' arrays, for every exchange."""
        return np.concatenate([store.array(name) for store in self.stores])

    @cached_property
    def roles_N(self) -> np.ndarray:
        return np.concatenate([store.role_indices() for store in self.stores])

    def only(self, tokens: np.ndarray) -> "Corpus":
        """The same exchanges, of which only these tokens are read."""
        wanted_N = np.zeros(self.stored.sum(), bool)
        wanted_N[tokens] = True
        restricted = copy.copy(self)
        restricted._restrict(wanted_N)
        return restricted

    def tokens(self, rows: np.ndarray) -> np.ndarray:
        """Which of the N tokens are read of these exchanges, exchange after exchange."""
        stored = self.stored[rows]
        earlier = np.cumsum(stored) - stored
        tokens = np.repeat(self.first_token[rows] - earlier, stored) + np.arange(stored.sum())
        return tokens if self.is_read_N is None else tokens[self.is_read_N[tokens]]

    def positions(self, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Where the `tokens` of these exchanges lie on their store's token axis."""
        return tokens + np.repeat(self.start[rows] - self.first_token[rows], self.lengths[rows])

    def chunks(self, rows: np.ndarray) -> tuple[Chunk, ...]:
        """The chunks that hold these exchanges, in order."""
        ranges = np.stack([self.store_of[rows], self.first_chunk[rows], self.last_chunk[rows]], 1)
        found: set[Chunk] = set()
        for store, first, last in set(map(tuple, ranges.tolist())):
            location = self.stores[store].files.location
            found.update(Chunk(location, number) for number in range(first, last + 1))
        return tuple(sorted(found))

    def _restrict(self, wanted_N: np.ndarray) -> None:
        self.is_read_N = wanted_N if self.is_read_N is None else self.is_read_N & wanted_N
        self.lengths = np.add.reduceat(self.is_read_N, self.first_token, dtype=np.int64)

    def _prompt_tokens(self) -> np.ndarray:
        in_prompt_N = np.zeros(len(self.roles_N), bool)
        for first, stored in zip(self.first_token.tolist(), self.stored.tolist(), strict=True):
            in_prompt_N[first : first + prompt_length(self.roles_N[first : first + stored])] = True
        return in_prompt_N

    def _refuse_empty(self, complaint: str) -> None:
        for number, store in enumerate(self.stores):
            empty = np.flatnonzero(self.lengths[self.store_of == number] == 0)
            if len(empty):
                raise UserError(
                    f"{len(empty)} exchanges of {store.name}, such as '{store[empty[0]].id}', "
                    f"have {complaint} those rows out."
                )
