"""A probe's weights, and the two ways in which a bank lays many probes' columns out for one product.

Shapes: C columns of all probes, K columns of the product, S sites, Y layers, L = S * Y planes, F features of a plane,
T tokens. G is L where the planes are kept apart, and otherwise 1.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    weight: Tensor  # [C, L, F], or [C, S, F] for probes on one layer
    bias: Tensor  # [C]
    head: Tensor  # any further weights, flat

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weights":
        return Weights(function(self.weight), function(self.bias), function(self.head))

    @staticmethod
    def joined(parts: "Sequence[Weights]", device: torch.device) -> "Weights":
        return Weights(
            weight=torch.cat([part.weight for part in parts]).to(device),
            bias=torch.cat([part.bias for part in parts]).to(device),
            head=torch.cat([part.head for part in parts]).to(device),
        )


class AllLayers:
    """Every column reads every plane, so the probes' columns are the product's."""

    by_plane = False

    def spread_weights(self, weights_CLF: Tensor) -> Tensor:
        """[K, L, F]."""
        return weights_CLF

    def gather_weights(self, weights_KLF: Tensor) -> Tensor:
        return weights_KLF

    def spread_logits(self, logits_CT: Tensor) -> Tensor:
        """[G, K, T]."""
        return logits_CT[None]

    def gather_logits(self, logits_GKT: Tensor) -> Tensor:
        """Each column's sum over its planes, [C, T]."""
        return logits_GKT[0] if len(logits_GKT) == 1 else logits_GKT.sum(0)


class OwnLayer(AllLayers):
    """Every column reads one layer, so columns on different layers share a column of the product.

    A probe on each layer thus needs no more multiplications than one probe on all layers.
    """

    by_plane = True

    def __init__(self, layer_of_column: Sequence[int], layers: int, sites: int, device: torch.device) -> None:
        taken: Counter[int] = Counter()
        places = []
        for layer in layer_of_column:
            places.append(taken[layer])
            taken[layer] += 1
        self._layer_C = torch.tensor(layer_of_column, device=device)
        self._place_C = torch.tensor(places, device=device)
        self._columns = max(taken.values())
        self._layers = layers
        self._sites = sites

    def spread_weights(self, weights_CSF: Tensor) -> Tensor:
        weights_KSYF = weights_CSF.new_zeros(self._columns, self._sites, self._layers, weights_CSF.shape[2])
        weights_KSYF[self._place_C, :, self._layer_C] = weights_CSF
        return weights_KSYF.flatten(1, 2)

    def gather_weights(self, weights_KLF: Tensor) -> Tensor:
        return weights_KLF.unflatten(1, (self._sites, self._layers))[self._place_C, :, self._layer_C].contiguous()

    def spread_logits(self, logits_CT: Tensor) -> Tensor:
        logits_YKT = logits_CT.new_zeros(self._layers, self._columns, logits_CT.shape[1])
        logits_YKT[self._layer_C, self._place_C] = logits_CT
        return logits_YKT.expand(self._sites, -1, -1, -1).flatten(0, 1)

    def gather_logits(self, logits_GKT: Tensor) -> Tensor:
        logits_YKT = logits_GKT.unflatten(0, (self._sites, self._layers)).sum(0)
        return logits_YKT[self._layer_C, self._place_C]
