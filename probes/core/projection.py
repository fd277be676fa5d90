"""Several probes as one matrix. Shapes: R rows, T tokens, S sites, L layers, H hidden, C columns."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from actcache import UserError
from actcache.settings import SITES
from probes.core.features import check_model
from probes.core.probe import Probe


class Projection:
    """The columns of several probes of one model as one matrix, over all the sites and layers that they read."""

    def __init__(self, probes: Sequence[Probe], device: torch.device | str = "cpu") -> None:
        for probe in probes:
            check_model(probe.model, probes[0].model, f"The probe {probe.name}")
        self.probes, self.widths = probes, [len(probe.bias) for probe in probes]
        self.sites = [site for site in SITES if any(site in probe.features.sites for probe in probes)]
        self.layers = sorted({layer for probe in probes for layer in probe.features.layers})
        weight_CSLH = torch.zeros(sum(self.widths), len(self.sites), len(self.layers), probes[0].weight.shape[2])
        for probe, own_CSLH in zip(probes, weight_CSLH.split(self.widths), strict=True):
            for (site, layer), weight_CH in zip(probe.features.planes, probe.weight.unbind(1), strict=True):
                own_CSLH[:, self.sites.index(site), self.layers.index(layer)] = weight_CH
        self.weight_CSLH, self.bias_C = weight_CSLH.to(device), torch.cat([probe.bias for probe in probes])

    def __call__(self, features: Tensor) -> Tensor:
        """[..., S * L * H] to [..., C], before the bias."""
        return torch.nn.functional.linear(features.to(self.weight_CSLH), self.weight_CSLH.flatten(1))

    def values(self, projected_RTC: Tensor) -> list[Tensor]:
        """Each probe's token values [1, V, R, T], on the CPU, where so few numbers cost least."""
        rows, tokens, _ = projected_RTC.shape
        logits_CT = (projected_RTC.cpu() + self.bias_C).flatten(0, 1).T
        if not math.isfinite(logits_CT.sum()):
            raise UserError("A probe's score is not finite, so nothing more can pass. Check the model's activations.")
        return [
            probe.aggregator.values(own_CT[None], probe.head[None]).unflatten(2, (rows, tokens))
            for probe, own_CT in zip(self.probes, logits_CT.split(self.widths), strict=True)
        ]
