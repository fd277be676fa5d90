"""Measuring a frame: each feature's mean and deviation. Shapes: T tokens, H hidden."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actcache.encodings import Frame, signs_of
from actcache.errors import UserError
from actcache.model.forward import Backbone, Forward
from actcache.model.tokens import Tokens
from actcache.storage.contents import Contents
from actcache.storage.table import RowTable

# Tokens' worth of weight that a layer's typical variance gets in each feature's, so that none comes out near zero.
PRIOR_TOKENS = 4
# Rounding depends on a batch's shape, so the fixed text is batched alike whatever --batch-tokens is.
FIXED_BATCH_TOKENS = 1024


class _Moments:
    """The sums of one site and layer. Each is summed alone, so that its rounding does not depend on the others."""

    def __init__(self, first_TH: Tensor) -> None:
        self.origin_H = first_TH.float().mean(0)  # sums around it stay accurate in float32
        self.sum_H = torch.zeros_like(self.origin_H)
        self.squares_H = torch.zeros_like(self.origin_H)
        self.count = 0

    def add(self, acts_TH: Tensor) -> None:
        centred_TH = acts_TH.float() - self.origin_H
        self.sum_H += centred_TH.sum(0)
        self.squares_H += centred_TH.square_().sum(0)
        self.count += len(acts_TH)

    def mean(self) -> Tensor:
        return self.origin_H.cpu() + self.sum_H.cpu() / self.count

    def deviation(self) -> Tensor:
        if not self.squares_H.isfinite().all():
            raise UserError("The model gives non-finite activations. Check its weights, or try --dtype float32.")
        shift_H = self.sum_H.cpu() / self.count
        variance_H = (self.squares_H.cpu() / self.count - shift_H**2).clamp(min=0)
        typical = variance_H.median()
        if typical <= 1e-20:
            return torch.ones_like(variance_H)
        return ((self.count * variance_H + PRIOR_TOKENS * typical) / (self.count + PRIOR_TOKENS)).sqrt()


def measure_frames(
    backbone: Backbone, sample: Sequence[Tokens], contents: Contents, batch_tokens: int | None
) -> dict[str, Frame]:
    forward = Forward(backbone, contents.sites, contents.layers, lambda _site, _layer, acts: (acts,), batch_tokens)
    moments: dict[str, list[_Moments]] = {}
    for tokens, pieces in zip(sample, forward.run(sample), strict=True):
        acts_SLTH = torch.cat([piece[0] for piece in pieces], 2)
        if tokens.opening == 0 and tokens.length > 1:
            acts_SLTH = acts_SLTH[:, :, 1:]  # position 0 holds values thousands of times the usual size
        for site, acts_LTH in zip(contents.sites, acts_SLTH, strict=True):
            if site not in moments:
                moments[site] = [_Moments(acts_TH) for acts_TH in acts_LTH]
            for layer_moments, acts_TH in zip(moments[site], acts_LTH, strict=True):
                layer_moments.add(acts_TH)

    frames = {}
    for site, layers in moments.items():
        mean_LH = torch.stack([layer.mean() for layer in layers])
        frames[site] = Frame(
            mean=mean_LH,
            deviation=torch.stack([layer.deviation() for layer in layers]),
            signs=signs_of(site, contents.layers, mean_LH.shape[1]),
            rank=contents.rank,
        )
    return frames


def format_1_sample(table: RowTable, seed: int) -> list[Tokens]:
    """The starts of the rows on which format 1 measured its frame, to mend that frame with the same values."""
    wanted = np.clip(table["length"].sum() * (1 / 48), 1024, 16384)
    sample = []
    for row in np.random.default_rng([seed, 1]).permutation(len(table)):
        tokens = table.tokens(row)
        first = max(tokens.opening, tokens.shared)
        stop = first + 192
        sample.append(Tokens(ids=tokens.ids[:stop], roles=tokens.roles[:stop], opening=first, shared=tokens.shared))
        wanted -= sample[-1].length
        if wanted <= 0:
            break
    return sorted(sample, key=lambda tokens: (tokens.prefix, -tokens.length))
