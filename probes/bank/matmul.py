"""The two matrix products that touch every code.

With x[t, l] = scale[l, t] * unpack(codes)[t, l], `forward` gives weights · x and `backward` adds gradients · x.
Shapes: K columns, L planes, W values of a plane, T tokens. G is L where the planes are kept apart, and otherwise 1.
"""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from actcache.encodings import Encoding
from actcache.support import cpu_supports, log
from probes.bank.loader import Tile

# Values in a temporary tensor: for each of a CPU's threads what its cache holds, and on a GPU enough for a launch.
PIECE_VALUES = {"cpu": 1 << 20, "cuda": 1 << 26, "mps": 1 << 24}
DENORMAL = 1e-30  # the tails of a softmax are smaller, and a CPU multiplies those a hundred times more slowly


class Subtile(NamedTuple):
    planes: slice
    tokens: slice
    tile: Tile


def _plane_slices(tile: Tile, values_of_a_token: int) -> list[slice]:
    threads = torch.get_num_threads() if tile.rows_T.is_cpu else 1
    step = max(1, threads * PIECE_VALUES[tile.rows_T.device.type] // (len(tile.rows_T) * values_of_a_token))
    return [slice(first, first + step) for first in range(0, len(tile.scales_LT), step)]


class Product:
    """The plain way, in float32, for any device and encoding.

    With `by_plane`, each plane has its own logits and its own gradients, as if the matrix were block-diagonal.
    """

    piece_tokens: ClassVar[int] = 2048

    def __init__(self, weights_KLW: Tensor, encoding: Encoding, by_plane: bool = False) -> None:
        self.weights_KLW = weights_KLW
        self.encoding = encoding
        self.by_plane = by_plane

    def forward(self, tile: Tile) -> Tensor:
        """Logits [G, K, T]."""
        columns, planes, _ = self.weights_KLW.shape
        logits_GKT = tile.scales_LT.new_zeros(planes if self.by_plane else 1, columns, len(tile.rows_T))
        for piece in self.pieces(tile):
            logits_GKT[self._groups(piece), :, piece.tokens].add_(self.forward_piece(piece))
        return logits_GKT

    def backward(self, tile: Tile, gradients_GKT: Tensor, total_KLW: Tensor) -> None:
        """Add the gradient of the weights to `total_KLW`. The two may have fewer columns than the weights."""
        for piece in self.pieces(tile):
            own_GKT = gradients_GKT[self._groups(piece), :, piece.tokens]
            total_KLW[:, piece.planes].add_(self.backward_piece(piece, own_GKT))

    def pieces(self, tile: Tile) -> Iterator[Subtile]:
        for first in range(0, len(tile.rows_T), self.piece_tokens):
            tokens = slice(first, first + self.piece_tokens)
            taken = tile.take(tokens)
            for planes in _plane_slices(taken, self.values_of_a_token()):
                yield Subtile(planes, tokens, taken.of_planes(planes))

    def values_of_a_token(self) -> int:
        """In one plane of the largest tensor that a piece makes."""
        columns, _, width = self.weights_KLW.shape
        return max(columns, width)

    def forward_piece(self, piece: Subtile) -> Tensor:
        """[G, K, T]."""
        values_LTW = self.encoding.unpack(piece.tile.codes()).float()
        # With tokens as rows, BLAS is up to 1.7 times as fast.
        logits_LTK = values_LTW @ self.weights_KLW[:, piece.planes].permute(1, 2, 0)
        logits_LTK *= piece.tile.scales_LT[..., None]
        return self.summed(logits_LTK).transpose(1, 2)

    def backward_piece(self, piece: Subtile, gradients_GKT: Tensor) -> Tensor:
        """[K, L, W]."""
        values_LTW = self.encoding.unpack(piece.tile.codes()).float()
        scaled_LKT = functional.hardshrink(gradients_GKT, DENORMAL) * piece.tile.scales_LT[:, None]
        return (scaled_LKT @ values_LTW).transpose(0, 1)

    def summed(self, of_planes: Tensor) -> Tensor:
        """From L to G along the first axis."""
        return of_planes if self.by_plane or len(of_planes) == 1 else of_planes.sum(0, keepdim=True)

    def _groups(self, piece: Subtile) -> slice:
        return piece.planes if self.by_plane else slice(None)


LARGEST = 127 * 256  # that two signed bytes can write
TOKENS_MULTIPLE = 128  # oneDNN compiles a kernel for each new shape, so there should be few


class IntegerProduct(Product):
    """On the codes as they are, with the CPU's int8 instructions. The other operand keeps 16 bits, as two digits.

    Shapes: D is 2K, the high digits of all columns and then the low ones. torch has no batched integer product,
    so that one call is made for each plane.
    """

    piece_tokens: ClassVar[int] = 4096

    def __init__(self, weights_KLW: Tensor, encoding: Encoding, by_plane: bool = False) -> None:
        super().__init__(weights_KLW, encoding, by_plane)
        weights_LKW = weights_KLW.transpose(0, 1)
        largest_LK1 = weights_LKW.abs().amax(2, keepdim=True)
        if not by_plane:
            largest_LK1 = largest_LK1.amax(0, keepdim=True)
        self._unit_GK1 = largest_LK1.clamp(min=1e-25) / LARGEST
        self._digits_LDW = _digits(weights_LKW / self._unit_GK1)

    def forward_piece(self, piece: Subtile) -> Tensor:
        tile = _padded(piece.tile)
        codes = (codes_TW.T for codes_TW in self._planes(tile))
        sums_LDT = _multiply(self._digits_LDW[piece.planes], codes, len(tile.rows_T)).float()
        sums_LDT *= tile.scales_LT[:, None]
        sums_GDT = self.summed(sums_LDT)[..., : len(piece.tile.rows_T)]
        return _from_digits(sums_GDT).mul_(self._unit_GK1[self._groups(piece)])

    def backward_piece(self, piece: Subtile, gradients_GKT: Tensor) -> Tensor:
        tile = _padded(piece.tile)
        padding = (0, len(tile.rows_T) - gradients_GKT.shape[2])
        gradients_GKT = functional.pad(functional.hardshrink(gradients_GKT, DENORMAL), padding)
        scales_L1T = tile.scales_LT[:, None]
        largest_scales_G1T = scales_L1T if self.by_plane else scales_L1T.amax(0, keepdim=True)
        unit_GK1 = (gradients_GKT.abs() * largest_scales_G1T).amax(2, keepdim=True).clamp(min=DENORMAL) / LARGEST
        digits_LDT = _digits(gradients_GKT / unit_GK1 * scales_L1T)
        sums_LDW = _multiply(digits_LDT, self._planes(tile), self.weights_KLW.shape[2]).float()
        return _from_digits(sums_LDW).mul_(unit_GK1).transpose(0, 1)

    def values_of_a_token(self) -> int:
        return self._digits_LDW.shape[1]

    def _planes(self, tile: Tile) -> Iterator[Tensor]:
        """Each plane's unpacked codes, [T, W]."""
        for planes in _plane_slices(tile, self.weights_KLW.shape[2]):
            yield from self.encoding.unpack(tile.of_planes(planes).codes())


def _padded(tile: Tile) -> Tile:
    """With more tokens, whose scale is zero."""
    extra = -len(tile.rows_T) % TOKENS_MULTIPLE
    if not extra:
        return tile
    rows_T = torch.cat([tile.rows_T, tile.rows_T[-1:].expand(extra)])
    return Tile(tile.codes_NB, rows_T, tile.stride, functional.pad(tile.scales_LT, (0, extra)))


def _multiply(digits_LDN: Tensor, codes: Iterable[Tensor], width: int) -> Tensor:
    """Each plane's digits times its codes [N, width], as int32 [L, D, width]."""
    products = digits_LDN.new_empty(*digits_LDN.shape[:2], width, dtype=torch.int32)
    for own_digits, own_codes, product in zip(digits_LDN, codes, products, strict=True):
        torch._int_mm(own_digits, own_codes, out=product)
    return products


def _digits(numbers_LKN: Tensor) -> Tensor:
    """Numbers within ±`LARGEST`, rounded and written as two signed base-256 digits: [L, D, N]."""
    planes, columns, width = numbers_LKN.shape
    whole_LKN = numbers_LKN.round_().to(torch.int16)
    digits_L2KN = whole_LKN.new_empty(planes, 2, columns, width, dtype=torch.int8)
    digits_L2KN[:, 1] = whole_LKN  # wraps round to the low byte
    digits_L2KN[:, 0] = whole_LKN.add_(128).bitwise_right_shift_(8)
    return digits_L2KN.flatten(1, 2)


def _from_digits(sums_LDN: Tensor) -> Tensor:
    high_LKN, low_LKN = sums_LDN.chunk(2, 1)
    return low_LKN.add(high_LKN, alpha=256)


class KernelProduct(Product):
    """Triton's kernels, or the plain product once they have failed.

    Triton compiles on first use, and needs a C compiler and Python's headers that many machines lack.
    """

    has_failed: ClassVar[bool] = False

    def forward(self, tile: Tile) -> Tensor:
        if not self.has_failed:
            try:
                return self._kernels.forward(tile)
            except Exception as error:  # Triton passes on whatever its compilers raise
                self._give_up(error)
        return super().forward(tile)

    def backward(self, tile: Tile, gradients_GKT: Tensor, total_KLW: Tensor) -> None:
        if not self.has_failed:
            try:
                return self._kernels.backward(tile, gradients_GKT, total_KLW)
            except Exception as error:
                self._give_up(error)
        return super().backward(tile, gradients_GKT, total_KLW)

    @cached_property
    def _kernels(self) -> Any:
        from probes.bank.kernels import FusedProduct

        return FusedProduct(self.weights_KLW, self.encoding, self.by_plane)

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
