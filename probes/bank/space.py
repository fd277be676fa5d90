"""The coordinates in which a bank trains, raw or in a narrow frame, and their statistics on the training rows.

No code is ever converted for training: the map from a store's values is folded into the weights instead.
Shapes: C and K columns, E exchanges, L planes, T tokens, H hidden, W values of a plane in the store, F features of a
plane (the rank, or H).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache import Store, UserError
from actcache.encodings import Frame, deviation_of
from probes.bank.loader import Loader
from probes.bank.sampler import Block, Corpus, Sampler
from probes.bank.weights import Weights
from probes.core.features import Features

SAMPLE_TOKENS = 8192
CANDIDATE_TOKENS = 1 << 15  # the sample is drawn from the first pools that offer this many
ROW_TOKENS = 512  # that one exchange may offer, so that a few long ones do not make the whole sample
DECODED_VALUES = 1 << 23  # at a time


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
        return conversion if basis_LHF is None else conversion.onto(basis_LHF)

    @property
    def is_diagonal(self) -> bool:
        return self.gain.ndim == 2

    def standardised(self, scaling: Scaling) -> "Conversion":
        mean_LF = scaling.mean.to(self.gain.device)
        deviation_LF = scaling.deviation.to(self.gain.device)
        divisor = deviation_LF if self.is_diagonal else deviation_LF[..., None]
        return Conversion((self.offset_LF - mean_LF) / deviation_LF, self.gain / divisor)

    def onto(self, basis_LHF: Tensor) -> "Conversion":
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


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    features: Features
    hidden: int
    frame: Frame | None = None  # None at full width
    scaling: Scaling | None = None  # standardises the coordinates
    whitening_LFF: Tensor | None = None  # then makes those of each plane uncorrelated

    @staticmethod
    def of(stores: Sequence[Store], features: Features, rank: int | None = None) -> "FeatureSpace":
        """The widest space that all the stores hold exactly, or its first `rank` directions."""
        # Among full stores, a frame that the model alone decides is the one that narrow stores will share.
        narrowest = min(stores, key=lambda store: (store.rank or store.hidden + 1, store.frame_depends_on_rows))
        if rank is None and narrowest.rank is None:
            return FeatureSpace(features, narrowest.hidden)
        frame = frame_of(narrowest, features)
        if rank is not None and rank != frame.rank:
            if not 0 < rank <= frame.size:
                raise UserError(
                    f"The store {narrowest.name} keeps {frame.size} directions of each layer, "
                    f"so --rank must be from 1 to {frame.size}, not {rank}."
                )
            frame = frame.narrowed(rank)
        space = FeatureSpace(features, narrowest.hidden, frame)
        space._check_held(stores, narrowest.name)
        return space

    @property
    def rank(self) -> int | None:
        return None if self.frame is None else self.frame.rank

    @property
    def width(self) -> int:
        return self.rank or self.hidden

    def scaled(self, scaling: Scaling | None) -> "FeatureSpace":
        return replace(self, scaling=scaling)

    def planes_of(self, layer: int | None) -> list[int]:
        """The planes that a probe on one layer reads, or all of them."""
        return [index for index, (_, own) in enumerate(self.features.planes) if layer in (None, own)]

    def conversion(self, stored: Frame, device: torch.device) -> Conversion:
        """From coordinates in a store's frame to this space."""
        conversion = Conversion.between(stored, self.frame, device)
        if self.scaling is not None:
            conversion = conversion.standardised(self.scaling)
        return conversion if self.whitening_LFF is None else conversion.onto(self.whitening_LFF.to(device))

    def to_raw(self, weights: Weights, layer: int | None = None) -> Weights:
        """The weights on raw activations that give the logits which these give in this space."""
        planes = self.planes_of(layer)
        weight_CLF, bias_C, head = weights.map(torch.Tensor.cpu)
        if self.whitening_LFF is not None:
            weight_CLF = torch.einsum("lgf,clf->clg", self.whitening_LFF[planes], weight_CLF)
        if self.scaling is not None:
            weight_CLF = weight_CLF / self.scaling.deviation[planes]
            bias_C = bias_C - (weight_CLF.double() * self.scaling.mean[planes]).sum((1, 2)).float()
        if self.frame is not None:
            weight_CLF, bias_C = self.frame.take(planes).to_raw(weight_CLF, bias_C)
        return Weights(weight_CLF, bias_C, head)

    def pooled_means(self, store: Store, device: str = "cpu") -> np.ndarray:
        """The mean of each row's features, as float32 [E, L, F]."""
        features = self.features
        values = [store.pooled_values(site, "mean", features.roles, features.layers, device) for site in features.sites]
        stored = Frame.join([store.code_frame(site, features.layers) for site in features.sites])
        means_LEF = self.conversion(stored, torch.device("cpu")).features(torch.cat(values, 1).transpose(0, 1))
        return means_LEF.transpose(0, 1).contiguous().numpy()

    def _check_held(self, stores: Sequence[Store], origin: str) -> None:
        """A narrow store that holds a random mixture of this space's directions holds them all."""
        generator = torch.Generator().manual_seed(0)
        mixture_CLF = torch.randn(1, len(self.features.planes), self.width, generator=generator)
        mixture_CLH = self.to_raw(Weights(mixture_CLF, torch.zeros(1), torch.zeros(0))).weight
        for store in stores:
            if store.rank is not None and not frame_of(store, self.features).holds(mixture_CLH):
                raise UserError(
                    f"The narrow stores {origin} and {store.name} keep different directions, so no probe is exact on "
                    "both. Extract them with the same model and version of actcache, or one of them at full width."
                )


def frame_of(store: Store, features: Features) -> Frame:
    """The store's frame for the planes of `features`."""
    return Frame.join([store.frame(site, features.layers) for site in features.sites])


class Moments(NamedTuple):
    """Sums over some tokens, in float64. Those of several workers add up."""

    tokens: Tensor
    total_LF: Tensor
    squares_LF: Tensor

    def scaling(self) -> Scaling:
        mean_LF = self.total_LF / self.tokens
        variance_LF = (self.squares_LF / self.tokens - mean_LF.square()).clamp(min=0)
        return Scaling(mean_LF.float(), deviation_of(variance_LF, self.tokens).float())


def draw_sample(sampler: Sampler, seed: int) -> Corpus:
    """The sampler's corpus, of which only the sample is read. It lies in few chunks."""
    corpus = sampler.corpus
    random = np.random.default_rng([seed, 0, 1])
    # A system prompt that rows share would outweigh the rest, and position 0 holds values of many times the usual size.
    skipped = np.maximum(corpus.joined("shared"), 1) - corpus.joined("opening")
    candidates: list[np.ndarray] = []
    count = 0
    for pool in sampler.pools(random):
        for row in pool:
            tokens = corpus.tokens(row[None])
            own = tokens[tokens >= min(corpus.first_token[row] + skipped[row], tokens[-1])]
            candidates.append(own if len(own) <= ROW_TOKENS else random.choice(own, ROW_TOKENS, replace=False))
            count += len(candidates[-1])
        if count >= CANDIDATE_TOKENS:
            break
    return corpus.only(random.permutation(np.concatenate(candidates))[:SAMPLE_TOKENS])


def measure_moments(sample: Corpus, blocks: list[Block], space: FeatureSpace, loader: Loader) -> Moments:
    """Of the features in `space` of the blocks' tokens."""
    zeros_LF = torch.zeros(len(space.features.planes), space.width, dtype=torch.float64)
    moments = Moments(torch.zeros((), dtype=torch.float64), zeros_LF, zeros_LF.clone())
    for features_LTF in _features_of(sample, blocks, space, loader):
        _add(moments, features_LTF)
    return moments


def measure_products(sample: Corpus, blocks: list[Block], space: FeatureSpace, loader: Loader) -> Tensor:
    """The sums [L, F, F] of the products of each plane's features in `space`, over the blocks' tokens."""
    products_LFF = torch.zeros(len(space.features.planes), space.width, space.width, device=loader.device)
    for features_LTF in _features_of(sample, blocks, space, loader):
        products_LFF.baddbmm_(features_LTF.mT, features_LTF)
    return products_LFF.cpu().double()


def whitening_of(products_LFF: Tensor, tokens: Tensor) -> Tensor:
    """The symmetric inverse root of the correlations (ZCA), which unlike their eigenvectors is the same on any machine.

    F tokens' worth of no correlation are added, so that a direction which a small sample lacks is not blown up.
    """
    width = products_LFF.shape[-1]
    variances_LF, directions_LFF = torch.linalg.eigh((products_LFF + width * torch.eye(width)) / (tokens + width))
    return (directions_LFF * variances_LF.rsqrt()[:, None] @ directions_LFF.mT).float()


def _features_of(sample: Corpus, blocks: list[Block], space: FeatureSpace, loader: Loader) -> Iterator[Tensor]:
    """[L, T, F], a few tokens at a time."""
    conversions = {
        location: space.conversion(coding.frame, loader.device) for location, coding in loader.codings.items()
    }
    for loaded in loader.stream(sample, blocks):
        coding = loader.codings[loaded.block.location]
        step = max(1, DECODED_VALUES // (coding.planes * coding.frame.size))
        for tile in loaded.tiles():
            for first in range(0, len(tile.rows_T), step):
                some = tile.take(slice(first, first + step))
                values_LTW = coding.values(some.codes(), some.scales_LT)
                yield conversions[loaded.block.location].features(values_LTW)


def _add(moments: Moments, features_LTF: Tensor) -> None:
    """The features are centred first, since their mean may be far larger than their deviation."""
    count = features_LTF.shape[1]
    mean_L1F = features_LTF.mean(1, keepdim=True)
    spread_LF = features_LTF.sub_(mean_L1F).square_().sum(1).cpu().double()
    mean_LF = mean_L1F[:, 0].cpu().double()
    moments.tokens.add_(count)
    moments.total_LF.add_(mean_LF, alpha=count)
    moments.squares_LF.add_(spread_LF).addcmul_(mean_LF, mean_LF, value=count)
