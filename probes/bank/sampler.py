"""Which tokens of some stores a probe reads, and in which order. It is all planned without touching a tensor.

Neighbouring rows of a part make a *span*. A few shuffled spans make a *pool*, whose chunks are in memory together.
Each pool's exchanges are shuffled, and the whole sequence is cut into *updates*, one for each step of the optimiser.
An update is multiplied in *blocks*. The updates depend on the seed and the stores alone, and the blocks do not depend
on the memory budget, so that budget changes no bit of a result.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from actcache import Store
from actcache.model import prompt_length
from actcache.settings import ROLES
from actcache.storage import Chunk
from probes.core.features import Features

LONGEST_READ_ONCE = 4096  # tokens; a pool has room for at least that, wherever the exchange starts
EXCHANGES_IN_ORDER = 1024  # planned together in a pass that does not train


class Corpus:
    """The exchanges of some stores as one list. They are numbered through the stores, and so are their N tokens.

    With `prompts_only`, each exchange ends at its last token that is not an assistant's.
    """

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
        self.lengths = self.stored  # how many of each exchange's tokens are read, which may be none
        if features.roles != ROLES:
            self._restrict(features.keeps(self.roles_N))
        if prompts_only:
            self._restrict(self._prompt_tokens())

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


@dataclass(frozen=True)
class Block:
    """Exchanges of one store that are multiplied together."""

    location: str  # of the store
    rows: np.ndarray  # of the corpus, longest first
    chunks: tuple[Chunk, ...]  # of their whole pools, so that a chunk stays in memory until its pool is done


@dataclass(frozen=True)
class Update:
    rows: np.ndarray  # all of its exchanges, with those that this process does not read
    blocks: list[Block]


class BlockLimits(NamedTuple):
    """A single exchange may exceed either."""

    chunks: int
    tokens: int


class _Window(NamedTuple):
    """Pools that fit in memory together."""

    pools: list[int]
    chunks: set[Chunk]


class Sampler:
    """Plans passes over a corpus."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        # Each data file may hold one class only, so a pool has room to mix several.
        sources = corpus.joined("source")
        _, self._file_of = np.unique(corpus.store_of * (sources.max() + 1) + sources, return_inverse=True)
        chunk_tokens = min(store.chunk_tokens for store in corpus.stores)
        self.pool_chunks = max(4, LONGEST_READ_ONCE // chunk_tokens + 1) + 2 * min(2, int(self._file_of.max()))
        self._parts = self._spans_of_parts()

    def pools(self, random: np.random.Generator | None) -> list[np.ndarray]:
        """The rows of each pool: shuffled with `random`, or else in the stores' order."""
        parts = self._shuffled_parts(random) if random else self._parts
        pools: list[list[np.ndarray]] = []
        room = 0
        for part in parts:
            for span in part:
                size = self.corpus.last_chunk[span[-1]] - self.corpus.first_chunk[span[0]] + 1
                if size > room:
                    pools.append([])
                    room = self.pool_chunks
                pools[-1].append(span)
                room -= size
        joined = [np.concatenate(spans) for spans in pools]
        return [random.permutation(rows) for rows in joined] if random else joined

    def updates(
        self, size: int, random: np.random.Generator | None, wanted: np.ndarray, limits: BlockLimits
    ) -> list[Update]:
        """One pass in updates of `size` exchanges. Only the rows in the mask `wanted` are put into blocks."""
        pools = self.pools(random)
        pool_of = np.empty(len(self.corpus), int)
        for number, rows in enumerate(pools):
            pool_of[rows] = number
        chunks_of_pools = [self.corpus.chunks(rows[wanted[rows]]) for rows in pools]
        order = np.concatenate(pools)
        updates = []
        for first in range(0, len(order), size):
            rows = order[first : first + size]
            read = rows[wanted[rows]]
            blocks: list[Block] = []
            for window in _windows(np.unique(pool_of[read]), chunks_of_pools, limits.chunks):
                inside = (pool_of[read] >= window.pools[0]) & (pool_of[read] <= window.pools[-1])
                blocks += self._blocks(read[inside], tuple(sorted(window.chunks)), limits.tokens)
            updates.append(Update(rows, blocks))
        return updates

    def in_order(self, wanted: np.ndarray, limits: BlockLimits) -> list[Block]:
        """One pass over the rows in the mask `wanted`, in the order in which they are stored."""
        updates = self.updates(EXCHANGES_IN_ORDER, random=None, wanted=wanted, limits=limits)
        return [block for update in updates for block in update.blocks]

    def _spans_of_parts(self) -> list[list[np.ndarray]]:
        """Each part's rows, cut into runs that a pool can hold."""
        corpus = self.corpus
        part_of = list(zip(corpus.store_of.tolist(), corpus.part.tolist(), strict=True))
        first_chunk = corpus.first_chunk.tolist()
        last_chunk = corpus.last_chunk.tolist()
        parts = []
        for _, rows in groupby(np.lexsort((corpus.start, corpus.store_of)).tolist(), key=part_of.__getitem__):
            spans: list[list[int]] = []
            for row in rows:
                if not spans or last_chunk[row] - first_chunk[spans[-1][0]] >= self.pool_chunks:
                    spans.append([])
                spans[-1].append(row)
            parts.append([np.array(span) for span in spans])
        return parts

    def _shuffled_parts(self, random: np.random.Generator) -> list[list[np.ndarray]]:
        """Parts in random order, with those of each data file spread evenly."""
        first_rows = [spans[0][0] for spans in self._parts]
        files = self._file_of[first_rows]
        places = np.zeros(len(self._parts))
        for file in np.unique(files):
            count = int((files == file).sum())
            places[files == file] = (random.permutation(count) + random.random()) / count
        return [self._parts[number] for number in np.argsort(places)]

    def _blocks(self, rows: np.ndarray, chunks: tuple[Chunk, ...], block_tokens: int) -> Iterator[Block]:
        corpus = self.corpus
        for store in np.unique(corpus.store_of[rows]):
            members = rows[corpus.store_of[rows] == store]
            members = members[np.argsort(-corpus.lengths[members], kind="stable")]
            tokens_before = np.cumsum(corpus.lengths[members]) - corpus.lengths[members]
            cuts = np.flatnonzero(np.diff(tokens_before // block_tokens)) + 1
            for run in np.split(members, cuts):
                yield Block(corpus.stores[store].files.location, run, chunks)


def _windows(pools: np.ndarray, chunks_of_pools: list[tuple[Chunk, ...]], most_chunks: int) -> list[_Window]:
    """Join consecutive pools while their chunks fit, since every block costs as many calls however small it is."""
    windows: list[_Window] = []
    for pool in pools.tolist():
        chunks = chunks_of_pools[pool]
        if not windows or len(windows[-1].chunks.union(chunks)) > most_chunks:
            windows.append(_Window(pools=[], chunks=set()))
        windows[-1].pools.append(pool)
        windows[-1].chunks.update(chunks)
    return windows
