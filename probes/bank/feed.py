"""Holds chunks on the device, still quantised, and says where a block's tokens lie among them.

Shapes: L planes, T tokens, B stored width, N rows of B in the feed's memory.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from actcache.encodings import Frame
from actcache.storage import Chunk, ChunkReader
from actcache.support import size_text
from probes.bank.budget import BLOCK_TOKENS, Budget, window_bytes
from probes.bank.corpus import Corpus
from probes.bank.schedule import Block, Schedule

Slots = dict[Chunk, int]  # where each chunk is in the feed's memory


class Tile(NamedTuple):
    """Some tokens, as places in the feed's memory: token t of plane l is `codes_NB[rows_T[t] + l * stride]`."""

    codes_NB: Tensor
    rows_T: Tensor
    stride: int
    scales_LT: Tensor

    def take(self, tokens: slice | Tensor) -> "Tile":
        return Tile(self.codes_NB, self.rows_T[tokens], self.stride, self.scales_LT[:, tokens])

    def of_planes(self, planes: slice) -> "Tile":
        return Tile(self.codes_NB[planes.start * self.stride :], self.rows_T, self.stride, self.scales_LT[planes])

    def codes(self) -> Tensor:
        """A copy of the tile's codes, [L, T, B]."""
        planes = len(self.scales_LT)
        rows_T = self.rows_T
        if planes > 1:
            first_rows_L = torch.arange(0, planes * self.stride, self.stride, device=rows_T.device)
            rows_T = (first_rows_L[:, None] + rows_T).flatten()
        return self.codes_NB.index_select(0, rows_T).unflatten(0, (planes, -1))


class Loaded(NamedTuple):
    """A block whose codes can be read, as often as needed, until the feed is asked for the next block."""

    block: Block
    tokens: np.ndarray  # of the corpus
    # The tokens in order. There is one tile, unless an exchange exceeds the window; then each lasts until the next.
    tiles: Callable[[], Iterator[Tile]]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy that does not wait for the device."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Feed:
    """A fixed number of slots, each for one chunk. Blocks pass through a window of them; any others keep their chunk.

    `chunks` is how many different chunks will be asked for. `narrow_to` is the reader's. A `single_pass` goes at the
    disk's pace and gains nothing from large blocks, so its window is as small as can be.
    """

    def __init__(
        self,
        schedules: Sequence[Schedule],
        chunks: int,
        device: torch.device,
        budget: Budget,
        narrow_to: Frame | None = None,
        single_pass: bool = False,
    ) -> None:
        self.device = device
        features = schedules[0].corpus.features
        stores = [store for schedule in schedules for store in schedule.corpus.stores]
        snapshots = [store.snapshot for store in stores]
        self._reader = ChunkReader(snapshots, features.sites, features.layers, device, budget.copies(), narrow_to)
        self.codings = self._reader.codings
        codings = self.codings.values()
        # A slot holds whole rows of any store, so that one number finds a row in all of the memory.
        row_bytes = math.lcm(*(coding.row_bytes for coding in codings))
        slot_bytes = row_bytes * math.ceil(max(coding.sizes[0] for coding in codings) / row_bytes)
        slot_tokens = max(coding.tokens for coding in codings)
        pool_chunks = max(schedule.pool_chunks for schedule in schedules)
        enough = 0 if single_pass else BLOCK_TOKENS[device.type] // slot_tokens + pool_chunks
        self.window = max(pool_chunks, min(enough, window_bytes(device) // slot_bytes))
        scale_bytes = slot_tokens * len(features.planes) * torch.float32.itemsize
        affordable = budget.device // (slot_bytes + scale_bytes)
        slots = max(1, min(chunks, max(self.window, affordable)))
        self._slots_to_keep = chunks if chunks <= affordable else max(0, slots - self.window)
        self._kept: Slots = {}
        try:
            self._codes = torch.empty(slots, slot_bytes, dtype=torch.uint8, device=device)
            self._scales = torch.empty(slots, slot_tokens, len(features.planes), device=device)
        except RuntimeError as error:
            raise UserError(
                f"{device} has no room for {size_text(slots * slot_bytes)} of codes. "
                "Free some of its memory, lower --memory, or use fewer --layers."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reader.close()
        del self._codes, self._scales

    def stream(self, corpus: Corpus, blocks: Sequence[Block]) -> Generator[Loaded, None, None]:
        """The blocks in turn, while the chunks of later ones are being read."""
        for fits, run in groupby(blocks, key=lambda block: len(block.chunks) <= self.window):
            if fits:
                yield from self._stream_fitting(corpus, list(run))
                continue
            for block in run:
                tokens = corpus.tokens(block.rows)
                yield Loaded(block, tokens, partial(self._tiles_in_turn, block, corpus.positions(block.rows, tokens)))

    def _stream_fitting(self, corpus: Corpus, blocks: list[Block]) -> Iterator[Loaded]:
        with closing(self._hold([block.chunks for block in blocks])) as held:
            for block, slots in zip(blocks, held, strict=True):
                tokens = corpus.tokens(block.rows)
                tile = self._tile(block.location, corpus.positions(block.rows, tokens), slots)
                yield Loaded(block, tokens, [tile].__iter__)

    def _tiles_in_turn(self, block: Block, positions: np.ndarray) -> Iterator[Tile]:
        """Read one long exchange a window at a time."""
        numbers = positions // self.codings[block.location].tokens
        chunks = [Chunk(block.location, number) for number in np.unique(numbers).tolist()]
        windows = [chunks[first : first + self.window] for first in range(0, len(chunks), self.window)]
        with closing(self._hold(windows)) as held:
            for window, slots in zip(windows, held, strict=True):
                inside = (numbers >= window[0].number) & (numbers <= window[-1].number)
                yield self._tile(block.location, positions[inside], slots)

    def _hold(self, needs: Sequence[Sequence[Chunk]]) -> Generator[Slots, None, None]:
        """Have each list of chunks in memory in turn."""
        arrivals, to_keep = self._plan_arrivals(needs)
        to_read = [chunk for chunks in arrivals for chunk in chunks]
        passing: Slots = {}
        with closing(self._reader.read(to_read, needed_again=set(to_read) - to_keep)) as arriving:
            for need, chunks in zip(needs, arrivals, strict=True):
                passing = {chunk: passing[chunk] for chunk in need if chunk in passing}
                free = sorted(set(range(self._slots_to_keep, len(self._codes))).difference(passing.values()))
                for chunk in chunks:
                    codes = next(arriving)
                    slot = len(self._kept) if chunk in to_keep else free.pop()
                    self._codes[slot, : codes.codes_LTB.nbytes].copy_(codes.codes_LTB.view(torch.uint8).flatten())
                    self._scales[slot, : len(codes.scales_TL)].copy_(codes.scales_TL)
                    (self._kept if chunk in to_keep else passing)[chunk] = slot
                yield {chunk: passing[chunk] if chunk in passing else self._kept[chunk] for chunk in need}

    def _plan_arrivals(self, needs: Sequence[Sequence[Chunk]]) -> tuple[list[list[Chunk]], set[Chunk]]:
        """What must be read for each list of chunks, and which of those chunks get a slot for good."""
        arrivals = []
        to_keep: set[Chunk] = set()
        previous: set[Chunk] = set()
        for need in needs:
            missing = [chunk for chunk in need if not (chunk in self._kept or chunk in to_keep or chunk in previous)]
            room = self._slots_to_keep - len(self._kept) - len(to_keep)
            to_keep.update(missing[:room])
            arrivals.append(missing)
            previous = set(need)
        return arrivals, to_keep

    def _tile(self, location: str, positions: np.ndarray, slots: Slots) -> Tile:
        coding = self.codings[location]
        own = {chunk.number: slot for chunk, slot in slots.items() if chunk.location == location}
        slot_of_chunk = np.zeros(max(own) + 1, np.int64)
        slot_of_chunk[list(own)] = list(own.values())
        numbers, offsets = np.divmod(positions, coding.tokens)
        rows_of_a_slot = np.array([[self._codes.shape[1] // coding.row_bytes], [self._scales.shape[1]]])
        code_rows_T, scale_rows_T = to_device(slot_of_chunk[numbers] * rows_of_a_slot + offsets, self.device)
        return Tile(
            codes_NB=self._codes.view(coding.encoding.dtype).view(-1, coding.width),
            rows_T=code_rows_T,
            stride=coding.tokens,
            scales_LT=self._scales.flatten(0, 1).index_select(0, scale_rows_T).T.contiguous(),
        )
