"""The tables of an evaluation, as pandas DataFrames. Each is worked out when it is first used.

Shapes: S seeds, M metrics.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from probes.results.intervals import Bootstrap
from probes.results.metrics import METRICS, ranking_metrics, threshold_at_1pct_fpr
from probes.results.review import length_ranges
from probes.results.scored import ByClass, Detector, Scored, VariantKey

MOST_PAIRED = 24  # variants of one category that are all compared with one another
SUMMARY_COLUMNS = [
    *("variant", "site", "streaming", "seeds", "dataset", "metric"),
    *("mean", "deviation", "low", "high", "category", "is_average"),
]
DIFFERENCE_COLUMNS = [
    *("first", "first_site", "second", "second_site", "dataset", "metric"),
    *("difference", "low", "high", "clear", "category"),
]
SLICE_COLUMNS = [
    *("probe", "variant", "site", "dataset", "column", "value", "n_pos", "n_neg"),
    *METRICS,
    *("fpr", "tpr", "threshold_from", "category"),
]


class Estimate(NamedTuple):
    """One variant on one dataset or average."""

    values_SM: np.ndarray
    draws: Bootstrap  # of the mean over the seeds


@dataclass(eq=False, kw_only=True)
class Frames:
    detectors: Sequence[Detector]
    variants: Mapping[VariantKey, Sequence[int]]
    datasets: Sequence[Scored]
    averages: Mapping[str, Sequence[str]]
    by: Sequence[str]

    @cached_property
    def _draws(self) -> dict[str, dict[int, Bootstrap]]:
        group_count = 1 + max(int(dataset.groups.max()) for dataset in self.datasets)
        return {dataset.name: dataset.draws(group_count) for dataset in self.datasets}

    @cached_property
    def metrics(self) -> pd.DataFrame:
        rows = [
            metrics_row(dataset, number, detector, self._draws[dataset.name].get(number))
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
            scores_frame(dataset, number, detector)
            for dataset in self.datasets
            for number, detector in enumerate(self.detectors)
        ]
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def breakdowns(self) -> pd.DataFrame:
        rows: list[dict] = []
        for dataset in self.datasets:
            rows += slice_rows(dataset, self.detectors, column_slices(dataset, self.by))
        return pd.DataFrame(rows, columns=SLICE_COLUMNS)

    @cached_property
    def by_length(self) -> pd.DataFrame:
        rows: list[dict] = []
        for dataset in self.datasets:
            rows += slice_rows(dataset, self.detectors, length_slices(dataset))
        return pd.DataFrame(rows, columns=SLICE_COLUMNS)

    def _estimates_of(self, seeds: Sequence[int]) -> dict[str, Estimate]:
        """By name, on each dataset where these detectors have both classes, and on each average of such datasets."""
        found = {}
        for dataset in self.datasets:
            if dataset.is_ranked[list(seeds)].all():
                values = [list(ranking_metrics(*dataset.sides(seed)).values()) for seed in seeds]
                draws = Bootstrap.mean([self._draws[dataset.name][seed] for seed in seeds])
                found[dataset.name] = Estimate(values_SM=np.array(values), draws=draws)
        for name, members in self.averages.items():
            known = [found[member] for member in members if member in found]
            if known:
                values_SM = np.mean([estimate.values_SM for estimate in known], axis=0)
                found[name] = Estimate(
                    values_SM=values_SM, draws=Bootstrap.mean([estimate.draws for estimate in known])
                )
        return found

    @cached_property
    def _estimates(self) -> dict[VariantKey, dict[str, Estimate]]:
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

    def _pairs(self) -> list[tuple[VariantKey, VariantKey]]:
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

    def differ_in_run(self, first: VariantKey, second: VariantKey) -> bool:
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


class Slice(NamedTuple):
    column: str
    value: str
    rows: np.ndarray


def _flagged_share(scores: np.ndarray, threshold: float | None) -> float:
    if threshold is None or len(scores) == 0:
        return np.nan
    return float(np.mean(scores > threshold))


def _known(values: np.ndarray) -> pd.Series:
    return pd.Series(values, dtype=float).dropna()


def metrics_row(dataset: Scored, number: int, detector: Detector, draws: Bootstrap | None) -> dict[str, Any]:
    """One row of `metrics.csv`. `number` is the detector's place in the dataset's arrays."""
    labels = dataset.labels[number]
    sides = dataset.sides(number)
    row = {
        "probe": detector.name,
        "aggregator": detector.aggregator,
        "streaming": detector.streaming,
        "site": detector.site,
        "seed": detector.seed,
        "dataset": dataset.name,
        "n_pos": len(sides.positives),
        "n_neg": len(sides.negatives),
        **ranking_metrics(sides.positives, sides.negatives),
    }
    interval = draws.interval() if draws else None
    for place, metric in enumerate(METRICS):
        row[f"{metric}_low"] = interval.low[place] if interval else np.nan
        row[f"{metric}_high"] = interval.high[place] if interval else np.nan
    row["variant"] = detector.variant
    row["parameters"] = detector.parameters
    row["threshold"] = detector.threshold
    is_new = ~dataset.seen_by(detector)
    new_sides = ByClass.of(dataset.scores.score[number, is_new], labels[is_new])
    row["fpr"] = _flagged_share(new_sides.negatives, detector.threshold)
    row["tpr"] = _flagged_share(new_sides.positives, detector.threshold)
    row["median_tokens_to_flag"] = _known(dataset.scores.flagged_at[number, labels == 1]).median()
    for measure in ("logit_variance", "probability_variance"):
        variances = ByClass.of(getattr(dataset.scores, measure)[number], labels)
        row[f"{measure}_pos"] = _known(variances.positives).mean()
        row[f"{measure}_neg"] = _known(variances.negatives).mean()
    row["category"] = detector.category
    row["run"] = detector.run
    row["layer"] = detector.layer
    row["n_unlabelled"] = int(np.sum(labels[: dataset.own_rows] < 0))
    if dataset.token_auroc is not None:
        row["token_auroc"] = dataset.token_auroc[number]
    return row


def scores_frame(dataset: Scored, number: int, detector: Detector) -> pd.DataFrame:
    """One detector's rows of `scores.csv`: all of the store's own, and the borrowed ones that count for it."""
    labels = pd.Series(dataset.labels[number], dtype="Int64")
    frame = pd.DataFrame(
        {
            "probe": detector.name,
            "dataset": dataset.name,
            "id": dataset.ids,
            "label": labels.mask(labels < 0),
            "score": dataset.scores.score[number],
        }
    )
    is_own = frame.index < dataset.own_rows
    return frame[is_own | (dataset.labels[number] == 1)]


def column_slices(dataset: Scored, columns: Sequence[str]) -> Iterator[Slice]:
    """The rows with each value of each column. Borrowed positives belong to every value."""
    borrowed = np.arange(dataset.own_rows, len(dataset.groups))
    for column in columns:
        if column not in dataset.store.column_names:
            continue
        values = pd.Series(dataset.texts(column)[: dataset.own_rows])
        for value, members in values.groupby(values):
            yield Slice(column=column, value=value, rows=np.concatenate([members.index, borrowed]))


def length_slices(dataset: Scored) -> Iterator[Slice]:
    """The rows in each range of lengths that has negatives."""
    is_negative = (dataset.labels == 0).any(axis=0)
    ranges = length_ranges(dataset.lengths)
    for value in ranges.categories:
        rows = np.flatnonzero(ranges == value)
        if is_negative[rows].any():
            yield Slice(column="tokens", value=value, rows=rows)


def _slice_threshold(detector: Detector, negatives: np.ndarray) -> float | None:
    if detector.threshold is None and len(negatives):
        return threshold_at_1pct_fpr(negatives)
    return detector.threshold


def slice_rows(dataset: Scored, detectors: Sequence[Detector], slices: Iterator[Slice]) -> Iterator[dict[str, Any]]:
    """Rows of `breakdowns.csv` or `by_length.csv`. A detector without a threshold gets the one for 1% FPR."""
    thresholds = [_slice_threshold(each, dataset.sides(number).negatives) for number, each in enumerate(detectors)]
    for part in slices:
        for number, detector in enumerate(detectors):
            sides = ByClass.of(dataset.scores.score[number, part.rows], dataset.labels[number, part.rows])
            yield {
                "probe": detector.name,
                "variant": detector.variant,
                "site": detector.site,
                "dataset": dataset.name,
                "column": part.column,
                "value": part.value,
                "n_pos": len(sides.positives),
                "n_neg": len(sides.negatives),
                **ranking_metrics(sides.positives, sides.negatives),
                "fpr": _flagged_share(sides.negatives, thresholds[number]),
                "tpr": _flagged_share(sides.positives, thresholds[number]),
                "threshold_from": "1% FPR on this dataset" if detector.threshold is None else "calibration",
                "category": detector.category,
            }
