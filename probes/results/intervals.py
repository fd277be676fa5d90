"""95% intervals that hold with few negatives, and with rows that come in groups.

A plain bootstrap is too hopeful at low false-positive rates, since no resample holds a worse negative than the data
does. Here each draw gives every group of rows a random weight (the Bayesian bootstrap), and gives one more weight to
an unseen group of each class. The unseen groups score as badly as possible for an interval's lower end, and as well as
possible for its upper end. For a plain rate this gives the Clopper-Pearson interval.

Shapes: D detectors, E exchanges, B draws, G groups, M metrics.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, betainc, betaincinv

from probes.results.metrics import METRICS, Ranking

DRAWS = 1000
TAIL = 0.025
# For each metric, how far the unseen groups part two detectors, from 0 (not at all) to 1 (as far as they can). With
# 0.25 or less, simulated differences fall short of 95% coverage. With 1, they are needlessly wide.
DISCORD_M = np.array([0.5, 0.75, 0.75])
BLOCK_VALUES = 250_000  # weights in memory at once: few enough to stay in the processor's cache


class Interval(NamedTuple):
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Bootstrap:
    """The metrics [B, M] under each random weighting, with the unseen groups at their worst and at their best."""

    worst: np.ndarray
    best: np.ndarray

    @staticmethod
    def mean(members: Sequence["Bootstrap"]) -> "Bootstrap":
        worst = np.mean([member.worst for member in members], axis=0)
        best = np.mean([member.best for member in members], axis=0)
        return Bootstrap(worst=worst, best=best)

    def minus(self, other: "Bootstrap") -> "Bootstrap":
        """The paired difference. The unseen groups may treat both detectors alike, or suit one and trip the other."""
        alike = np.stack([self.worst - other.worst, self.best - other.best])
        worst = (1 - DISCORD_M) * alike.min(axis=0) + DISCORD_M * (self.worst - other.best)
        best = (1 - DISCORD_M) * alike.max(axis=0) + DISCORD_M * (self.best - other.worst)
        return Bootstrap(worst=worst, best=best)

    def interval(self) -> Interval:
        return Interval(low=np.quantile(self.worst, TAIL, axis=0), high=np.quantile(self.best, 1 - TAIL, axis=0))


def _weight_blocks(width: int, rows: int) -> Iterator[np.ndarray]:
    """Random weights [DRAWS, width], some draws at a time. They are the same in every call with this width."""
    generator = np.random.default_rng(0)
    step = max(1, BLOCK_VALUES // max(width, rows))
    for first in range(0, DRAWS, step):
        yield generator.standard_exponential((min(step, DRAWS - first), width), dtype=np.float32)


def _typical_size(sizes_G: np.ndarray) -> float:
    """The size of the group of a typical row, which is that of an unseen group too."""
    return float((sizes_G**2).sum() / sizes_G.sum())


def _row_weights(weights_BG: np.ndarray, groups: np.ndarray, unseen_B: np.ndarray) -> np.ndarray:
    """Each row's weight, then that of an unseen group."""
    return np.column_stack([weights_BG.take(groups, axis=1), _typical_size(np.bincount(groups)) * unseen_B])


def draw_metrics(
    scores_DE: np.ndarray, labels_E: np.ndarray, groups_E: np.ndarray, group_count: int
) -> list[Bootstrap]:
    """The draws of each detector, on rows of both classes. Rows with another label than 0 or 1 are left out.

    Groups are numbered from 0 to `group_count` - 1. A group has the same weights in every call with that count, so
    draws are paired across detectors, and across datasets that share rows.
    """
    is_positive = labels_E == 1
    is_negative = labels_E == 0
    rankings = []
    for scores_E in scores_DE:
        positives = scores_E[is_positive]
        negatives = scores_E[is_negative]
        worst = Ranking(np.append(positives, -np.inf), np.append(negatives, np.inf))
        best = Ranking(np.append(positives, np.inf), np.append(negatives, -np.inf))
        rankings += [worst, best]

    blocks = []
    for weights_BG in _weight_blocks(width=group_count + 2, rows=len(labels_E)):
        positive_weights = _row_weights(weights_BG, groups_E[is_positive], unseen_B=weights_BG[:, -1])
        negative_weights = _row_weights(weights_BG, groups_E[is_negative], unseen_B=weights_BG[:, -2])
        blocks.append([ranking.metrics(positive_weights, negative_weights) for ranking in rankings])
    metrics_D2BM = np.concatenate(blocks, axis=1).reshape(len(scores_DE), 2, DRAWS, len(METRICS))
    return [Bootstrap(worst=worst_BM, best=best_BM) for worst_BM, best_BM in metrics_D2BM.astype(float)]


def percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.001 or 0.999 < share < 1 else f"{share:.1%}"


class Rate(NamedTuple):
    """`hits` of `total` rows, and the interval of that share."""

    hits: int
    total: int
    low: float
    high: float
    groups: int  # of related rows

    @property
    def share(self) -> float:
        return self.hits / self.total

    def text(self, noun: str = "") -> str:
        count = f"{self.hits:,} of {self.total:,} {noun}".strip()
        return f"{count} ({percent(self.share)}; 95% interval {percent(self.low)} to {percent(self.high)})"

    def chance_if(self, true_share: float) -> float:
        """The chance of so few hits, or fewer."""
        hits = self.share * self.groups
        return float(betainc(self.groups - hits, hits + 1, 1 - true_share)) if self.share < 1 else 1.0


def _by_group(values_E: np.ndarray, groups_E: np.ndarray) -> np.ndarray:
    """The sum of each group's values."""
    return np.bincount(np.unique(groups_E, return_inverse=True)[1], values_E)


def _lowest_share(hits_G: np.ndarray, sizes_G: np.ndarray, unseen_size: float) -> float:
    """The lower end for a rate, from the beta distribution with the mean and variance that the draws would have."""
    if not hits_G.any():
        return 0.0
    hits_G = np.append(hits_G, 0)
    sizes_G = np.append(sizes_G, unseen_size)
    share = hits_G.sum() / sizes_G.sum()
    variance = ((hits_G - share * sizes_G) ** 2).sum() / sizes_G.sum() ** 2
    independent_rows = share * (1 - share) / variance
    return float(betaincinv(share * independent_rows, (1 - share) * independent_rows, TAIL))


def rate_of(is_hit_E: np.ndarray, groups_E: np.ndarray, contexts_E: np.ndarray | None = None) -> Rate:
    """The share of hits among at least one row.

    With `contexts_E`, the interval is for new rows in those contexts, and widens as far as they differ. It allows for
    no unseen context: they are so few that one in which every row is a hit would outweigh all that was measured.
    """
    _, group_sizes = np.unique(groups_E, return_counts=True)
    unseen_size = _typical_size(group_sizes)
    lows = []
    highs = []
    for grouping_E in [groups_E] if contexts_E is None else [groups_E, contexts_E]:
        hits_G = _by_group(is_hit_E, grouping_E)
        sizes_G = _by_group(np.ones(len(grouping_E)), grouping_E)
        lows.append(_lowest_share(hits_G, sizes_G, unseen_size))
        highs.append(1 - _lowest_share(sizes_G - hits_G, sizes_G, unseen_size))
    return Rate(hits=int(is_hit_E.sum()), total=len(is_hit_E), low=min(lows), high=max(highs), groups=len(group_sizes))


def sign_test(gains_E: np.ndarray, groups_E: np.ndarray) -> float:
    """The two-sided p-value for gains and losses being equally likely. Each group has one vote, by its sum.

    Where no two rows share a group, this is McNemar's exact test.
    """
    gains_G = _by_group(gains_E, groups_E)
    gained = int((gains_G > 0).sum())
    lost = int((gains_G < 0).sum())
    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))
