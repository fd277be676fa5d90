"""The mean and deviation of the training rows' features, from a sample that the seed and the stores decide.

Shapes: L planes, F features of a plane, T tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from probes.bank.conversion import Scaling
from probes.bank.corpus import Corpus
from probes.bank.feed import Feed
from probes.bank.schedule import Block, Schedule
from probes.bank.space import Space

SAMPLE_TOKENS = 8192
CANDIDATE_TOKENS = 1 << 15  # the sample is drawn from the first pools that offer this many
ROW_TOKENS = 512  # that one exchange may offer, so that a few long ones do not make the whole sample
DECODED_VALUES = 1 << 23  # at a time
PRIOR_TOKENS = 4  # of weight that a plane's typical variance gets in each feature's, so that none is near zero


class Moments(NamedTuple):
    """Sums over some tokens, in float64. Those of several workers add up."""

    tokens: Tensor
    total_LF: Tensor
    squares_LF: Tensor

    def scaling(self) -> Scaling:
        mean_LF = self.total_LF / self.tokens
        variance_LF = (self.squares_LF / self.tokens - mean_LF.square()).clamp(min=0)
        typical_L1 = variance_LF.median(-1, keepdim=True).values
        variance_LF = (self.tokens * variance_LF + PRIOR_TOKENS * typical_L1) / (self.tokens + PRIOR_TOKENS)
        deviation_LF = torch.where(typical_L1 > 1e-20, variance_LF.sqrt(), 1.0)
        return Scaling(mean_LF.float(), deviation_LF.float())


def draw_sample(schedule: Schedule, seed: int) -> Corpus:
    """The schedule's corpus, of which only the sample is read. It lies in few chunks."""
    corpus = schedule.corpus
    random = np.random.default_rng([seed, 0, 1])
    # A system prompt that rows share would outweigh the rest, and position 0 holds values of many times the usual size.
    skipped = np.maximum(corpus.joined("shared"), 1) - corpus.joined("opening")
    candidates: list[np.ndarray] = []
    count = 0
    for pool in schedule.pools(random):
        for row in pool:
            tokens = corpus.tokens(row[None])
            own = tokens[tokens >= min(corpus.first_token[row] + skipped[row], tokens[-1])]
            candidates.append(own if len(own) <= ROW_TOKENS else random.choice(own, ROW_TOKENS, replace=False))
            count += len(candidates[-1])
        if count >= CANDIDATE_TOKENS:
            break
    return corpus.only(random.permutation(np.concatenate(candidates))[:SAMPLE_TOKENS])


def measure_moments(sample: Corpus, blocks: list[Block], space: Space, feed: Feed) -> Moments:
    """Of the features in `space` of the blocks' tokens."""
    zeros_LF = torch.zeros(len(space.features.planes), space.width, dtype=torch.float64)
    moments = Moments(torch.zeros((), dtype=torch.float64), zeros_LF, zeros_LF.clone())
    conversions = {location: space.conversion(coding.frame, feed.device) for location, coding in feed.codings.items()}
    for loaded in feed.stream(sample, blocks):
        coding = feed.codings[loaded.block.location]
        step = max(1, DECODED_VALUES // (coding.planes * coding.frame.size))
        for tile in loaded.tiles():
            for first in range(0, len(tile.rows_T), step):
                some = tile.take(slice(first, first + step))
                values_LTW = coding.values(some.codes(), some.scales_LT)
                _add(moments, conversions[loaded.block.location].features(values_LTW))
    return moments


def _add(moments: Moments, features_LTF: Tensor) -> None:
    """The features are centred first, since their mean may be far larger than their deviation."""
    count = features_LTF.shape[1]
    mean_L1F = features_LTF.mean(1, keepdim=True)
    spread_LF = features_LTF.sub_(mean_L1F).square_().sum(1).cpu().double()
    mean_LF = mean_L1F[:, 0].cpu().double()
    moments.tokens.add_(count)
    moments.total_LF.add_(mean_LF, alpha=count)
    moments.squares_LF.add_(spread_LF).addcmul_(mean_LF, mean_LF, value=count)
