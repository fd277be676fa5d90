"""One vector for each row of a store, from one pass over its chunks.

Shapes: E rows, L layers, T tokens, H hidden, K coordinates of a layer (the store's rank, or H).
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.storage.reader import Chunk, ChunkReader, Coding, DecodedChunk, coding_of
from actcache.storage.snapshot import Snapshot
from actcache.support.devices import pick_device
from actcache.support.terminal import progress

POOLS = ("mean", "last", "max")
DECODED_VALUES = 1 << 22  # at a time, which bounds memory and stays in a CPU's cache


class _Run(NamedTuple):
    """Consecutive tokens of one row, within one chunk."""

    row: int
    tokens: slice


def pool_tokens(
    store: Snapshot, rows: Iterable[np.ndarray], site: str, layers: Sequence[int], pool: str, device: str
) -> Tensor:
    """[E, L, K] of each row's positions on the token axis. A maximum is raw, and the others are in the code frame."""
    torch_device = pick_device(device)
    coding = coding_of(store, [site], layers)
    coding = coding._replace(frame=coding.frame.to(torch_device))
    runs, counts_E = _runs_by_chunk(rows, coding.tokens, only_last=pool == "last")
    if pool == "max":
        pooled_ELK = torch.full((len(counts_E), len(layers), coding.frame.hidden), -torch.inf)
    else:
        pooled_ELK = torch.zeros(len(counts_E), len(layers), coding.frame.size)
    chunks = [Chunk(store.files.location, number) for number in sorted(runs)]
    with (
        ChunkReader([store], [site], layers, torch_device) as reader,
        progress("Pooling", len(chunks), unit="chunk") as bar,
    ):
        for chunk, codes in zip(chunks, reader.read(chunks), strict=True):
            _pool_chunk(codes, coding, runs[chunk.number], pool, pooled_ELK)
            bar.update()
    if pool == "mean":
        pooled_ELK /= torch.tensor(counts_E)[:, None, None]
    return pooled_ELK


def _runs_by_chunk(rows: Iterable[np.ndarray], step: int, only_last: bool) -> tuple[dict[int, list[_Run]], list[int]]:
    """The tokens to pool in each chunk of `step` tokens, and how many each row has."""
    runs = defaultdict(list)
    counts = []
    for row, positions in enumerate(rows):
        if only_last:
            positions = positions[-1:]
        counts.append(len(positions))
        chunks, offsets = np.divmod(positions, step)
        firsts = np.flatnonzero((np.diff(positions, prepend=-2) > 1) | (offsets == 0))
        for first, stop in zip(firsts, [*firsts[1:], len(positions)], strict=True):
            runs[int(chunks[first])].append(_Run(row, slice(int(offsets[first]), int(offsets[stop - 1]) + 1)))
    return runs, counts


def _pool_chunk(chunk: DecodedChunk, coding: Coding, runs: Sequence[_Run], pool: str, pooled_ELK: Tensor) -> None:
    """Add each run's sum to its row, or raise the row to the run's maximum."""
    device = coding.frame.mean.device
    codes_LTB = chunk.codes_LTB.to(device)
    scales_LT = chunk.scales_TL.T.to(device)
    step = max(1, DECODED_VALUES // pooled_ELK[0].numel())
    for row, tokens in runs:
        for first in range(tokens.start, tokens.stop, step):
            piece = slice(first, min(first + step, tokens.stop))
            values_LTK = coding.values(codes_LTB[:, piece], scales_LT[:, piece])
            if pool == "max":
                largest_LH = coding.frame.restore(values_LTK.transpose(0, 1)).amax(0)
                pooled_ELK[row].clamp_(min=largest_LH.cpu())
            else:
                pooled_ELK[row] += values_LTK.sum(1).cpu()
