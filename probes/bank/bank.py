"""Probes side by side as the columns of one matrix, so that they share each read and each product.

Shapes: C columns, L planes, H hidden, P probes, V values of a token, E exchanges, T tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache import Store
from actcache.encodings import Statistics
from actcache.support import cut_batches
from probes.aggregators import Aggregator, Padding
from probes.bank.fastest import fastest_product
from probes.bank.feed import Feed, to_device
from probes.bank.products import Product
from probes.bank.schedule import Block, Dataset

# Padded tokens that cost as much as aggregating one more batch.
BATCH_OVERHEAD = {"cpu": 4096, "cuda": 1 << 20, "mps": 1 << 16}
MEASURE_EXCHANGES = 1024


class Weights(NamedTuple):
    weight: Tensor  # [C, L, H]
    bias: Tensor  # [C]
    head: Tensor


class Group(NamedTuple):
    """Neighbouring probes with one aggregator, which handles them in one call."""

    aggregator: Aggregator
    probes: slice
    columns: slice
    head: slice


class Batch(NamedTuple):
    """Exchanges of like length."""

    rows: np.ndarray
    tokens: slice  # of the block
    padding: Padding
    places_T: Tensor  # of each token in the flattened [E, T]

    def pad(self, values_PVT: Tensor) -> Tensor:
        shape = len(self.rows), len(self.padding.positions_T)
        padded = values_PVT.new_zeros(*values_PVT.shape[:2], shape[0] * shape[1])
        return padded.index_copy_(2, self.places_T, values_PVT[..., self.tokens]).unflatten(2, shape)


class Fold(NamedTuple):
    """The weights as they apply to one store's codes: features = offset + gain * scale * code."""

    product: Product
    bias_C: Tensor


# Takes a group, its padded values and their padding. Gives [P, E, ...].
Measure = Callable[[Group, Tensor, Padding], Tensor]


class Bank:
    """`scaling` standardises activations into the features that the weights apply to; None leaves them raw."""

    def __init__(
        self,
        aggregators: Sequence[Aggregator],
        weights: Sequence[Weights],
        feed: Feed,
        scaling: Statistics | None = None,
    ) -> None:
        self.feed, self.device, self.size = feed, feed.device, len(aggregators)
        self.weights = Weights(*(torch.cat(tensors).to(self.device) for tensors in zip(*weights, strict=True)))
        self.scaling = scaling
        self._column_ends = np.cumsum([0, *(len(probe.bias) for probe in weights)]).tolist()
        self._head_ends = np.cumsum([0, *(len(probe.head) for probe in weights)]).tolist()
        self.groups, first = list[Group](), 0
        for aggregator, members in groupby(aggregators):
            probes = slice(first, first := first + len(list(members)))
            self.groups.append(Group(aggregator, probes, *self._extent(probes)))
        self._affines: dict[str, tuple[Tensor, Tensor]] = {}

    def _extent(self, probes: slice) -> tuple[slice, slice]:
        columns, head = (slice(ends[probes.start], ends[probes.stop]) for ends in (self._column_ends, self._head_ends))
        return columns, head

    def views(self, whole: Weights) -> list[Weights]:
        """Each probe's share of tensors shaped like the bank's weights."""
        extents = (self._extent(slice(probe, probe + 1)) for probe in range(self.size))
        return [Weights(whole.weight[columns], whole.bias[columns], whole.head[head]) for columns, head in extents]

    def _affine(self, store: Store) -> tuple[Tensor, Tensor]:
        if (location := store.files.location) not in self._affines:
            offset_LH, gain_LH = self.feed.features.affine(store)
            if self.scaling:
                offset_LH, gain_LH = (
                    (offset_LH - self.scaling.mean) / self.scaling.deviation,
                    gain_LH / self.scaling.deviation,
                )
            self._affines[location] = offset_LH.to(self.device), (gain_LH * store.encoding.unit).to(self.device)
        return self._affines[location]

    def _folds(self, blocks: Sequence[Block]) -> dict[str, Fold]:
        folds, (weight_CLH, bias_C, _) = {}, self.weights
        for location, store in {block.store.files.location: block.store for block in blocks}.items():
            offset_LH, gain_LH = self._affine(store)
            product = fastest_product(store.encoding, self.device)(weight_CLH * gain_LH, store.encoding)
            folds[location] = Fold(product, bias_C + (weight_CLH * offset_LH).sum(2).sum(1))
        return folds

    def _logits(self, block: Block, positions: np.ndarray, fold: Fold) -> Tensor:
        pieces = [fold.product.forward(tile) for _, tile in self.feed.tiles(block, positions)]
        return (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]).add_(fold.bias_C[:, None])

    def _batches(self, dataset: Dataset, block: Block, step: int | None = None) -> list[Batch]:
        batches, first = [], 0
        for run in cut_batches(dataset.lengths[block.rows], 1 << 30, BATCH_OVERHEAD[self.device.type]):
            lengths = dataset.lengths[block.rows[run]]
            places = np.flatnonzero(np.arange(lengths[0]) < lengths[:, None])
            keys_E = None if step is None else to_device(step * len(dataset) + block.rows[run], self.device)
            padding = Padding.of(to_device(lengths, self.device), int(lengths[0]), keys_E)
            tokens = slice(first, first := first + len(places))
            batches.append(Batch(block.rows[run], tokens, padding, to_device(places, self.device)))
        return batches

    @staticmethod
    def _values(group: Group, logits_CT: Tensor, head_N: Tensor) -> Tensor:
        probes = group.probes.stop - group.probes.start
        return group.aggregator.values(logits_CT.unflatten(0, (probes, -1)), head_N.view(probes, len(head_N) // probes))

    def gradients(self, dataset: Dataset, blocks: Sequence[Block], step: int) -> tuple[Weights, Tensor]:
        """The gradient of each probe's loss, summed over the blocks' exchanges, and that sum [P]."""
        total = Weights(*map(torch.zeros_like, self.weights))
        losses_P, folds = self.weights.bias.new_zeros(self.size), self._folds(blocks)
        sums = {location: (torch.zeros_like(total.weight), torch.zeros_like(total.bias)) for location in folds}
        for block in blocks:
            fold, positions = folds[location := block.store.files.location], dataset.positions(block)
            batches, logits_CT = self._batches(dataset, block, step), self._logits(block, positions, fold)
            gradients_CT = self._differentiate(dataset, batches, logits_CT, total.head, losses_P)
            codes_CLH, bias_C = sums[location]
            bias_C += gradients_CT.sum(1)
            for tokens, tile in self.feed.tiles(block, positions):
                for columns, sparse in self._column_runs():
                    some_CT, touched = gradients_CT[columns, tokens], tile
                    if sparse:
                        needed_T = some_CT.ne(0).any(0).nonzero()[:, 0]
                        some_CT, touched = some_CT[:, needed_T], tile.take(needed_T)
                    fold.product.backward(touched, some_CT, codes_CLH[columns])
        for location, (codes_CLH, bias_C) in sums.items():
            offset_LH, gain_LH = self._affines[location]
            total.weight.addcmul_(codes_CLH, gain_LH).addcmul_(bias_C[:, None, None], offset_LH)
            total.bias.add_(bias_C)
        return total, losses_P

    def _column_runs(self) -> Iterator[tuple[slice, bool]]:
        # Finding the touched tokens would make a GPU's host wait, which costs more than multiplying zeros.
        for sparse, run in groupby(self.groups, lambda group: group.aggregator.sparse and self.device.type == "cpu"):
            groups = list(run)
            yield slice(groups[0].columns.start, groups[-1].columns.stop), sparse

    @torch.enable_grad()
    def _differentiate(
        self, dataset: Dataset, batches: list[Batch], logits_CT: Tensor, head_total_N: Tensor, losses_P: Tensor
    ) -> Tensor:
        """Replaces the logits with the gradient of the loss with respect to them."""
        labels = [to_device(dataset.labels[batch.rows].astype(np.float32), self.device) for batch in batches]
        for group in self.groups:
            inputs = [
                tensor.detach().requires_grad_() for tensor in (logits_CT[group.columns], self.weights.head[group.head])
            ]
            values_PVT = self._values(group, *inputs)
            losses = [
                group.aggregator.loss(batch.pad(values_PVT), batch.padding, labels_E)
                for batch, labels_E in zip(batches, labels, strict=True)
            ]
            loss_P = torch.cat(losses, 1).sum(1)
            gradients_CT, head_N = torch.autograd.grad(loss_P.sum(), inputs, materialize_grads=True)
            logits_CT[group.columns] = gradients_CT
            head_total_N[group.head] += head_N
            losses_P[group.probes] += loss_P.detach()
        return logits_CT

    def measure(
        self, dataset: Dataset, measure: Measure, advance: Callable[[int], object] = int
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """One pass in the stores' order: batches of rows, each with `measure` of every probe, [P, E, ...]."""
        blocks = [block for step in self.feed.begin(dataset, MEASURE_EXCHANGES) for block in step.blocks]
        folds = self._folds(blocks)
        for block in blocks:
            logits_CT = self._logits(block, dataset.positions(block), folds[block.store.files.location])
            values = [
                self._values(group, logits_CT[group.columns], self.weights.head[group.head]) for group in self.groups
            ]
            for batch in self._batches(dataset, block):
                pairs = zip(self.groups, values, strict=True)
                yield (
                    batch.rows,
                    torch.cat([measure(group, batch.pad(ragged), batch.padding) for group, ragged in pairs]),
                )
            advance(logits_CT.shape[1])

    def table(self, dataset: Dataset, measure: Measure, *shape: int, advance: Callable[[int], object] = int) -> Tensor:
        """`measure` of the whole dataset, [P, exchanges, *shape], with zeros for the rows of other ranks."""
        table = self.weights.bias.new_zeros(self.size, len(dataset), *shape)
        for rows, measured in self.measure(dataset, measure, advance):
            table.index_copy_(1, to_device(rows, self.device), measured)
        return table
