"""The tables of an evaluation, as pandas DataFrames. Each is worked out when it is first used.

Shapes: S seeds, M metrics.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from probes.results import measures
from probes.results.detector import Detector, Variant
from probes.results.intervals import Draws
from probes.results.metrics import METRICS, ranking_metrics
from probes.results.scored import Scored

MOST_PAIRED = 24  # variants of one category that are all compared with one another
SUMMARY_COLUMNS = [
    *("variant", "site", "streaming", "seeds", "dataset", "metric"),
    *("mean", "deviation", "low", "high", "category", "is_average"),
]
DIFFERENCE_COLUMNS = [
    *("first", "first_site", "second", "second_site", "dataset", "metric"),
    *("difference", "low", "high", "clear", "category"),
]


class Estimate(NamedTuple):
    """One variant on one dataset or average."""

    values_SM: np.ndarray
    draws: Draws  # of the mean over the seeds


@dataclass(eq=False, kw_only=True)
class Frames:
    detectors: Sequence[Detector]
    variants: Mapping[Variant, Sequence[int]]
    datasets: Sequence[Scored]
    averages: Mapping[str, Sequence[str]]
    by: Sequence[str]

    @cached_property
    def _draws(self) -> dict[str, dict[int, Draws]]:
        group_count = 1 + max(int(dataset.groups.max()) for dataset in self.datasets)
        return {dataset.name: dataset.draws(group_count) for dataset in self.datasets}

    @cached_property
    def metrics(self) -> pd.DataFrame:
        rows = [
            measures.metrics_row(dataset, number, detector, self._draws[dataset.name].get(number))
            for dataset in self.datasets
            for number, detector in enumerate(self.detectors)
        ]
        frame = pd.DataFrame(rows)
        for optional in ("threshold", "layer"):  # these stay None, where pandas would make them NaN
            frame[optional] = pd.Series([row[optional] for row in rows], dtype=object)
        return frame

    @cached_property
    def scores(self) -> pd.DataFrame:
        frames = [
            measures.scores_frame(dataset, number, detector)
            for dataset in self.datasets
            for number, detector in enumerate(self.detectors)
        ]
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def breakdowns(self) -> pd.DataFrame:
        rows: list[dict] = []
        for dataset in self.datasets:
            rows += measures.slice_rows(dataset, self.detectors, measures.column_slices(dataset, self.by))
        return pd.DataFrame(rows, columns=measures.SLICE_COLUMNS)

    @cached_property
    def by_length(self) -> pd.DataFrame:
        rows: list[dict] = []
        for dataset in self.datasets:
            rows += measures.slice_rows(dataset, self.detectors, measures.length_slices(dataset))
        return pd.DataFrame(rows, columns=measures.SLICE_COLUMNS)

    def _estimates_of(self, seeds: Sequence[int]) -> dict[str, Estimate]:
        """By name, on each dataset where these detectors have both classes, and on each average of such datasets."""
        found = {}
        for dataset in self.datasets:
            if dataset.is_ranked[list(seeds)].all():
                values = [list(ranking_metrics(*dataset.sides(seed)).values()) for seed in seeds]
                draws = Draws.mean([self._draws[dataset.name][seed] for seed in seeds])
                found[dataset.name] = Estimate(values_SM=np.array(values), draws=draws)
        for name, members in self.averages.items():
            known = [found[member] for member in members if member in found]
            if known:
                values_SM = np.mean([estimate.values_SM for estimate in known], axis=0)
                found[name] = Estimate(values_SM=values_SM, draws=Draws.mean([estimate.draws for estimate in known]))
        return found

    @cached_property
    def _estimates(self) -> dict[Variant, dict[str, Estimate]]:
        return {variant: self._estimates_of(seeds) for variant, seeds in self.variants.items()}

    @cached_property
    def summary(self) -> pd.DataFrame:
        rows = []
        for variant, seeds in self.variants.items():
            for dataset, estimate in self._estimates[variant].items():
                interval = estimate.draws.interval()
                for place, metric in enumerate(METRICS):
                    values = estimate.values_SM[:, place]
                    row = {
                        "variant": variant.name,
                        "site": variant.site,
                        "streaming": self.detectors[seeds[0]].streaming,
                        "seeds": len(seeds),
                        "dataset": dataset,
                        "metric": metric,
                        "mean": values.mean(),
                        "deviation": values.std(ddof=1) if len(seeds) > 1 else np.nan,
                        "low": interval.low[place],
                        "high": interval.high[place],
                        "category": variant.category,
                        "is_average": dataset in self.averages,
                    }
                    rows.append(row)
        return pd.DataFrame(rows, columns=SUMMARY_COLUMNS)

    def _pairs(self) -> list[tuple[Variant, Variant]]:
        """Variants of one category. Of many: the chosen against the rest, like against like, and each small site."""
        in_category = Counter(variant.category for variant in self.variants)
        at_site = Counter((variant.category, variant.site) for variant in self.variants)
        chosen = {detector.key for detector in self.detectors if detector.is_chosen}
        pairs = []
        for second, first in combinations(self.variants, 2):
            if first.category != second.category:
                continue
            is_one_site = first.site == second.site
            if (
                in_category[first.category] <= MOST_PAIRED
                or first in chosen
                or second in chosen
                or (is_one_site and at_site[first.category, first.site] <= MOST_PAIRED)
                or self.differ_in_run(first, second)
            ):
                pairs.append((first, second))
        return pairs

    def differ_in_run(self, first: Variant, second: Variant) -> bool:
        """Whether these are the same kind of probe from two runs."""
        one = self.detectors[self.variants[first][0]]
        other = self.detectors[self.variants[second][0]]
        return one.run != other.run and (one.family, one.site, one.layer) == (other.family, other.site, other.layer)

    @cached_property
    def differences(self) -> pd.DataFrame:
        pairs = self._pairs()
        rows = []
        for dataset in [*self._draws, *self.averages]:
            for first, second in pairs:
                one = self._estimates[first].get(dataset)
                other = self._estimates[second].get(dataset)
                if one is None or other is None:
                    continue
                difference_M = one.values_SM.mean(axis=0) - other.values_SM.mean(axis=0)
                interval = one.draws.minus(other.draws).interval()
                for place, metric in enumerate(METRICS):
                    row = {
                        "first": first.name,
                        "first_site": first.site,
                        "second": second.name,
                        "second_site": second.site,
                        "dataset": dataset,
                        "metric": metric,
                        "difference": difference_M[place],
                        "low": interval.low[place],
                        "high": interval.high[place],
                        "clear": interval.low[place] > 0 or interval.high[place] < 0,
                        "category": first.category,
                    }
                    rows.append(row)
        return pd.DataFrame(rows, columns=DIFFERENCE_COLUMNS)
