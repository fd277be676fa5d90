"""Choosing the fastest product for a device and an encoding."""

from importlib.util import find_spec

import torch

from actcache.encodings import Encoding
from actcache.support import cpu_supports
from probes.bank.products import IntegerProduct, Product


def fastest_product(encoding: Encoding, device: torch.device) -> type[Product]:
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) and find_spec("triton"):
        from probes.bank.kernels import FusedProduct

        return FusedProduct
    if device.type == "cpu" and encoding.dtype == torch.int8 and cpu_supports("avx512_vnni"):
        return IntegerProduct
    return Product
