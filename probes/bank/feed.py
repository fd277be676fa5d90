"""Brings chunks to the device, still packed, a pool ahead of their use. Shapes: L planes, T tokens, B stored width."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from actcache import Store, UserError
from actcache.storage import Folder
from actcache.support import size_text
from probes.bank.reads import Reads
from probes.bank.schedule import Block, Chunk, Dataset, Pool, Step

REMOTE_THREADS = 32
BLOCK_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 17, "mps": 1 << 14}


class Tile(NamedTuple):
    """Some tokens, as places in the feed's memory: token t of plane l is `codes_NB[rows_T[t] + l * stride]`."""

    codes_NB: Tensor
    rows_T: Tensor
    stride: int
    scales_LT: Tensor

    def take(self, tokens: slice | Tensor) -> "Tile":
        return Tile(self.codes_NB, self.rows_T[tokens], self.stride, self.scales_LT[:, tokens])

    def plane(self, index: int) -> Tensor:
        return self.codes_NB[index * self.stride :].index_select(0, self.rows_T)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Feed:
    """A fixed number of slots, each for one chunk. Pools stream through some; any others keep their chunk."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        device: torch.device,
        memory: int = 0,
        disk_cache: int = 0,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.device, self.features, self.rank, self.ranks = device, datasets[0].features, rank, ranks
        self.stores = {store.files.location: store for dataset in datasets for store in dataset.stores}
        self.planes, self.slot_tokens = len(self.features.planes), max(s.chunk_tokens for s in self.stores.values())
        row_bytes = max(store.hidden * store.encoding.bits // 8 for store in self.stores.values())
        slot_bytes = self.planes * self.slot_tokens * row_bytes
        chunks = len({chunk for data in datasets for chunk in data.chunks(np.flatnonzero(self._mine(data)))})
        streamed = (1 if device.type == "cpu" else 2) * max(dataset.pool_chunks for dataset in datasets)
        slots = max(1, min(chunks, max(streamed, memory // slot_bytes)))
        self.resident = chunks * slot_bytes <= memory
        self._room_to_keep = chunks if self.resident else max(0, slots - streamed)
        try:
            self._codes = torch.empty(slots, slot_bytes, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise UserError(
                f"{device} has no room for {size_text(slots * slot_bytes)} of codes. "
                "Lower --memory, or use fewer --layers."
            ) from error
        self._scales_NTL = torch.empty(slots, self.slot_tokens, self.planes, dtype=torch.float32, device=device)
        self._free, self._slots, self._kept = list(reversed(range(slots))), dict[Chunk, int](), set[Chunk]()
        remote = not all(isinstance(store.files, Folder) for store in self.stores.values())
        self._threads = ThreadPoolExecutor(REMOTE_THREADS if remote else min(32, max(2, os.cpu_count() or 1)))
        self._reads = Reads(self._threads, disk_cache)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._visits: Iterator[Pool] = iter(())
        self._current: Pool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._reads.close()

    def _mine(self, dataset: Dataset) -> np.ndarray:
        return (dataset.part + dataset.store_of) % self.ranks == self.rank

    def begin(
        self, dataset: Dataset, size: int, random: np.random.Generator | None = None, reads: int = 1
    ) -> list[Step]:
        """Plan a pass, and start reading. The caller must ask for `tiles` of each block in turn, `reads` times."""
        steps = dataset.steps(size, random, self._mine(dataset), self.resident, BLOCK_TOKENS[self.device.type])
        visits = (pool for step in steps for block in step.blocks for pool in block.pools * reads)
        self._visits, self._current = self._visit([next(run) for _, run in groupby(visits, id)]), None
        return steps

    def tiles(self, block: Block, positions: np.ndarray) -> Iterator[tuple[slice, Tile]]:
        """The block's tokens, pool by pool, each with its place among them. A tile is valid until the next."""
        store, first = block.store, 0
        chunks, offsets = np.divmod(positions, store.chunk_tokens)
        codes_NB = self._codes.view(store.encoding.dtype).view(-1, store.width)
        for pool in block.pools:
            if pool is not self._current:
                self._current = next(self._visits)
            last = len(chunks) if pool is block.pools[-1] else int(np.searchsorted(chunks, pool[-1][1], "right"))
            if last == first:
                continue
            changes = first + np.flatnonzero(np.diff(chunks[first:last], prepend=-1))
            slots = [self._slots[store.files.location, chunk] for chunk in chunks[changes].tolist()]
            strides = np.array([[len(codes_NB) // len(self._codes)], [self.slot_tokens]])
            places = strides * np.repeat(slots, np.diff(changes, append=last)) + offsets[first:last]
            rows_T, scale_rows_T = to_device(places, self.device)
            scales_LT = self._scales_NTL.flatten(0, 1).index_select(0, scale_rows_T).T.contiguous()
            yield slice(first, last), Tile(codes_NB, rows_T, store.chunk_tokens, scales_LT)
            first = last

    def _visit(self, pools: list[Pool]) -> Iterator[Pool]:
        """A GPU gets the next pool while it works. On a CPU, decompressing would stall torch's threads at their
        barriers, so there the next pool's files are only fetched meanwhile."""
        loading = self._load(pools[0], ())
        for pool, following in zip(pools, [*pools[1:], ()], strict=True):
            for future in loading:
                future.result()
            if self._copy_stream:
                torch.cuda.current_stream(self.device).wait_stream(self._copy_stream)
            if self.device.type == "cpu":
                self._fetch(following)
                yield pool
                loading = self._load(following, ())
            else:
                loading = self._load(following, pool)
                yield pool

    def _fetch(self, pool: Pool) -> None:
        for location, chunk in (chunk for chunk in pool if chunk not in self._slots):
            store = self.stores[location]
            for site in self.features.sites:
                for key in store.chunk_keys(site, chunk, self.features.layers):
                    self._reads.start(store.files, key)

    def _load(self, pool: Pool, in_use: Pool) -> list[Future]:
        for chunk in self._slots.keys() - self._kept - {*pool, *in_use}:
            self._free.append(self._slots.pop(chunk))
        if self._copy_stream:  # the freed slots may still be in use there
            self._copy_stream.wait_stream(torch.cuda.current_stream(self.device))
        reads = []
        for chunk in pool:
            if chunk not in self._slots:
                slot = self._slots[chunk] = self._free.pop()
                if len(self._kept) < self._room_to_keep:
                    self._kept.add(chunk)
                store = self.stores[chunk[0]]
                codes_LTB = self._codes[slot].view(store.encoding.dtype).view(-1, store.chunk_tokens, store.width)
                reads.append(self._threads.submit(self._read_scales, store, chunk[1], self._scales_NTL[slot]))
                for plane, codes_TB in zip(self.features.planes, codes_LTB, strict=False):
                    reads.append(self._threads.submit(self._read_codes, store, chunk[1], *plane, codes_TB))
        return reads

    def _read_codes(self, store: Store, chunk: int, site: str, layer: int, target_TB: Tensor) -> None:
        staged_TB = target_TB if target_TB.is_cpu else self._staging(target_TB)
        store.read_codes(site, chunk, layer, staged_TB, self._reads)
        if staged_TB is not target_TB:
            self._send(staged_TB, target_TB)

    def _read_scales(self, store: Store, chunk: int, target_TL: Tensor) -> None:
        columns = [store.layers.index(layer) for layer in self.features.layers]
        scales = [store.read_scales(site, chunk, self._reads).numpy()[:, columns] for site in self.features.sites]
        staged_TL = self._staging(target_TL := target_TL[: store.chunk_tokens])
        np.concatenate(scales, 1, out=staged_TL.numpy())
        self._send(staged_TL, target_TL)

    def _staging(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, pin_memory=bool(self._copy_stream))

    def _send(self, staged: Tensor, target: Tensor) -> None:
        if target.is_cpu:
            np.copyto(target.numpy(), staged.numpy())  # torch would start a team of threads for each reader
        elif self._copy_stream:
            with torch.cuda.stream(self._copy_stream):
                target.copy_(staged, non_blocking=True)
        else:
            target.copy_(staged)
