"""Several probes as one matrix. Shapes: R rows, T tokens, S sites, L layers, H hidden, C columns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from actcache import UserError
from actcache.settings import SITES
from probes.core.features import check_model
from probes.core.probe import Probe

NOT_FINITE = "A probe's score is not finite, so nothing more can pass. Check the model's activations."


class Projection:
    """The columns of several probes of one model as one matrix, over all the sites and layers that they read."""

    def __init__(self, probes: Sequence[Probe], device: torch.device | str = "cpu") -> None:
        for probe in probes:
            check_model(probe.model, probes[0].model, f"The probe {probe.name}")
        self.probes = probes
        self.widths = [len(probe.bias) for probe in probes]
        self.sites = [site for site in SITES if any(site in probe.features.sites for probe in probes)]
        self.layers = sorted({layer for probe in probes for layer in probe.features.layers})
        self.weight_CSLH = torch.cat([self._spread(probe) for probe in probes]).to(device)
        self.bias_C = torch.cat([probe.bias for probe in probes])

    def _spread(self, probe: Probe) -> Tensor:
        """One probe's weights, with zeros for the sites and layers that it does not read."""
        columns, _, hidden = probe.weight.shape
        weight_CSLH = torch.zeros(columns, len(self.sites), len(self.layers), hidden)
        for plane, (site, layer) in enumerate(probe.features.planes):
            weight_CSLH[:, self.sites.index(site), self.layers.index(layer)] = probe.weight[:, plane]
        return weight_CSLH

    def __call__(self, features: Tensor) -> Tensor:
        """[..., S * L * H] to [..., C], before the bias."""
        return torch.nn.functional.linear(features.to(self.weight_CSLH), self.weight_CSLH.flatten(1))

    def logits(self, projected: Tensor) -> list[Tensor]:
        """Each probe's own columns of [..., C], with the bias, on the CPU."""
        return list((projected.cpu() + self.bias_C).split(self.widths, -1))

    def values(self, projected_RTC: Tensor) -> list[Tensor]:
        """Each probe's token values [1, V, R, T], on the CPU, where so few numbers cost least."""
        values = []
        for probe, logits_RTC in zip(self.probes, self.logits(projected_RTC), strict=True):
            if not logits_RTC.isfinite().all():
                raise UserError(NOT_FINITE)
            logits_1CN = logits_RTC.flatten(0, 1).T[None]
            values_1VN = probe.aggregator.values(logits_1CN, probe.head[None])
            values.append(values_1VN.unflatten(2, logits_RTC.shape[:2]))
        return values
