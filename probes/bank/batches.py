"""A block's exchanges as padded batches, which is how aggregators take them.

Shapes: N values of a token, T tokens of a block or of a padded exchange, E exchanges of a batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.support import cut_batches
from probes.aggregators import Padding
from probes.bank.corpus import Corpus
from probes.bank.feed import Loaded, to_device

# Padded tokens that cost as much as aggregating one more batch.
BATCH_OVERHEAD = {"cpu": 4096, "cuda": 1 << 20, "mps": 1 << 16}
MOST_PADDED = 4  # times the block's own tokens, beyond a batch's overhead on a CPU; it bounds memory


class Batch(NamedTuple):
    """Exchanges of like length."""

    number: int  # within the block
    exchanges: slice  # of the block's rows
    padding: Padding


class Batches:
    """`update` is the number of the optimiser's step in training, which seeds an aggregator's dropout."""

    def __init__(
        self, corpus: Corpus, loaded: Loaded, device: torch.device, with_roles: bool, update: int | None = None
    ) -> None:
        rows = loaded.block.rows
        lengths = corpus.lengths[rows]
        runs = _cut(lengths, BATCH_OVERHEAD[device.type])
        padded_lengths = np.concatenate([np.full(run.stop - run.start, lengths[run.start]) for run in runs])
        # Each token's place when all the batches are flattened and laid end to end.
        padding_before = np.cumsum(padded_lengths - lengths) - (padded_lengths - lengths)
        places = np.arange(len(loaded.tokens)) + np.repeat(padding_before, lengths)
        self._places_T = to_device(places, device)
        self._shapes = [(run.stop - run.start, int(lengths[run.start])) for run in runs]

        lengths_E, keys_E = to_device(np.stack([lengths, (update or 0) * len(corpus) + rows]), device)
        roles: list[Tensor | None] = [None] * len(runs)
        if with_roles:
            roles_1T = to_device(corpus.roles_N[loaded.tokens][None], device).long()
            roles = [roles_1ET[0] for roles_1ET in self.pad(roles_1T)]
        self.batches = []
        for number, run in enumerate(runs):
            keys = None if update is None else keys_E[run]
            padding = Padding.of(lengths_E[run], int(lengths[run.start]), keys_E=keys, roles_ET=roles[number])
            self.batches.append(Batch(number, run, padding))

    def pad(self, values_NT: Tensor, fill: int = 0) -> list[Tensor]:
        """For each batch, [N, E, T]."""
        sizes = [exchanges * longest for exchanges, longest in self._shapes]
        if sum(sizes) > values_NT.shape[1]:
            values_NT = values_NT.new_full((len(values_NT), sum(sizes)), fill).index_copy_(1, self._places_T, values_NT)
        return [flat.unflatten(1, shape) for flat, shape in zip(values_NT.split(sizes, 1), self._shapes, strict=True)]


def _cut(lengths: np.ndarray, overhead: int) -> list[slice]:
    tokens = int(lengths.sum())
    overhead = min(overhead, max(BATCH_OVERHEAD["cpu"], MOST_PADDED * tokens))
    if len(lengths) * lengths[0] - tokens <= overhead:
        return [slice(0, len(lengths))]
    return cut_batches(lengths, budget=1 << 30, overhead=overhead)
