"""Gathers encoded tokens into chunks on the device; threads compress and write them while the model runs on."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from actcache.errors import UserError
from actcache.model.tokens import Tokens
from actcache.storage.arrays import codes_key, compress, scales_key
from actcache.storage.files import Files
from actcache.storage.units import Marker, Unit, receipt

# A GPU runs a whole batch behind this thread, which may be many chunks; waiting for fewer would leave it idle.
CPU_CHUNKS_IN_FLIGHT, GPU_CHUNKS_IN_FLIGHT = 2, 16
WRITERS = 32  # they wait on the disk or the network


class Encoded(NamedTuple):
    """Consecutive tokens. Shapes: S sites, L layers, T tokens, B stored width."""

    codes_SLTB: Tensor
    scales_SLT: Tensor

    def cut(self, start: int, stop: int | None = None) -> "Encoded":
        return Encoded(self.codes_SLTB[:, :, start:stop], self.scales_SLT[:, :, start:stop])

    @property
    def length(self) -> int:
        return self.scales_SLT.shape[2]


@dataclass(frozen=True)
class Part:
    """One part to extract: all that a worker needs to know about it."""

    unit: Unit
    first_chunk: int
    ids: list[str]
    exchanges: list[Tokens]

    @property
    def tokens(self) -> int:
        return sum(tokens.length for tokens in self.exchanges)


class PartWriter:
    def __init__(self, files: Files, sites: tuple[str, ...], chunk_tokens: int) -> None:
        self.files, self.sites, self.chunk_tokens = files, sites, chunk_tokens
        self._packers, self._writers = ThreadPoolExecutor(min(32, os.cpu_count() or 1)), ThreadPoolExecutor(WRITERS)
        self._chunk: Encoded | None = None
        self._committer = ThreadPoolExecutor(1)
        self._in_flight: deque[list[Future]] = deque()
        self._copy_stream: torch.cuda.Stream | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            self._drain(0 if kind is None else len(self._in_flight))
        finally:
            for threads in (self._committer, self._writers, self._packers):
                threads.shutdown()

    def write(self, part: Part, pieces: Iterable[Encoded], advance: Callable[[int], object]) -> None:
        """Write the part, whose tokens arrive in order. Its marker follows its last chunk."""
        writes: list[Future] = []
        chunk, filled, number = None, 0, part.first_chunk
        for piece in pieces:
            advance(piece.length)
            while piece.length:
                chunk = chunk or self._empty_chunk(piece)
                count = min(piece.length, self.chunk_tokens - filled)
                for target, source in zip(chunk.cut(filled, filled + count), piece.cut(0, count), strict=True):
                    target.copy_(source)
                piece, filled = piece.cut(count), filled + count
                if filled == self.chunk_tokens:
                    writes += self._flush(part, number, chunk)
                    chunk, filled, number = None, 0, number + 1
        if chunk:
            for padding in chunk.cut(filled):
                padding.zero_()
            writes += self._flush(part, number, chunk)
        self._in_flight[-1].append(self._committer.submit(self._commit, part, writes))

    def _empty_chunk(self, like: Encoded) -> Encoded:
        if self._chunk and like.codes_SLTB.is_cpu:  # it has been compressed, and fresh memory is slow to touch
            return self._chunk
        sites, layers, _, width = like.codes_SLTB.shape
        shape = (sites, layers, self.chunk_tokens)
        self._chunk = Encoded(like.codes_SLTB.new_empty(*shape, width), like.scales_SLT.new_empty(shape))
        return self._chunk

    def _drain(self, keep: int) -> None:
        while len(self._in_flight) > keep:
            for future in self._in_flight.popleft():
                future.result()

    def _to_host(self, chunk: Encoded) -> tuple[Encoded, Callable[[], None]]:
        """The chunk in host memory, and a call that returns once it is there."""
        device = chunk.codes_SLTB.device
        if device.type != "cuda":
            return Encoded(*(tensor.cpu() for tensor in chunk)), lambda: None
        stream = self._copy_stream = self._copy_stream or torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            pinned = Encoded(*(tensor.to("cpu", non_blocking=True) for tensor in chunk))
        for tensor in chunk:
            tensor.record_stream(stream)
        return pinned, stream.record_event(torch.cuda.Event(blocking=True)).synchronize

    def _flush(self, part: Part, number: int, chunk: Encoded) -> list[Future]:
        on_cpu = chunk.codes_SLTB.is_cpu
        self._drain((CPU_CHUNKS_IN_FLIGHT if on_cpu else GPU_CHUNKS_IN_FLIGHT) - 1)
        host, arrived = self._to_host(chunk)

        def pack(tensor: Tensor) -> bytes:
            arrived()
            if tensor.dtype != torch.float32:
                return compress(tensor.view(torch.uint8).numpy())
            _refuse_non_finite(part, (number - part.first_chunk) * self.chunk_tokens, tensor.numpy())
            return compress(np.ascontiguousarray(tensor.numpy()))

        packed = {}
        for site, codes_LTB, scales_LT in zip(self.sites, *host, strict=True):
            tensors = {codes_key(site, number, index): codes_TB for index, codes_TB in enumerate(codes_LTB)}
            for key, tensor in ({scales_key(site, number): scales_LT.T} | tensors).items():
                packed[key] = self._packers.submit(pack, tensor)
        writes = [self._writers.submit(self._put, key, data) for key, data in packed.items()]
        self._in_flight.append(list(writes))
        if on_cpu:  # compressing beside the model would stall its threads at their barriers; the disk still overlaps
            wait(packed.values())
        return writes

    def _put(self, key: str, packed: Future) -> Marker:
        self.files.write(key, data := packed.result())
        return {key: receipt(data)}

    def _commit(self, part: Part, writes: list[Future]) -> None:
        part.unit.commit(self.files, {key: value for write in writes for key, value in write.result().items()})


def _refuse_non_finite(part: Part, offset: int, scales_TL: np.ndarray) -> None:
    if len(bad := np.flatnonzero(~np.isfinite(scales_TL).all(1))):
        ends = np.cumsum([tokens.length for tokens in part.exchanges])
        row = part.ids[np.searchsorted(ends, offset + bad[0], "right")]
        raise UserError(
            f"The model gave non-finite activations for the row '{row}'. "
            "Check its weights and adapter, or extract to a new store with --dtype float32."
        )
