"""Holds chunks on the device, still quantised and within a budget, and says where a block's tokens lie among them.

Shapes: L planes, T tokens, B stored width, N rows of B in the loader's memory.
"""

import math
from collections import ChainMap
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
from actcache.storage import CARD_SHARE, HOST_SHARE, Chunk, ChunkReader, Copies, free_host_memory
from actcache.support import size_text
from probes.bank.sampler import Block, Corpus, Sampler

HOST_FLOOR = 0.2  # of the memory that was free at the start; below it, no more is taken
CARD_WORKING_BYTES = 6 << 30  # for a block's logits and gradients, and the reader's ring
COPIES_OF_WEIGHTS = 16  # moments, gradients, best weights, checkpoints and folds

# A window holds the chunks of the block that is being multiplied. It depends on the hardware alone.
CARD_WINDOW_SHARE = 0.1
HOST_WINDOW_BYTES = 1 << 27

BLOCK_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 18, "mps": 1 << 14}
BLOCK_VALUES = 1 << 26  # padding and turn attention can multiply it by 20, which must still fit CARD_WORKING_BYTES
VALUES_OF_A_PROBE = 32  # for each token, roughly, that an aggregator keeps for its backward pass

Slots = dict[Chunk, int]  # where each chunk is in the loader's memory


class Budget(NamedTuple):
    """Bytes of chunks to keep in each place, nearest to the device first. `Budget()` keeps none."""

    device: int = 0
    host: int = 0
    disk: int = 0  # only for chunks that are remote, or that were projected
    leave_free: int = 0  # of the host's memory

    def copies(self) -> Copies:
        return Copies(memory=self.host, disk=self.disk, leave_free=self.leave_free)


def choose_budget(
    device: torch.device, memory: int | None, disk_cache: int, weight_bytes: int = 0, workers_here: int = 1
) -> Budget:
    """`memory` is the user's limit for the device. None takes what is free there, and then on the host."""
    if memory is not None:
        return Budget(device=memory, disk=disk_cache)
    free = free_host_memory()
    for_weights = COPIES_OF_WEIGHTS * weight_bytes
    host = int(HOST_SHARE * free / workers_here)
    on_card = 0
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_on_card, _ = torch.cuda.mem_get_info(device)
        on_card = int(CARD_SHARE * free_on_card) - CARD_WORKING_BYTES - for_weights
    else:
        host -= for_weights
    return Budget(device=max(0, on_card), host=max(0, host), disk=disk_cache, leave_free=int(HOST_FLOOR * free))


def window_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(CARD_WINDOW_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return HOST_WINDOW_BYTES


def block_tokens(device: torch.device, columns: int, probes: int) -> int:
    """As many as keep a large bank's logits within bounds."""
    values_of_a_token = max(1, columns + VALUES_OF_A_PROBE * probes)
    return max(256, min(BLOCK_TOKENS[device.type], BLOCK_VALUES // values_of_a_token))


class Tile(NamedTuple):
    """Some tokens, as places in the loader's memory: token t of plane l is `codes_NB[rows_T[t] + l * stride]`."""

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


class LoadedBlock(NamedTuple):
    """A block whose codes can be read, as often as needed, until the loader is asked for the next block."""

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


class Loader:
    """A fixed number of slots, each for one chunk. Blocks pass through a window of them; any others keep their chunk.

    `chunks` is how many different chunks will be asked for. `narrow_to` is the reader's. A `single_pass` goes at the
    disk's pace and gains nothing from large blocks, so its window is as small as can be.
    """

    def __init__(
        self,
        samplers: Sequence[Sampler],
        chunks: int,
        device: torch.device,
        budget: Budget,
        narrow_to: Frame | None = None,
        single_pass: bool = False,
    ) -> None:
        self.device = device
        features = samplers[0].corpus.features
        stores = [store for sampler in samplers for store in sampler.corpus.stores]
        snapshots = [store.snapshot for store in stores]
        self._reader = ChunkReader(snapshots, features.sites, features.layers, device, budget.copies(), narrow_to)
        self.codings = self._reader.codings
        codings = self.codings.values()
        # A slot holds whole rows of any store, so that one number finds a row in all of the memory.
        row_bytes = math.lcm(*(coding.row_bytes for coding in codings))
        slot_bytes = row_bytes * math.ceil(max(coding.sizes[0] for coding in codings) / row_bytes)
        slot_tokens = max(coding.tokens for coding in codings)
        pool_chunks = max(sampler.pool_chunks for sampler in samplers)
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

    def stream(self, corpus: Corpus, blocks: Sequence[Block]) -> Generator[LoadedBlock, None, None]:
        """The blocks in turn, while the chunks of later ones are being read."""
        for fits, run in groupby(blocks, key=lambda block: len(block.chunks) <= self.window):
            if fits:
                yield from self._stream_fitting(corpus, list(run))
                continue
            for block in run:
                tokens = corpus.tokens(block.rows)
                yield LoadedBlock(
                    block, tokens, partial(self._tiles_in_turn, block, corpus.positions(block.rows, tokens))
                )

    def _stream_fitting(self, corpus: Corpus, blocks: list[Block]) -> Iterator[LoadedBlock]:
        with closing(self._hold([block.chunks for block in blocks])) as held:
            for block, slots in zip(blocks, held, strict=True):
                tokens = corpus.tokens(block.rows)
                tile = self._tile(block.location, corpus.positions(block.rows, tokens), slots)
                yield LoadedBlock(block, tokens, [tile].__iter__)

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
        placements = list(self._assign_slots(needs))
        arrivals = [(chunk, slots[chunk]) for slots, missing in placements for chunk in missing]
        passing = {chunk for chunk, slot in arrivals if slot >= self._slots_to_keep}
        with closing(self._reader.read([chunk for chunk, _ in arrivals], needed_again=passing)) as arriving:
            for slots, missing in placements:
                for chunk in missing:
                    slot = slots[chunk]
                    codes_LTB, scales_TL = next(arriving)
                    self._codes[slot, : codes_LTB.nbytes].copy_(codes_LTB.view(torch.uint8).flatten())
                    self._scales[slot, : len(scales_TL)].copy_(scales_TL)
                    if chunk not in passing:
                        self._kept[chunk] = slot
                yield slots

    def _assign_slots(self, needs: Sequence[Sequence[Chunk]]) -> Iterator[tuple[Slots, list[Chunk]]]:
        """For each list of chunks, their slots and those of them that must be read.

        The first chunks to come keep a slot for good. Any other keeps its slot while consecutive lists have it.
        """
        kept = dict(self._kept)
        window = set(range(self._slots_to_keep, len(self._codes)))
        slots: Slots = {}
        for need in needs:
            present = ChainMap(kept, slots)
            missing = [chunk for chunk in need if chunk not in present]
            slots = {chunk: present[chunk] for chunk in need if chunk in present}
            free = sorted(window.difference(slots.values()))
            for chunk in missing:
                if len(kept) < self._slots_to_keep:
                    kept[chunk] = len(kept)
                slots[chunk] = kept[chunk] if chunk in kept else free.pop()
            yield slots, missing

    def _tile(self, location: str, positions: np.ndarray, slots: Slots) -> Tile:
        """The tokens at these positions of a store's token axis, whose chunks are in `slots`."""
        coding = self.codings[location]
        slot_by_number = {chunk.number: slot for chunk, slot in slots.items() if chunk.location == location}
        slot_table = np.zeros(max(slot_by_number) + 1, np.int64)
        slot_table[list(slot_by_number)] = list(slot_by_number.values())
        chunk_T, offset_T = np.divmod(positions, coding.tokens)
        slot_T = slot_table[chunk_T]

        code_rows_in_a_slot = self._codes.shape[1] // coding.row_bytes
        scale_rows_in_a_slot = self._scales.shape[1]
        rows_2T = np.stack([slot_T * code_rows_in_a_slot + offset_T, slot_T * scale_rows_in_a_slot + offset_T])
        code_rows_T, scale_rows_T = to_device(rows_2T, self.device)
        return Tile(
            codes_NB=self._codes.view(coding.encoding.dtype).view(-1, coding.width),
            rows_T=code_rows_T,
            stride=coding.tokens,
            scales_LT=self._scales.flatten(0, 1).index_select(0, scale_rows_T).T.contiguous(),
        )
