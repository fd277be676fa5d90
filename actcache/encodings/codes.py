"""How a frame's coordinates become codes, and back. Add an encoding to `ENCODINGS`.

Shapes: T tokens, L layers, H hidden, K coordinates, B stored width. In every encoding the coordinates are
`scale * unit * unpack(codes)`, so a linear probe can fold all but the codes and scales into its weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from actcache.encodings.frame import Frame


class Codes(NamedTuple):
    codes_TB: Tensor
    scales_T: Tensor  # not finite for a token that has a value which is not


@dataclass(frozen=True)
class Bfloat16:
    """The values themselves."""

    typical_ratio: float  # bf16 bytes over stored bytes, for `actcache plan`
    bits: int = 16
    unit: float = 1.0
    dtype: torch.dtype = torch.bfloat16

    def standardises(self, rank: int | None) -> bool:
        """At full width the codes are the raw activations, so that those of a bfloat16 model are kept exactly."""
        return rank is not None

    def quantise(self, coordinates_TK: Tensor) -> Codes:
        codes_TK = coordinates_TK.bfloat16()
        one_if_finite_T = codes_TK.abs().amax(-1).float() * 0 + 1
        return Codes(codes_TK, one_if_finite_T)

    def unpack(self, codes_TB: Tensor) -> Tensor:
        """[..., K] values that `unit` turns into the codes' own."""
        return codes_TB


@dataclass(frozen=True)
class Integer:
    """Coordinates quantised against the largest of their token and layer, so that nothing clips."""

    typical_ratio: float
    bits: int
    dtype: torch.dtype = torch.int8

    @property
    def unit(self) -> float:
        return 2.0 ** (self.bits - 8)

    def standardises(self, rank: int | None) -> bool:
        return True

    def quantise(self, coordinates_TK: Tensor) -> Codes:
        """It overwrites the coordinates, which are float32."""
        largest_code = 2 ** (self.bits - 1) - 1
        largest_T = torch.maximum(coordinates_TK.amax(-1), -coordinates_TK.amin(-1)).clamp_(min=1e-20)
        # Rounded up to bfloat16's precision, a scale compresses to under two bytes.
        scales_T = (largest_T * (1.004 / largest_code)).bfloat16().float()
        codes_TK = coordinates_TK.div_(scales_T[..., None]).round_().to(torch.int8)
        if self.bits == 8:
            return Codes(codes_TK, scales_T)
        low_TB, high_TB = codes_TK.chunk(2, -1)
        return Codes((low_TB & 15).add_(high_TB, alpha=16), scales_T)

    def unpack(self, codes_TB: Tensor) -> Tensor:
        if self.bits == 8:
            return codes_TB
        # Each nibble goes to the top of a byte, where its sign is right without a shift back.
        width = codes_TB.shape[-1]
        values_TK = codes_TB.new_empty(*codes_TB.shape[:-1], 2 * width)
        torch.mul(codes_TB, 16, out=values_TK[..., :width])
        torch.bitwise_and(codes_TB, -16, out=values_TK[..., width:])
        return values_TK


Encoding = Bfloat16 | Integer
ENCODINGS: dict[str, Encoding] = {
    "int8": Integer(typical_ratio=2.15, bits=8),
    "int4": Integer(typical_ratio=5.0, bits=4),
    "bf16": Bfloat16(typical_ratio=1.27),
}


class Encoder:
    """Turns the activations of one site into codes, layer by layer, on the frame's device."""

    def __init__(self, encoding: Encoding, frame: Frame) -> None:
        self.encoding = encoding
        self.frame = frame
        self._shift_LH = -frame.mean / frame.deviation
        self._factor_LH = 1 / frame.deviation
        if frame.rank is not None:
            self._shift_LH *= frame.signs
            self._factor_LH *= frame.signs

    def encode(self, index: int, acts_TH: Tensor) -> Codes:
        """`index` is the layer's place in the frame."""
        if not self.encoding.standardises(self.frame.rank):
            return self.encoding.quantise(acts_TH)
        dtype = acts_TH.dtype
        if acts_TH.is_cpu:  # a GPU converts as it reads; on a CPU, mixed types take a path that is many times slower
            acts_TH = acts_TH.float()
        standard_TH = torch.addcmul(self._shift_LH[index], acts_TH, self._factor_LH[index])
        if self.frame.rank is None:
            return self.encoding.quantise(standard_TH)
        # The product is in the model's own dtype, since float32 would cost a twentieth of the forward pass or more.
        coordinates_TK = standard_TH.to(dtype) @ self.frame.directions.to(dtype)
        return self.encoding.quantise(coordinates_TK.float())


def coordinates_of(encoding: Encoding, codes_TLB: Tensor, scales_TL: Tensor) -> Tensor:
    """Float32, [T, L, K]. The first two axes may come in either order."""
    return encoding.unpack(codes_TLB).float().mul_(scales_TL[..., None] * encoding.unit)
