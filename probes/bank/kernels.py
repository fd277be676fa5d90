# mypy: allow-untyped-defs
"""The products on a CUDA GPU: each kernel gathers, unpacks and multiplies, so a code is read once and never written.

Codes are exact in bfloat16. The other operand is split into two bfloat16 terms, which keeps 16 bits of it.
Shapes are those of matmul.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from actcache.encodings import Encoding
from probes.bank.loader import Tile

# Bounds the logits of all planes, and keeps a launch of `_split` over all planes within CUDA's largest grid.
PARTIAL_VALUES = 250_000_000
BLOCKS = {"T": 128, "C": 32, "B": 64}  # tokens, columns and stored elements that one program takes at a time
LAUNCH = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}  # Triton warns if the last is left open


@triton.jit
def _values(codes, HALF: tl.constexpr, PACKED: tl.constexpr):
    if PACKED:
        codes = (codes << 4) if HALF == 0 else (codes & -16)
    return codes.to(tl.bfloat16)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    codes, rows, scales, weights, out, tokens, stride,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, PACKED: tl.constexpr,
    T: tl.constexpr, C: tl.constexpr, B: tl.constexpr,
):  # fmt: skip
    plane = tl.program_id(2).to(tl.int64)
    t, c = tl.program_id(1) * T + tl.arange(0, T), tl.program_id(0) * C + tl.arange(0, C)
    sources = codes + (tl.load(rows + t, t < tokens, 0) + plane * stride)[:, None] * WIDTH
    hidden: tl.constexpr = WIDTH * (1 + PACKED)
    # Each column's two terms lie side by side.
    d = tl.program_id(0) * 2 * C + tl.arange(0, 2 * C)
    terms = weights + (plane * 2 * COLUMNS + d[None, :]) * hidden
    total = tl.zeros((T, 2 * C), tl.float32)
    for first in range(0, WIDTH, B):
        b = first + tl.arange(0, B)
        packed = tl.load(sources + b[None, :], (t < tokens)[:, None] & (b < WIDTH)[None, :], 0)
        for half in tl.static_range(1 + PACKED):
            weight = tl.load(terms + half * WIDTH + b[:, None], (b < WIDTH)[:, None] & (d < 2 * COLUMNS)[None, :], 0)
            total = tl.dot(_values(packed, half, PACKED), weight, total)
    logits = tl.sum(tl.reshape(total, (T, C, 2)), 2) * tl.load(scales + plane * tokens + t, t < tokens, 0)[:, None]
    tl.store(
        out + (plane * COLUMNS + c[None, :]) * tokens + t[:, None],
        logits,
        (t < tokens)[:, None] & (c < COLUMNS)[None, :],
    )


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    codes, rows, terms, out, tokens, stride,
    COLUMNS: tl.constexpr, PLANES: tl.constexpr, WIDTH: tl.constexpr, PACKED: tl.constexpr,
    T: tl.constexpr, C: tl.constexpr, B: tl.constexpr,
):  # fmt: skip
    plane = tl.program_id(2).to(tl.int64)
    b, c = tl.program_id(1) * B + tl.arange(0, B), tl.program_id(0) * C + tl.arange(0, C)
    d = tl.program_id(0) * 2 * C + tl.arange(0, 2 * C)
    padded: tl.constexpr = (COLUMNS + C - 1) // C * 2 * C
    low, high = tl.zeros((2 * C, B), tl.float32), tl.zeros((2 * C, B), tl.float32)
    for first in range(0, tokens, T):
        t = first + tl.arange(0, T)
        sources = codes + (tl.load(rows + t, t < tokens, 0) + plane * stride)[:, None] * WIDTH
        packed = tl.load(sources + b[None, :], (t < tokens)[:, None] & (b < WIDTH)[None, :], 0)
        gradient = tl.load(terms + (plane * tokens + t[None, :]) * padded + d[:, None], (t < tokens)[None, :], 0)
        low = tl.dot(gradient, _values(packed, 0, PACKED), low)
        if PACKED:
            high = tl.dot(gradient, _values(packed, 1, PACKED), high)
    targets = out + (c[:, None] * PLANES + plane) * (WIDTH * (1 + PACKED)) + b[None, :]
    inside = (c < COLUMNS)[:, None] & (b < WIDTH)[None, :]
    tl.store(targets, tl.load(targets, inside) + tl.sum(tl.reshape(low, (C, 2, B)), 1), inside)
    if PACKED:
        tl.store(targets + WIDTH, tl.load(targets + WIDTH, inside) + tl.sum(tl.reshape(high, (C, 2, B)), 1), inside)


@triton.jit(do_not_specialize=["tokens"])
def _split(gradients, scales, terms, tokens, COLUMNS: tl.constexpr, T: tl.constexpr, C: tl.constexpr):
    """terms[l, t, c] = the two terms of gradients[c, t] * scales[l, t]."""
    plane = tl.program_id(2).to(tl.int64)
    t, c = tl.program_id(1) * T + tl.arange(0, T), tl.program_id(0) * C + tl.arange(0, C)
    d = tl.program_id(0) * 2 * C + tl.arange(0, 2 * C)
    padded: tl.constexpr = (COLUMNS + C - 1) // C * 2 * C
    exact = tl.load(gradients + c[None, :] * tokens + t[:, None], (t < tokens)[:, None] & (c < COLUMNS)[None, :], 0)
    exact *= tl.load(scales + plane * tokens + t, t < tokens, 0)[:, None]
    high = exact.to(tl.bfloat16)
    both = tl.interleave(high, (exact - high.to(tl.float32)).to(tl.bfloat16))
    tl.store(terms + (plane * tokens + t[:, None]) * padded + d[None, :], both, (t < tokens)[:, None])


class FusedProduct:
    """The calls of a `Product`, as kernels.

    A kernel is compiled for each number of columns, so zero columns round that number up to a whole block. A bank
    that shrinks as its probes stop thus seldom waits for the compiler.
    """

    def __init__(self, weights_KLW: Tensor, encoding: Encoding, by_plane: bool = False) -> None:
        self.columns = len(weights_KLW)
        self.by_plane = by_plane
        exact_LKW = _whole_blocks(weights_KLW.transpose(0, 1))
        high_LKW = exact_LKW.bfloat16()
        low_LKW = (exact_LKW - high_LKW).bfloat16()
        self._terms_LK2W = torch.stack([high_LKW, low_LKW], 2).contiguous()
        self._is_packed = int(encoding.bits == 4)

    def forward(self, tile: Tile) -> Tensor:
        planes, columns = self._terms_LK2W.shape[:2]
        logits = []
        for tokens in _token_slices(tile, columns):
            codes_NB, rows_T, stride, scales_LT = tile.take(tokens)
            count = len(rows_T)
            logits_LKT = scales_LT.new_empty(planes, columns, count)
            grid = (columns // BLOCKS["C"], triton.cdiv(count, BLOCKS["T"]), planes)
            with torch.cuda.device(codes_NB.device):
                _forward[grid](
                    codes_NB, rows_T, scales_LT.contiguous(), self._terms_LK2W, logits_LKT, count, stride,
                    COLUMNS=columns, WIDTH=codes_NB.shape[1], PACKED=self._is_packed, **BLOCKS, **LAUNCH,
                )  # fmt: skip
            logits_LKT = logits_LKT[:, : self.columns]
            logits.append(logits_LKT if self.by_plane else logits_LKT.sum(0, keepdim=True))
        return torch.cat(logits, 2) if len(logits) > 1 else logits[0]

    def backward(self, tile: Tile, gradients_GKT: Tensor, total_KLW: Tensor) -> None:
        """`total_KLW` changes only once every kernel has been launched."""
        gradients_GKT = _whole_blocks(gradients_GKT)
        columns = gradients_GKT.shape[1]
        planes = len(tile.scales_LT)
        # A packed element has two sums, which for a whole block would not fit an A100's registers.
        blocks = BLOCKS | {"B": BLOCKS["B"] // 2} if self._is_packed else BLOCKS
        sums_KLW = total_KLW.new_zeros(columns, *total_KLW.shape[1:])
        for tokens in _token_slices(tile, columns):
            codes_NB, rows_T, stride, scales_LT = tile.take(tokens)
            width = codes_NB.shape[1]
            grid = (columns // BLOCKS["C"], triton.cdiv(width, blocks["B"]), planes)
            with torch.cuda.device(codes_NB.device):
                terms = self._split_terms(gradients_GKT[..., tokens], scales_LT)
                _backward[grid](
                    codes_NB, rows_T, terms, sums_KLW, len(rows_T), stride,
                    COLUMNS=columns, PLANES=planes, WIDTH=width, PACKED=self._is_packed, **blocks, **LAUNCH,
                )  # fmt: skip
        total_KLW += sums_KLW[: len(total_KLW)]

    def _split_terms(self, gradients_GKT: Tensor, scales_LT: Tensor) -> Tensor:
        """The two terms of each gradient times each scale, laid out as [L, T, K, 2]."""
        gradients_KT = gradients_GKT.transpose(0, 1).flatten(1).contiguous()
        scales_LT = scales_LT.contiguous()
        if self.by_plane:  # the planes' tokens, one after another, pass for a single plane
            scales_LT = scales_LT.view(1, -1)
        columns = len(gradients_KT)
        planes, count = scales_LT.shape
        terms = scales_LT.new_empty(planes, count, 2 * columns, dtype=torch.bfloat16)
        grid = (columns // BLOCKS["C"], triton.cdiv(count, BLOCKS["T"]), planes)
        _split[grid](gradients_KT, scales_LT, terms, count, COLUMNS=columns, T=BLOCKS["T"], C=BLOCKS["C"], **LAUNCH)
        return terms


def _whole_blocks(tensor_LKN: Tensor) -> Tensor:
    return functional.pad(tensor_LKN, (0, 0, 0, -tensor_LKN.shape[1] % BLOCKS["C"]))


def _token_slices(tile: Tile, columns: int) -> list[slice]:
    step = max(1024, PARTIAL_VALUES // (len(tile.scales_LT) * columns))
    step -= step % BLOCKS["T"]  # a slice of `rows_T` stays aligned, which Triton would compile for anew
    return [slice(first, first + step) for first in range(0, len(tile.rows_T), step)]
