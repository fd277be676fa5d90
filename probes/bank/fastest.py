"""Choosing the fastest product for a device and an encoding."""

from functools import cache
from importlib.util import find_spec
from typing import ClassVar

import torch
from torch import Tensor

from actcache.encodings import Encoding
from actcache.support import cpu_supports, log
from probes.bank.feed import Tile
from probes.bank.products import IntegerProduct, Product


class KernelProduct(Product):
    """Triton's kernels, or the plain product once they have failed.

    Triton compiles on first use, and needs a C compiler and Python's headers that many machines lack.
    """

    has_failed: ClassVar[bool] = False

    def __init__(self, weights_KLW: Tensor, encoding: Encoding, by_plane: bool = False) -> None:
        super().__init__(weights_KLW, encoding, by_plane)
        self._fused: Product | None = None

    def forward(self, tile: Tile) -> Tensor:
        if not self.has_failed:
            try:
                return self._kernels().forward(tile)
            except Exception as error:  # Triton passes on whatever its compilers raise
                self._give_up(error)
        return super().forward(tile)

    def backward(self, tile: Tile, gradients_GKT: Tensor, total_KLW: Tensor) -> None:
        if not self.has_failed:
            try:
                return self._kernels().backward(tile, gradients_GKT, total_KLW)
            except Exception as error:
                self._give_up(error)
        return super().backward(tile, gradients_GKT, total_KLW)

    def _kernels(self) -> Product:
        from probes.bank.kernels import FusedProduct

        self._fused = self._fused or FusedProduct(self.weights_KLW, self.encoding, self.by_plane)
        return self._fused

    @staticmethod
    def _give_up(error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        KernelProduct.has_failed = True
        reason = str(error).strip().partition("\n")[0]
        log.warning(
            f"Triton cannot compile its kernels here ({reason}), so the slower plain product is used. "
            "Installing a C compiler and Python's headers usually mends that."
        )


@cache
def fastest_product(encoding: Encoding, device: torch.device) -> type[Product]:
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) and find_spec("triton"):
        return KernelProduct
    if device.type == "cpu" and encoding.dtype == torch.int8 and cpu_supports("avx512_vnni"):
        return IntegerProduct
    return Product
