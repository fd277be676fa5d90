"""A chunk in memory, and the buffers that carry chunks to a device.

Shapes: L planes (a plane is one layer of one site), T tokens, B stored width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.encodings import Encoding, Frame, coordinates_of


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


class Buffer:
    """Room for one chunk on the host. A reading thread fills it, and the thread that feeds the device empties it."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.memory = [torch.empty(size, dtype=torch.uint8) for size in sizes]

    def deliver(self, chunk: DecodedChunk, coding: Coding) -> DecodedChunk:
        """Bring a chunk as near to the device as a reading thread may. MPS allows only one thread to touch it."""
        return chunk

    def release(self) -> None:
        """The feeding thread has queued all its work on the delivered chunk."""


class CudaBuffer(Buffer):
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
