"""Probes side by side as the columns of one matrix, so that they share each read and each product.

Shapes: C columns of all probes, K columns of the product, L planes, W values of a plane in the store, P probes,
V values of a token, N values of all probes, E exchanges, T tokens. G is L for probes on one layer each, else 1.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.support import cut_batches
from probes.aggregators import Aggregator, Padding
from probes.bank.loader import LoadedBlock, Loader, to_device
from probes.bank.matmul import Product, fastest_product
from probes.bank.sampler import Corpus
from probes.bank.space import Conversion, FeatureSpace
from probes.bank.weights import AllLayers, OwnLayer, Weights

# Padded tokens that cost as much as aggregating one more batch.
BATCH_OVERHEAD = {"cpu": 4096, "cuda": 1 << 20, "mps": 1 << 16}
MOST_PADDED = 4  # times the block's own tokens, beyond a batch's overhead on a CPU; it bounds memory


class Batch(NamedTuple):
    """Exchanges of like length."""

    number: int  # within the block
    exchanges: slice  # of the block's rows
    padding: Padding


class Batches:
    """A block's exchanges as padded batches, which is how aggregators take them.

    `update` is the number of the optimiser's step in training, which seeds an aggregator's dropout.
    """

    def __init__(
        self, corpus: Corpus, loaded: LoadedBlock, device: torch.device, with_roles: bool, update: int | None = None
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


class BankProbe(NamedTuple):
    """One probe of a bank."""

    aggregator: Aggregator
    weights: Weights
    layer: int | None = None  # the only one that it reads


class Extent(NamedTuple):
    """Where some neighbouring probes lie in a bank."""

    probes: slice
    columns: slice
    head: slice

    def of(self, whole: Weights) -> Weights:
        """Their views of tensors that are shaped like the bank's weights."""
        return Weights(whole.weight[self.columns], whole.bias[self.columns], whole.head[self.head])


class Group(NamedTuple):
    """Neighbouring probes with one aggregator, which handles them in one call."""

    aggregator: Aggregator
    extent: Extent


class Fold(NamedTuple):
    """The bank's present weights, as they apply to one store's codes."""

    product: Product
    bias_C1: Tensor


# Takes a group and its padded values [P, V, E, T] in one batch. Gives [P, E, ...].
Measure = Callable[[Group, Tensor, Batch], Tensor]


def conversions_for(space: FeatureSpace, loader: Loader) -> dict[str, Conversion]:
    """For each of the loader's stores, the map from unpacked codes times their scales to the space."""
    conversions = {}
    for location, coding in loader.codings.items():
        conversion = space.conversion(coding.frame, loader.device)
        conversions[location] = conversion._replace(gain=conversion.gain * coding.encoding.unit)
    return conversions


class Bank:
    """Either all its probes read all layers, or each reads one. Probes with equal aggregators should be neighbours."""

    def __init__(
        self, entries: Sequence[BankProbe], space: FeatureSpace, loader: Loader, conversions: Mapping[str, Conversion]
    ) -> None:
        self.loader = loader
        self.conversions = conversions
        self.weights = Weights.joined([entry.weights for entry in entries], loader.device)
        self.needs_roles = any(entry.aggregator.needs_roles for entry in entries)
        self._column_ends = [0, *accumulate(len(entry.weights.bias) for entry in entries)]
        self._head_ends = [0, *accumulate(len(entry.weights.head) for entry in entries)]
        self.aggregators = [entry.aggregator for entry in entries]
        self.groups = [Group(entries[run.probes.start].aggregator, run) for run in self.extents(self.aggregators)]
        self.layout = AllLayers()
        if entries[0].layer is not None:
            features = space.features
            layers = [features.layers.index(entry.layer) for entry in entries for _ in range(len(entry.weights.bias))]
            self.layout = OwnLayer(layers, len(features.layers), len(features.sites), loader.device)

    def extents(self, keys: Sequence[object]) -> Iterator[Extent]:
        """Given a key for each probe, the runs of neighbours whose keys are equal."""
        first = 0
        for _, run in groupby(keys):
            stop = first + len(list(run))
            yield Extent(
                probes=slice(first, stop),
                columns=slice(self._column_ends[first], self._column_ends[stop]),
                head=slice(self._head_ends[first], self._head_ends[stop]),
            )
            first = stop

    def fold(self, location: str) -> Fold:
        conversion = self.conversions[location]
        encoding = self.loader.codings[location].encoding
        weights_KLF = self.layout.spread_weights(self.weights.weight)
        product_type = fastest_product(encoding, self.loader.device)
        product = product_type(conversion.fold(weights_KLF), encoding, self.layout.by_plane)
        shift_C1 = self.layout.gather_logits(conversion.shift(weights_KLF)[..., None])
        return Fold(product, shift_C1 + self.weights.bias[:, None])

    def logits(self, loaded: LoadedBlock, fold: Fold) -> Tensor:
        """[C, T]."""
        pieces = [fold.product.forward(tile) for tile in loaded.tiles()]
        logits_GKT = torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0]
        return self.layout.gather_logits(logits_GKT) + fold.bias_C1

    def values(self, logits_CT: Tensor, head_N: Tensor) -> list[Tensor]:
        """For each group, what its aggregator needs of each token, [P, V, T]."""
        logits_of_groups = logits_CT.split([_size(group.extent.columns) for group in self.groups])
        values = []
        for (aggregator, extent), own_CT in zip(self.groups, logits_of_groups, strict=True):
            probes = _size(extent.probes)
            head_PN = head_N[extent.head].view(probes, _size(extent.head) // probes)
            values.append(aggregator.values(own_CT.unflatten(0, (probes, -1)), head_PN))
        return values

    def measure(self, values: Sequence[Tensor], batches: Batches, measure: Measure) -> Iterator[Tensor]:
        """For each batch, `measure` of every probe, [P, E, ...]. All groups' values are padded in one call."""
        flat = [values_PVT.flatten(0, 1) for values_PVT in values]
        for batch, padded_NET in zip(batches.batches, batches.pad(torch.cat(flat)), strict=True):
            shares = padded_NET.split([len(values_NT) for values_NT in flat])
            measured = []
            for group, values_PVT, own_NET in zip(self.groups, values, shares, strict=True):
                measured.append(measure(group, own_NET.unflatten(0, values_PVT.shape[:2]), batch))
            yield torch.cat(measured)


def _size(extent: slice) -> int:
    return extent.stop - extent.start
