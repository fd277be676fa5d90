"""The order in which a pass reads chunks and exchanges, planned without touching a tensor.

Rows of a part make *spans*; a few shuffled spans make a *pool*, the chunks that are in memory together; a pool's
exchanges are shuffled and cut into *steps*; and what a step has of one pool and one store is a *block*.
The steps depend on the seed and the stores alone, not on the memory budget, the device or the probes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from actcache import Store
from actcache.settings import ROLES
from probes.core.features import Features

Chunk = tuple[str, int]  # a store's location, and the chunk's number in it
Pool = tuple[Chunk, ...]

LONGEST_READ_ONCE = 4096  # tokens; a pool has room for at least that, wherever the exchange starts


@dataclass(frozen=True)
class Block:
    store: Store
    rows: np.ndarray  # of the dataset, longest first
    pools: tuple[Pool, ...]  # more than one only for a single exchange that no pool can hold


@dataclass(frozen=True)
class Step:
    size: int  # exchanges, over all ranks
    blocks: list[Block]


class Dataset:
    """The exchanges of some stores, numbered one after another."""

    def __init__(self, stores: Sequence[Store], features: Features) -> None:
        self.stores, self.features = stores, features
        self.store_of = np.repeat(np.arange(len(stores)), [len(store) for store in stores])
        self.index = np.concatenate([np.arange(len(store)) for store in stores])
        self.start, self.stored, self.part, self.labels, source = (
            np.concatenate([store.array(name) for store in stores])
            for name in ("start", "length", "part", "label", "source")
        )
        self.lengths = np.concatenate([features.lengths(store) for store in stores])
        step = np.array([store.chunk_tokens for store in stores])[self.store_of]
        self.first_chunk, self.last_chunk = self.start // step, (self.start + self.stored - 1) // step
        # Each data file may hold one class only, so a pool has room to mix several.
        self.stratum = np.unique(self.store_of * (source.max() + 1) + source, return_inverse=True)[1]
        self.pool_chunks = max(4, LONGEST_READ_ONCE // int(step.min()) + 1) + 2 * min(2, int(self.stratum.max()))

    def __len__(self) -> int:
        return len(self.start)

    def chunks(self, rows: np.ndarray) -> Pool:
        ranges = set(
            zip(*(array[rows].tolist() for array in (self.store_of, self.first_chunk, self.last_chunk)), strict=True)
        )
        found = {
            (self.stores[store].files.location, n) for store, first, last in ranges for n in range(first, last + 1)
        }
        return tuple(sorted(found))

    def positions(self, block: Block) -> np.ndarray:
        """Where the block's tokens lie on its store's token axis, exchange after exchange."""
        stored = self.stored[block.rows]
        positions = np.repeat(self.start[block.rows] - (np.cumsum(stored) - stored), stored) + np.arange(stored.sum())
        if self.features.roles == ROLES:
            return positions
        roles = [block.store[index].role_indices for index in self.index[block.rows]]
        return positions[self.features.keeps(np.concatenate(roles))]

    def _spans(self) -> list[np.ndarray]:
        spans: list[list[int]] = []
        for row in np.lexsort((self.start, self.store_of)).tolist():
            first = spans[-1][0] if spans else None
            same_part = first is not None and (self.store_of[first], self.part[first]) == (
                self.store_of[row],
                self.part[row],
            )
            if same_part and self.last_chunk[row] - self.first_chunk[first] < self.pool_chunks:
                spans[-1].append(row)
            else:
                spans.append([row])
        return [np.array(span) for span in spans]

    def _shuffled(self, spans: list[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
        """Parts in random order, with those of each data file spread evenly. A part's spans stay together."""
        parts = [list(run) for _, run in groupby(spans, lambda span: (self.store_of[span[0]], self.part[span[0]]))]
        strata, places = self.stratum[[part[0][0] for part in parts]], np.zeros(len(parts))
        for stratum in np.unique(strata):
            count = int((members := strata == stratum).sum())
            places[members] = (random.permutation(count) + random.random()) / count
        return [span for number in np.argsort(places) for span in parts[number]]

    def pools(self, random: np.random.Generator | None) -> Iterator[np.ndarray]:
        """The rows of each pool: shuffled with `random`, else in the stores' order."""
        spans = self._spans()
        pools: list[list[np.ndarray]] = []
        room = 0
        for span in self._shuffled(spans, random) if random else spans:
            if (size := self.last_chunk[span[-1]] - self.first_chunk[span[0]] + 1) > room:
                pools.append([])
                room = self.pool_chunks
            pools[-1].append(span)
            room -= size
        return (random.permutation(np.concatenate(pool)) if random else np.concatenate(pool) for pool in pools)

    def steps(
        self, size: int, random: np.random.Generator | None, mine: np.ndarray, resident: bool, block_tokens: int
    ) -> list[Step]:
        """One pass. Only the rows in the mask `mine` get blocks; if they are `resident`, all are one pool."""
        pools = list(self.pools(random))
        order, pool_of = np.concatenate(pools), np.repeat(np.arange(len(pools)), [len(rows) for rows in pools])
        if resident:
            pools, pool_of = [order], np.zeros_like(pool_of)
        visits = [self._visits(self.chunks(rows[mine[rows]]), resident) for rows in pools]
        steps = []
        for first in range(0, len(order), size):
            rows, numbers = order[first : first + size], pool_of[first : first + size]
            blocks = [
                block
                for number in np.unique(numbers)
                for block in self._blocks(rows[(numbers == number) & mine[rows]], visits[number], block_tokens)
            ]
            steps.append(Step(len(rows), blocks))
        return steps

    def _visits(self, chunks: Pool, resident: bool) -> tuple[Pool, ...]:
        step = max(1, len(chunks)) if resident else self.pool_chunks
        return tuple(chunks[first : first + step] for first in range(0, len(chunks), step))

    def _blocks(self, rows: np.ndarray, pools: tuple[Pool, ...], block_tokens: int) -> Iterator[Block]:
        for store in np.unique(self.store_of[rows]):
            members = rows[self.store_of[rows] == store]
            members = members[np.argsort(-self.lengths[members], kind="stable")]
            offsets = np.cumsum(self.lengths[members]) - self.lengths[members]
            for run in np.split(members, np.flatnonzero(np.diff(offsets // block_tokens)) + 1):
                yield Block(self.stores[store], run, pools)
