"""Gathers encoded tokens into chunks on the model's device. Other threads compress, check and write them.

Shapes: S sites, L layers, T tokens, B stored width.
"""

import os
import queue
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from actcache.errors import UserError
from actcache.model.tokens import Tokens
from actcache.storage.arrays import compress
from actcache.storage.chunks import codes_key, scales_key, shard_pieces
from actcache.storage.files import Files
from actcache.storage.manifest import Manifest
from actcache.storage.markers import Marker, Unit, receipt

CPU_CHUNKS_IN_FLIGHT = 2
# A GPU runs a whole batch behind this thread, which may be many chunks; waiting for fewer would leave it idle.
GPU_CHUNKS_IN_FLIGHT = 16


class Encoded(NamedTuple):
    """Consecutive tokens."""

    codes_SLTB: Tensor
    scales_SLT: Tensor

    @property
    def length(self) -> int:
        return self.scales_SLT.shape[2]

    def cut(self, start: int, stop: int | None = None) -> "Encoded":
        return Encoded(self.codes_SLTB[:, :, start:stop], self.scales_SLT[:, :, start:stop])

    def copy_from(self, other: "Encoded", non_blocking: bool = False) -> None:
        self.codes_SLTB.copy_(other.codes_SLTB, non_blocking=non_blocking)
        self.scales_SLT.copy_(other.scales_SLT, non_blocking=non_blocking)

    def empty(self, tokens: int, device: torch.device | str, pin_memory: bool = False) -> "Encoded":
        """Room for that many tokens like these."""
        sites, layers, _, width = self.codes_SLTB.shape
        codes_SLTB = self.codes_SLTB.new_empty(sites, layers, tokens, width, device=device, pin_memory=pin_memory)
        scales_SLT = self.scales_SLT.new_empty(sites, layers, tokens, device=device, pin_memory=pin_memory)
        return Encoded(codes_SLTB, scales_SLT)


@dataclass(frozen=True, kw_only=True)
class Part:
    """One part to extract: all that a worker needs to know about it."""

    unit: Unit
    first_chunk: int
    ids: list[str]
    exchanges: list[Tokens]

    @property
    def tokens(self) -> int:
        return sum(tokens.length for tokens in self.exchanges)


class HostChunk(NamedTuple):
    """A chunk in host memory, or on its way there."""

    buffer: Encoded
    arrival: torch.cuda.Event | None = None


class PartWriter:
    """Only the thread that calls `write` touches the device, which MPS requires."""

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files = files
        self.manifest = manifest
        self._compressors = ThreadPoolExecutor(min(32, os.cpu_count() or 1))  # a layer each
        self._writers = ThreadPoolExecutor(GPU_CHUNKS_IN_FLIGHT)  # a chunk each
        self._committer = ThreadPoolExecutor(1)
        self._in_flight: deque[list[Future]] = deque()  # for each chunk, its write and any marker that follows it
        self._spare_buffers: queue.SimpleQueue[Encoded] = queue.SimpleQueue()  # pinning memory is slow, so it is reused
        self._copy_stream: torch.cuda.Stream | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type is None:
                self._wait_until_in_flight(0)
        finally:
            for threads in (self._committer, self._writers, self._compressors):
                threads.shutdown()

    def write(self, part: Part, pieces: Iterable[Encoded], advance: Callable[[int], object] | None = None) -> None:
        """Write the part, whose tokens arrive in order. Its marker follows its last chunk."""
        step = self.manifest.chunk_tokens
        writes: list[Future] = []
        chunk = None
        filled = 0
        for piece in pieces:
            if advance:
                advance(piece.length)
            while piece.length:
                if chunk is None:
                    chunk = self._empty_chunk(like=piece)
                count = min(piece.length, step - filled)
                chunk.cut(filled, filled + count).copy_from(piece.cut(0, count))
                piece = piece.cut(count)
                filled += count
                if filled == step:
                    writes.append(self._send(part, len(writes), chunk))
                    chunk = None
                    filled = 0
        if chunk is not None:
            for padding in chunk.cut(filled):
                padding.zero_()
            writes.append(self._send(part, len(writes), chunk))
        self._in_flight[-1].append(self._committer.submit(self._commit, part, writes))

    def _empty_chunk(self, like: Encoded) -> Encoded:
        if like.codes_SLTB.is_cpu:
            return self._host_buffer(like)
        return like.empty(self.manifest.chunk_tokens, like.codes_SLTB.device)

    def _host_buffer(self, like: Encoded) -> Encoded:
        if self._spare_buffers.empty():
            return like.empty(self.manifest.chunk_tokens, "cpu", pin_memory=like.codes_SLTB.is_cuda)
        return self._spare_buffers.get()

    def _wait_until_in_flight(self, chunks: int) -> None:
        while len(self._in_flight) > chunks:
            for future in self._in_flight.popleft():
                future.result()

    def _send(self, part: Part, index: int, chunk: Encoded) -> Future:
        """Start writing the part's chunk with that index."""
        if chunk.codes_SLTB.is_cpu:
            self._wait_until_in_flight(CPU_CHUNKS_IN_FLIGHT - 1)
            # Compressing beside the model would stall its threads at their barriers. The disk still overlaps.
            write = self._writers.submit(self._put, self._pack(part, index, HostChunk(chunk)))
        else:
            self._wait_until_in_flight(GPU_CHUNKS_IN_FLIGHT - 1)
            host = self._to_host(chunk)
            write = self._writers.submit(lambda: self._put(self._pack(part, index, host)))
        self._in_flight.append([write])
        return write

    def _to_host(self, chunk: Encoded) -> HostChunk:
        buffer = self._host_buffer(like=chunk)
        device = chunk.codes_SLTB.device
        if device.type != "cuda":
            buffer.copy_from(chunk)
            return HostChunk(buffer)
        if self._copy_stream is None:
            self._copy_stream = torch.cuda.Stream(device)
        self._copy_stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._copy_stream):
            buffer.copy_from(chunk, non_blocking=True)
        for tensor in chunk:
            tensor.record_stream(self._copy_stream)
        return HostChunk(buffer, arrival=self._copy_stream.record_event(torch.cuda.Event(blocking=True)))

    def _pack(self, part: Part, index: int, host: HostChunk) -> dict[str, list[bytes]]:
        """The chunk's files, each as its compressed pieces. The buffer is free afterwards."""
        if host.arrival is not None:
            host.arrival.synchronize()
        codes_SLTB = host.buffer.codes_SLTB.view(torch.uint8).numpy()
        scales_SLT = host.buffer.scales_SLT.numpy()
        _refuse_non_finite(part, index * self.manifest.chunk_tokens, scales_SLT)

        chunk = part.first_chunk + index
        packed = {}
        for site, codes_LTB, scales_LT in zip(self.manifest.contents.sites, codes_SLTB, scales_SLT, strict=True):
            layers = list(self._compressors.map(compress, codes_LTB))
            packed[scales_key(site, chunk)] = [compress(np.ascontiguousarray(scales_LT.T))]
            packed[codes_key(site, chunk)] = shard_pieces(layers)
        self._spare_buffers.put(host.buffer)
        return packed

    def _put(self, packed: dict[str, list[bytes]]) -> Marker:
        marker = {}
        for key, pieces in packed.items():
            self.files.write(key, b"".join(pieces))
            marker[key] = [number for piece in pieces for number in receipt(piece)]
        return marker

    def _commit(self, part: Part, writes: list[Future]) -> None:
        marker: Marker = {}
        for write in writes:
            marker |= write.result()
        part.unit.commit(self.files, marker)


def _refuse_non_finite(part: Part, first_token: int, scales_SLT: np.ndarray) -> None:
    bad_tokens = np.flatnonzero(~np.isfinite(scales_SLT).all(axis=(0, 1)))
    if len(bad_tokens):
        ends = np.cumsum([tokens.length for tokens in part.exchanges])
        row = part.ids[np.searchsorted(ends, first_token + bad_tokens[0], "right")]
        raise UserError(
            f"The model gave non-finite activations for the row '{row}'. "
            "Check its weights and adapter, or extract to a new store with --dtype float32."
        )
