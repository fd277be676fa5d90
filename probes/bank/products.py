"""The two matrix products that touch every code. Shapes: C columns, L planes, H hidden, T tokens.

With x[t, l] = scale[l, t] * unpack(codes)[t, l], `forward` gives weights · x and `backward` adds gradients · x.
"""

import torch
from torch import Tensor
from torch.nn import functional

from actcache.encodings import Encoding
from probes.bank.feed import Tile

TILE_TOKENS = 4096  # one plane of these stays in a CPU's cache between unpacking and multiplying


def _slices(tile: Tile) -> list[slice]:
    return [slice(first, first + TILE_TOKENS) for first in range(0, len(tile.rows_T), TILE_TOKENS)]


class Product:
    """The plain way, in float32, for any device and encoding."""

    def __init__(self, weights_CLH: Tensor, encoding: Encoding) -> None:
        self.weights_CLH, self.encoding = weights_CLH, encoding

    def forward(self, tile: Tile) -> Tensor:
        return torch.cat([self._forward(tile.take(tokens)) for tokens in _slices(tile)], 1)

    def backward(self, tile: Tile, gradients_CT: Tensor, total_CLH: Tensor) -> None:
        for tokens in _slices(tile):
            self._backward(tile.take(tokens), gradients_CT[:, tokens], total_CLH)

    def _forward(self, tile: Tile) -> Tensor:
        # With tokens as rows, BLAS is up to 1.7 times as fast.
        logits_TC = tile.scales_LT.new_zeros(len(tile.rows_T), len(self.weights_CLH))
        for plane, scales_T in enumerate(tile.scales_LT):
            codes_TH = self.encoding.unpack(tile.plane(plane)).float()
            logits_TC.addcmul_(codes_TH @ self.weights_CLH[:, plane].T, scales_T[:, None])
        return logits_TC.T

    def _backward(self, tile: Tile, gradients_CT: Tensor, total_CLH: Tensor) -> None:
        # Softmax tails are denormal, which a CPU multiplies a hundred times slower.
        gradients_CT = functional.hardshrink(gradients_CT, 1e-30)
        for plane, scales_T in enumerate(tile.scales_LT):
            total_CLH[:, plane].addmm_(gradients_CT * scales_T, self.encoding.unpack(tile.plane(plane)).float())


_LARGEST = 127 * 256


def _digits(scaled_LCN: Tensor) -> Tensor:
    """Numbers within ±`_LARGEST`, rounded and written as two signed base-256 digits: [L, 2C, N], high ones first."""
    planes, columns, width = scaled_LCN.shape
    whole_LCN = scaled_LCN.round_().to(torch.int16)
    digits = whole_LCN.new_empty(planes, 2, columns, width, dtype=torch.int8)
    digits[:, 1] = whole_LCN  # wraps round to the low byte
    digits[:, 0] = whole_LCN.add_(128).bitwise_right_shift_(8)
    return digits.flatten(1, 2)


class IntegerProduct(Product):
    """On the codes as they are, with the CPU's int8 instructions. The other operand keeps 16 bits."""

    def __init__(self, weights_CLH: Tensor, encoding: Encoding) -> None:
        super().__init__(weights_CLH, encoding)
        self.step_C1 = weights_CLH.flatten(1).abs().amax(1, keepdim=True).clamp(min=1e-25) / _LARGEST
        self.digits_LDH = _digits((weights_CLH / self.step_C1[..., None]).transpose(0, 1))

    @staticmethod
    def _padded(tile: Tile) -> Tile:
        """oneDNN compiles a kernel for each new shape, so there should be few."""
        extra = (0, -len(tile.rows_T) % 128)
        rows_T = torch.cat([tile.rows_T, tile.rows_T[-1:].expand(extra[1])])
        return Tile(tile.codes_NB, rows_T, tile.stride, functional.pad(tile.scales_LT, extra))

    def _forward(self, tile: Tile) -> Tensor:
        tokens, tile = len(tile.rows_T), self._padded(tile)
        sums_DT = torch.zeros(self.digits_LDH.shape[1], len(tile.rows_T))
        for plane, scales_T in enumerate(tile.scales_LT):
            sums_DT.addcmul_(torch._int_mm(self.digits_LDH[plane], self.encoding.unpack(tile.plane(plane)).T), scales_T)
        high_CT, low_CT = sums_DT[:, :tokens].chunk(2)
        return low_CT.add(high_CT, alpha=256).mul_(self.step_C1)

    def _backward(self, tile: Tile, gradients_CT: Tensor, total_CLH: Tensor) -> None:
        tile = self._padded(tile)
        gradients_CT = functional.pad(
            functional.hardshrink(gradients_CT, 1e-30), (0, len(tile.rows_T) - gradients_CT.shape[1])
        )
        step_C1 = (gradients_CT.abs() * tile.scales_LT.amax(0)).amax(1, keepdim=True).clamp(min=1e-30) / _LARGEST
        digits_LDT = _digits(gradients_CT / step_C1 * tile.scales_LT[:, None])
        sums_LDH = torch.empty(*digits_LDT.shape[:2], total_CLH.shape[2], dtype=torch.int32)
        for plane, digits_DT in enumerate(digits_LDT):
            torch._int_mm(digits_DT, self.encoding.unpack(tile.plane(plane)), out=sums_LDH[plane])
        high_LCH, low_LCH = sums_LDH.float().chunk(2, 1)
        total_CLH.transpose(0, 1).addcmul_(low_LCH.add_(high_LCH, alpha=256), step_C1)
