"""Probes side by side as the columns of one matrix, so that they share each read and each product.

Shapes: C columns of all probes, K columns of the product, L planes, W values of a plane in the store, P probes,
V values of a token, E exchanges, T tokens. G is L for probes on one layer each, and otherwise 1.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from probes.aggregators import Aggregator
from probes.bank.batches import Batch, Batches
from probes.bank.conversion import Conversion
from probes.bank.fastest import fastest_product
from probes.bank.feed import Feed, Loaded
from probes.bank.products import Product
from probes.bank.space import Space
from probes.bank.weights import AllLayers, OwnLayer, Weights


class Entry(NamedTuple):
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


def conversions_for(space: Space, feed: Feed) -> dict[str, Conversion]:
    """For each of the feed's stores, the map from unpacked codes times their scales to the space."""
    conversions = {}
    for location, coding in feed.codings.items():
        conversion = space.conversion(coding.frame, feed.device)
        conversions[location] = conversion._replace(gain=conversion.gain * coding.encoding.unit)
    return conversions


class Bank:
    """Either all its probes read all layers, or each reads one. Probes with equal aggregators should be neighbours."""

    def __init__(
        self, entries: Sequence[Entry], space: Space, feed: Feed, conversions: Mapping[str, Conversion]
    ) -> None:
        self.feed = feed
        self.conversions = conversions
        self.weights = Weights.joined([entry.weights for entry in entries], feed.device)
        self.needs_roles = any(entry.aggregator.needs_roles for entry in entries)
        self._column_ends = [0, *accumulate(len(entry.weights.bias) for entry in entries)]
        self._head_ends = [0, *accumulate(len(entry.weights.head) for entry in entries)]
        self.aggregators = [entry.aggregator for entry in entries]
        self.groups = [Group(entries[run.probes.start].aggregator, run) for run in self.extents(self.aggregators)]
        self.layout = AllLayers()
        if entries[0].layer is not None:
            features = space.features
            layers = [features.layers.index(entry.layer) for entry in entries for _ in range(len(entry.weights.bias))]
            self.layout = OwnLayer(layers, len(features.layers), len(features.sites), feed.device)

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
        encoding = self.feed.codings[location].encoding
        weights_KLF = self.layout.spread_weights(self.weights.weight)
        product_type = fastest_product(encoding, self.feed.device)
        product = product_type(conversion.fold(weights_KLF), encoding, self.layout.by_plane)
        shift_C1 = self.layout.gather_logits(conversion.shift(weights_KLF)[..., None])
        return Fold(product, shift_C1 + self.weights.bias[:, None])

    def logits(self, loaded: Loaded, fold: Fold) -> Tensor:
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
