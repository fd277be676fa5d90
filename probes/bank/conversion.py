"""The affine map from a store's values to the features that a bank's weights apply to.

No code is ever converted for training: the map is folded into the weights instead.
Shapes: K columns, L planes, T tokens, H hidden, W values of a plane in the store, F features of a plane.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from actcache.encodings import Frame


class Scaling(NamedTuple):
    """Each feature's mean and deviation, [L, F]."""

    mean: Tensor
    deviation: Tensor


class Conversion(NamedTuple):
    """features = offset + gain · values, plane by plane."""

    offset_LF: Tensor
    gain: Tensor  # [L, F] where each value is one feature; otherwise a matrix [L, F, W]

    @staticmethod
    def between(stored: Frame, target: Frame | None, device: torch.device) -> "Conversion":
        """From coordinates in `stored` to those in `target`, or to raw activations if there is none."""
        if target is not None and target.equals(stored):
            ones_LF = torch.ones(len(target.mean), target.size, device=device)
            return Conversion(torch.zeros_like(ones_LF), ones_LF)
        stored = stored.to(device)
        gain = stored.deviation if stored.basis is None else stored.deviation[..., None] * stored.basis
        conversion = Conversion(stored.mean, gain)
        if target is None:
            return conversion
        target = target.to(device)
        conversion = conversion.standardised(Scaling(target.mean, target.deviation))
        basis_LHF = target.basis
        return conversion if basis_LHF is None else conversion._onto(basis_LHF)

    @property
    def is_diagonal(self) -> bool:
        return self.gain.ndim == 2

    def standardised(self, scaling: Scaling) -> "Conversion":
        mean_LF = scaling.mean.to(self.gain.device)
        deviation_LF = scaling.deviation.to(self.gain.device)
        divisor = deviation_LF if self.is_diagonal else deviation_LF[..., None]
        return Conversion((self.offset_LF - mean_LF) / deviation_LF, self.gain / divisor)

    def _onto(self, basis_LHF: Tensor) -> "Conversion":
        basis_LFH = basis_LHF.transpose(1, 2)
        gain_LFW = basis_LFH * self.gain[:, None] if self.is_diagonal else basis_LFH @ self.gain
        offset_L1F = self.offset_LF[:, None] @ basis_LHF
        return Conversion(offset_L1F[:, 0], gain_LFW)

    def features(self, values_LTW: Tensor) -> Tensor:
        """[L, T, F]."""
        if self.is_diagonal:
            return torch.addcmul(self.offset_LF[:, None], values_LTW, self.gain[:, None])
        return torch.baddbmm(self.offset_LF[:, None], values_LTW, self.gain.transpose(1, 2))

    def fold(self, weights_KLF: Tensor) -> Tensor:
        """The weights [K, L, W] on values that give the same logits, but for `shift`."""
        if self.is_diagonal:
            return weights_KLF * self.gain
        return torch.einsum("klf,lfw->klw", weights_KLF, self.gain)

    def shift(self, weights_KLF: Tensor) -> Tensor:
        """What the offset adds to the logits in each plane, [L, K]."""
        return (weights_KLF * self.offset_LF).sum(2).T

    def unfold(self, of_folded_KLW: Tensor, of_shift_LK: Tensor) -> Tensor:
        """The gradient [K, L, F] of the weights, from the gradients of what `fold` and `shift` gave."""
        if self.is_diagonal:
            gradient_KLF = of_folded_KLW * self.gain
        else:
            gradient_KLF = torch.einsum("klw,lfw->klf", of_folded_KLW, self.gain).contiguous()
        return gradient_KLF.addcmul_(of_shift_LK.T[..., None], self.offset_LF)
