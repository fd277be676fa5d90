"""The gradient of a bank's weights over the blocks of one update.

Autograd runs only from the logits on. The product's backward pass reads the codes again, so no activation is kept.
Shapes are those of bank.py.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from probes.bank.bank import Bank, Fold
from probes.bank.feed import Loaded, Tile
from probes.bank.weights import Weights

# Takes each group's values [P, V, T] for a block. Gives each probe's loss, summed over the block's exchanges.
Loss = Callable[[Sequence[Tensor]], Tensor]


class _StoreSums(NamedTuple):
    """Gradients with respect to one store's fold."""

    fold: Fold
    weights_KLW: Tensor
    bias_C: Tensor


class Gradient:
    """Each probe's loss is multiplied by its number in `factors_P`."""

    def __init__(self, bank: Bank, factors_P: Tensor) -> None:
        self.bank = bank
        self._factors_P = factors_P
        self._head_N = torch.zeros_like(bank.weights.head)
        self._sums: dict[str, _StoreSums] = {}

    def add(self, loaded: Loaded, loss: Loss) -> Tensor:
        """Add one block, and return its losses [P]."""
        sums = self._sums_for(loaded.block.location)
        logits_CT = self.bank.logits(loaded, sums.fold).requires_grad_()
        head_N = self.bank.weights.head.detach().requires_grad_()
        with torch.enable_grad():
            losses_P = loss(self.bank.values(logits_CT, head_N))
        of_logits_CT, of_head_N = torch.autograd.grad(
            losses_P, [logits_CT, head_N], grad_outputs=self._factors_P, materialize_grads=True
        )
        self._head_N += of_head_N
        sums.bias_C.add_(of_logits_CT.sum(1))
        of_logits_GKT = self.bank.layout.spread_logits(of_logits_CT)
        first = 0
        for tile in loaded.tiles():
            stop = first + len(tile.rows_T)
            self._multiply_back(tile, of_logits_GKT[..., first:stop], sums)
            first = stop
        return losses_P.detach()

    def write_to(self, total: Weights) -> None:
        """Fill tensors that are shaped like the bank's weights."""
        layout = self.bank.layout
        total.weight.zero_()
        total.bias.zero_()
        total.head.copy_(self._head_N)
        for location, sums in self._sums.items():
            of_shift_GK = layout.spread_logits(sums.bias_C[:, None])[..., 0]
            of_weights_KLF = self.bank.conversions[location].unfold(sums.weights_KLW, of_shift_GK)
            total.weight.add_(layout.gather_weights(of_weights_KLF))
            total.bias.add_(sums.bias_C)

    def _sums_for(self, location: str) -> _StoreSums:
        if location not in self._sums:
            fold = self.bank.fold(location)
            weights_KLW = fold.bias_C1.new_zeros(fold.product.weights_KLW.shape)
            self._sums[location] = _StoreSums(fold, weights_KLW, torch.zeros_like(self.bank.weights.bias))
        return self._sums[location]

    def _multiply_back(self, tile: Tile, of_logits_GKT: Tensor, sums: _StoreSums) -> None:
        product = sums.fold.product
        # Finding the tokens that a sparse gradient touches would make a GPU's host wait, which costs more than zeros.
        if not tile.rows_T.is_cpu or product.by_plane:
            product.backward(tile, of_logits_GKT, sums.weights_KLW)
            return
        is_sparse = [aggregator.sparse for aggregator in self.bank.aggregators]
        for extent in self.bank.extents(is_sparse):
            own_GKT = of_logits_GKT[:, extent.columns]
            if is_sparse[extent.probes.start]:
                touched_T = own_GKT[0].ne(0).any(0).nonzero()[:, 0]
                product.backward(tile.take(touched_T), own_GKT[..., touched_T], sums.weights_KLW[extent.columns])
            else:
                product.backward(tile, own_GKT, sums.weights_KLW[extent.columns])
