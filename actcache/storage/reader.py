"""Reads chunks ahead of their use, through a ring of buffers that is allocated once.

Threads read, check and decompress, in a few large calls that let go of the GIL. The thread that asks for the chunks
only waits for each in turn.

Shapes: L planes (a plane is one layer of one site), T tokens, H hidden, R rank, B stored width.
"""

import os
from collections import deque
from collections.abc import Container, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from actcache.encodings import ENCODINGS, Encoding, Frame, coordinates_of
from actcache.storage.files import Folder
from actcache.storage.memory import Copies
from actcache.storage.snapshot import Snapshot

RING_BYTES = 1 << 30
CPU_RING_BYTES = 1 << 28  # a CPU multiplies more slowly than two threads read
MOST_BUFFERS = 32
PROJECTED_VALUES = 1 << 22  # decoded at a time while a chunk is projected on a CPU; a GPU takes 16 times as many
NARROW_ENCODING = ENCODINGS["int8"]


class DecodedChunk(NamedTuple):
    """One chunk, decompressed but still quantised."""

    codes_LTB: Tensor
    scales_TL: Tensor

    def as_bytes(self) -> list[np.ndarray]:
        """Flat views of a chunk in the host's memory."""
        return [tensor.view(torch.uint8).numpy().reshape(-1) for tensor in self]


class Coding(NamedTuple):
    """What a store's chunks look like in memory, and what their values mean."""

    encoding: Encoding
    frame: Frame  # the values are coordinates in it
    planes: int
    tokens: int
    width: int

    @property
    def row_bytes(self) -> int:
        """Of one token in one plane."""
        return self.width * self.encoding.dtype.itemsize

    @property
    def sizes(self) -> tuple[int, int]:
        """Bytes of a chunk's codes, and of its scales."""
        rows = self.planes * self.tokens
        return rows * self.row_bytes, rows * torch.float32.itemsize

    def view(self, memory: Sequence[Tensor]) -> DecodedChunk:
        """The start of two runs of bytes, seen as a chunk's codes and its scales."""
        code_bytes, scale_bytes = self.sizes
        codes_LTB = memory[0][:code_bytes].view(self.encoding.dtype).view(self.planes, self.tokens, self.width)
        scales_TL = memory[1][:scale_bytes].view(torch.float32).view(self.tokens, self.planes)
        return DecodedChunk(codes_LTB, scales_TL)

    def values(self, codes_LTB: Tensor, scales_LT: Tensor) -> Tensor:
        """The coordinates of some tokens in `frame`, as float32 [L, T, frame.size]."""
        return coordinates_of(self.encoding, codes_LTB, scales_LT)


class HostBuffer:
    """Room for one chunk on the host. A reading thread fills it, and the thread that feeds the device empties it."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.memory = [torch.empty(size, dtype=torch.uint8) for size in sizes]

    def deliver(self, chunk: DecodedChunk, coding: Coding) -> DecodedChunk:
        """Bring a chunk as near to the device as a reading thread may. MPS allows only one thread to touch it."""
        return chunk

    def release(self) -> None:
        """The feeding thread has queued all its work on the delivered chunk."""


class CudaBuffer(HostBuffer):
    """Pinned memory with a twin on the card, so that a chunk crosses the bus while the card works on earlier ones."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.memory = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
        self._twin = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._twin_is_free = torch.cuda.Event(blocking=True)
        self.release()  # kernels that are still queued may use the memory that the twin was given

    def deliver(self, chunk: DecodedChunk, coding: Coding) -> DecodedChunk:
        pinned = coding.view(self.memory)
        if chunk.codes_LTB.data_ptr() != pinned.codes_LTB.data_ptr():
            # numpy copies without the GIL, and without the team of threads that torch would start for each reader.
            for target, source in zip(pinned.as_bytes(), chunk.as_bytes(), strict=True):
                np.copyto(target, source)
        on_card = coding.view(self._twin)
        self._twin_is_free.synchronize()
        with torch.cuda.stream(self._stream):
            on_card.codes_LTB.copy_(pinned.codes_LTB, non_blocking=True)
            on_card.scales_TL.copy_(pinned.scales_TL, non_blocking=True)
        self._stream.synchronize()
        return on_card

    def release(self) -> None:
        self._twin_is_free.record(torch.cuda.current_stream(self._device))


class Chunk(NamedTuple):
    location: str  # of its store
    number: int


class _Arrival(NamedTuple):
    codes: DecodedChunk
    is_copy: bool  # it comes from `Copies`, so it has been projected already if it needs to be


class ChunkReader:
    """Reads some sites and layers of some stores, for one device.

    `copies` keeps the chunks that will be needed again. With `narrow_to`, the chunks of any wider store are projected
    into that frame as they arrive, and only the projections are kept.
    """

    def __init__(
        self,
        stores: Sequence[Snapshot],
        sites: Sequence[str],
        layers: Sequence[int],
        device: torch.device,
        copies: Copies | None = None,
        narrow_to: Frame | None = None,
    ) -> None:
        self.device = device
        self._sites = sites
        self._layers = layers
        # A store may have grown between two snapshots of it, and the larger has all the chunks of the smaller.
        by_size = sorted(stores, key=lambda store: store.manifest.total("chunks"))
        self._stores = {store.files.location: store for store in by_size}
        self._copies = copies or Copies()
        self._stored = {location: coding_of(store, sites, layers) for location, store in self._stores.items()}
        # What `read` gives for each store's location.
        self.codings = {location: _narrowed(coding, narrow_to) for location, coding in self._stored.items()}
        all_sizes = [coding.sizes for coding in (*self._stored.values(), *self.codings.values())]
        self._buffer_sizes = [max(sizes) for sizes in zip(*all_sizes, strict=True)]
        self._ring: list[HostBuffer] = []
        self._ring_size = self._choose_ring_size()
        self._threads = ThreadPoolExecutor(self._ring_size, thread_name_prefix="actcache-reader")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._ring.clear()
        self._copies.close()

    def read(self, chunks: Sequence[Chunk], needed_again: Container[Chunk] = ()) -> Generator[DecodedChunk, None, None]:
        """The chunks in order. Each is valid until the next is asked for, and one `read` runs at a time.

        They are on the card under CUDA, and may be in the host's memory under any other device.
        """
        ahead = min(len(chunks), self._ring_size)
        while len(self._ring) < ahead:
            self._ring.append(self._new_buffer())
        ring = self._ring[:ahead]
        running: deque[Future[_Arrival]] = deque()

        def start(index: int) -> None:
            chunk = chunks[index]
            running.append(self._threads.submit(self._fetch, chunk, ring[index % ahead], chunk in needed_again))

        try:
            for index in range(ahead):
                start(index)
            for index, chunk in enumerate(chunks):
                codes, is_copy = running.popleft().result()
                if self._is_projected(chunk) and not is_copy:
                    codes = self._project(chunk, codes, keep=chunk in needed_again)
                try:
                    yield codes
                finally:
                    ring[index % ahead].release()
                if index + ahead < len(chunks):
                    start(index + ahead)
        finally:
            wait([future for future in running if not future.cancel()])

    def _choose_ring_size(self) -> int:
        if any(self._is_remote(location) for location in self._stores):
            wanted, room = MOST_BUFFERS, RING_BYTES
        else:
            wanted = min(MOST_BUFFERS, max(4, os.cpu_count() or 1))
            room = CPU_RING_BYTES if self.device.type == "cpu" else RING_BYTES
        return max(2, min(wanted, room // self._buffer_sizes[0]))

    def _new_buffer(self) -> HostBuffer:
        if self.device.type == "cuda":
            return CudaBuffer(self._buffer_sizes, self.device)
        return HostBuffer(self._buffer_sizes)

    def _is_remote(self, location: str) -> bool:
        return not isinstance(self._stores[location].files, Folder)

    def _is_projected(self, chunk: Chunk) -> bool:
        return self.codings[chunk.location] is not self._stored[chunk.location]

    def _fetch(self, chunk: Chunk, buffer: HostBuffer, keep: bool) -> _Arrival:
        """Runs on a reading thread: take the chunk from the nearest place that has it."""
        coding = self.codings[chunk.location]
        arrays = self._copies.in_memory(chunk)
        if arrays is not None:
            codes = coding.view([torch.from_numpy(array) for array in arrays])
            return _Arrival(buffer.deliver(codes, coding), is_copy=True)
        codes = coding.view(buffer.memory)
        if self._copies.read_from_disk(chunk, codes.as_bytes()):
            return _Arrival(buffer.deliver(codes, coding), is_copy=True)
        coding = self._stored[chunk.location]
        codes = coding.view(buffer.memory)
        self._decode(chunk, codes)
        if keep and not self._is_projected(chunk):
            self._copies.put(chunk, codes.as_bytes(), may_use_disk=self._is_remote(chunk.location))
        return _Arrival(buffer.deliver(codes, coding), is_copy=False)

    def _decode(self, chunk: Chunk, into: DecodedChunk) -> None:
        store = self._stores[chunk.location]
        for index, site in enumerate(self._sites):
            planes = slice(index * len(self._layers), (index + 1) * len(self._layers))
            fetched = store.fetch_chunk(site, chunk.number, self._layers)
            fetched.decode(into.codes_LTB[planes], into.scales_TL[:, planes])

    def _project(self, chunk: Chunk, codes: DecodedChunk, keep: bool) -> DecodedChunk:
        narrow = _projected(codes, self._stored[chunk.location], self.codings[chunk.location], self.device)
        if keep:
            on_host = DecodedChunk(narrow.codes_LTB.cpu(), narrow.scales_TL.cpu())
            self._copies.put(chunk, on_host.as_bytes(), may_use_disk=True)
        return narrow


def coding_of(store: Snapshot, sites: Sequence[str], layers: Sequence[int]) -> Coding:
    """How these sites and layers are stored."""
    return Coding(
        encoding=ENCODINGS[store.manifest.contents.encoding],
        frame=Frame.join([store.code_frame(site, layers) for site in sites]),
        planes=len(sites) * len(layers),
        tokens=store.manifest.chunk_tokens,
        width=store.manifest.width,
    )


def _narrowed(coding: Coding, frame: Frame | None) -> Coding:
    if frame is None or (coding.frame.rank is not None and coding.frame.size <= frame.size):
        return coding
    return coding._replace(encoding=NARROW_ENCODING, frame=frame, width=frame.size)


def _projected(chunk: DecodedChunk, stored: Coding, narrow: Coding, device: torch.device) -> DecodedChunk:
    """The chunk as `actcache extract --rank` would have written it, but for one more rounding."""
    source = stored.frame.to(device)
    target = narrow.frame.to(device)
    codes_LTR = torch.empty(narrow.planes, narrow.tokens, narrow.width, dtype=narrow.encoding.dtype, device=device)
    scales_TL = torch.empty(narrow.tokens, narrow.planes, device=device)
    values = PROJECTED_VALUES if device.type == "cpu" else 16 * PROJECTED_VALUES
    step = max(1, values // source.mean.numel())
    for first in range(0, stored.tokens, step):
        tokens = slice(first, first + step)
        values_LTH = stored.values(chunk.codes_LTB[:, tokens].to(device), chunk.scales_TL[tokens].T.to(device))
        coordinates_TLR = target.project(source.restore(values_LTH.transpose(0, 1)))
        codes_TLR, scales_TL[tokens] = narrow.encoding.quantise(coordinates_TLR)
        codes_LTR[:, tokens] = codes_TLR.transpose(0, 1)
    return DecodedChunk(codes_LTR, scales_TL)
