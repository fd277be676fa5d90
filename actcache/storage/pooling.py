"""One vector for each row of a store, from one pass over its chunks.

Shapes: E rows, L layers, T tokens, H hidden, K coordinates of a layer (the store's rank, or H).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.errors import UserError
from actcache.settings import ROLES, Names, check_choice, pick, pick_layers
from actcache.storage.buffers import Coding, DecodedChunk
from actcache.storage.reader import Chunk, ChunkReader, coding_of
from actcache.support.devices import pick_device
from actcache.support.terminal import progress

if TYPE_CHECKING:
    from actcache.storage.store import Store

POOLS = ("mean", "last", "max")
DECODED_VALUES = 1 << 22  # at a time, which bounds memory and stays in a CPU's cache


class _Run(NamedTuple):
    """Consecutive tokens of one row, within one chunk."""

    row: int
    tokens: slice


def pooled_features(
    store: Store,
    site: str,
    pool: str = "mean",
    roles: Names = ROLES,
    layers: Sequence[int] | None = None,
    device: str = "cpu",
) -> np.ndarray:
    """The mean, the last or the largest of each row's activations, as float32 [rows, layers, hidden].

    Only tokens with one of the `roles` count.
    """
    pooled_ELK = pooled_values(store, site, pool, roles, layers, device)
    if pool == "max":
        return pooled_ELK.numpy()
    frame = store.code_frame(site, _chosen(store, layers))
    return frame.restore(pooled_ELK).numpy()


def pooled_values(
    store: Store, site: str, pool: str, roles: Names, layers: Sequence[int] | None, device: str
) -> Tensor:
    """[E, L, K] in the store's `code_frame`; but a maximum does not carry over between frames, so it is raw."""
    check_choice("pool", pool, POOLS)
    check_choice(f"site of {store.name}", site, store.sites)
    layers = _chosen(store, layers)
    torch_device = pick_device(device)
    coding = coding_of(store, [site], layers)
    coding = coding._replace(frame=coding.frame.to(torch_device))
    runs, counts_E = _runs_by_chunk(store, pick("role", roles, ROLES), only_last=pool == "last")
    if pool == "max":
        pooled_ELK = torch.full((len(store), len(layers), store.hidden), -torch.inf)
    else:
        pooled_ELK = torch.zeros(len(store), len(layers), coding.frame.size)
    chunks = [Chunk(store.files.location, number) for number in sorted(runs)]
    with (
        ChunkReader([store], [site], layers, torch_device) as reader,
        progress(f"Pooling {store.name}", len(chunks), unit="chunk") as bar,
    ):
        for chunk, codes in zip(chunks, reader.read(chunks), strict=True):
            _pool_chunk(codes, coding, runs[chunk.number], pool, pooled_ELK)
            bar.update()
    if pool == "mean":
        pooled_ELK /= torch.from_numpy(counts_E)[:, None, None]
    return pooled_ELK


def _chosen(store: Store, layers: Sequence[int] | None) -> tuple[int, ...]:
    return pick_layers("all" if layers is None else layers, store.layers)


def _runs_by_chunk(store: Store, roles: Sequence[str], only_last: bool) -> tuple[dict[int, list[_Run]], np.ndarray]:
    """The tokens to pool in each chunk, and how many each row has."""
    lengths = store.array("length")
    is_wanted = np.array([role in roles for role in ROLES])
    wanted_of_rows = np.split(is_wanted[store.role_indices()], np.cumsum(lengths)[:-1])
    runs = defaultdict(list)
    counts = np.zeros(len(store), np.int64)
    for row, (start, wanted) in enumerate(zip(store.array("start").tolist(), wanted_of_rows, strict=False)):
        positions = start + np.flatnonzero(wanted)
        if not len(positions):
            raise UserError(
                f"The row '{store[row].id}' of {store.name} has no token with the role {' or '.join(roles)}. "
                "Choose more roles, or leave such rows out."
            )
        if only_last:
            positions = positions[-1:]
        counts[row] = len(positions)
        chunks, offsets = np.divmod(positions, store.chunk_tokens)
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
