"""How activations become codes, and back. Add an encoding to `ENCODINGS`.

Shapes: T tokens, L layers, H hidden, B stored width. Every encoding decodes as
`offset + gain * scale * unpack(codes)`, so a linear probe can fold all but the codes into its weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Statistics(NamedTuple):
    """Each feature's mean and deviation, [L, H]."""

    mean: Tensor
    deviation: Tensor


@dataclass(frozen=True)
class Bfloat16:
    """The values themselves."""

    typical_ratio: float  # bf16 bytes over stored bytes, for `actcache plan`
    bits: int = 16
    unit: float = 1.0
    dtype: torch.dtype = torch.bfloat16

    def affine(self, statistics: Statistics) -> tuple[Tensor, Tensor]:
        """The offset and gain of each feature."""
        return torch.zeros_like(statistics.mean), torch.ones_like(statistics.mean)

    def encode(self, acts_TH: Tensor, shift_H: Tensor, factor_H: Tensor) -> tuple[Tensor, Tensor]:
        """Codes [T, B] and scales [T]. A token with a non-finite value gets a non-finite scale."""
        codes_TH = acts_TH.bfloat16()
        return codes_TH, codes_TH.abs().amax(-1).float() * 0 + 1

    def unpack(self, codes_TB: Tensor) -> Tensor:
        """[..., H] values that `unit` turns into the codes' own."""
        return codes_TB


@dataclass(frozen=True)
class Integer:
    """Standardised features, quantised against the largest of their token and layer, so that nothing clips."""

    typical_ratio: float
    bits: int
    dtype: torch.dtype = torch.int8

    @property
    def unit(self) -> float:
        return 2.0 ** (self.bits - 8)

    def affine(self, statistics: Statistics) -> tuple[Tensor, Tensor]:
        return statistics

    def encode(self, acts_TH: Tensor, shift_H: Tensor, factor_H: Tensor) -> tuple[Tensor, Tensor]:
        # A GPU converts as it reads. On a CPU, mixed types take a path that is many times slower.
        standard_TH = torch.addcmul(shift_H, acts_TH.float() if acts_TH.is_cpu else acts_TH, factor_H)
        largest_T = torch.maximum(standard_TH.amax(-1), -standard_TH.amin(-1)).clamp_(min=1e-20)
        # Rounded up to bfloat16's precision, a scale compresses to under two bytes.
        scales_T = (largest_T * (1.004 / (2 ** (self.bits - 1) - 1))).bfloat16().float()
        codes_TH = standard_TH.div_(scales_T[..., None]).round_().to(torch.int8)
        if self.bits == 8:
            return codes_TH, scales_T
        low_TB, high_TB = codes_TH.chunk(2, -1)
        return (low_TB & 15).add_(high_TB, alpha=16), scales_T

    def unpack(self, codes_TB: Tensor) -> Tensor:
        if self.bits == 8:
            return codes_TB
        # Each nibble goes to the top of a byte, where its sign is right without a shift back.
        width = codes_TB.shape[-1]
        values_TH = codes_TB.new_empty(*codes_TB.shape[:-1], 2 * width)
        torch.mul(codes_TB, 16, out=values_TH[..., :width])
        torch.bitwise_and(codes_TB, -16, out=values_TH[..., width:])
        return values_TH


Encoding = Bfloat16 | Integer
ENCODINGS: dict[str, Encoding] = {"int8": Integer(2.15, 8), "int4": Integer(5.0, 4), "bf16": Bfloat16(1.27)}


def decode(encoding: Encoding, codes_TLB: Tensor, scales_TL: Tensor, statistics: Statistics) -> Tensor:
    offset_LH, gain_LH = encoding.affine(statistics)
    values_TLH = encoding.unpack(codes_TLB).float()
    return values_TLH.mul_(scales_TL[..., None] * encoding.unit).mul_(gain_LH).add_(offset_LH)
