"""Scores on datasets, and every table that follows from them. Nothing here needs a probe's weights."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from actcache import Exchange, Store
from actcache.storage import cell_text
from probes.bank.scoring import Scores
from probes.core.probe import Probe
from probes.results.metrics import METRICS, bootstrap, interval, ranking_metrics

Table = list[dict[str, Any]]
Key = tuple[str, str]  # a variant and a site

AVERAGE = "average"
LENGTH_EDGES = (32, 128, 512, 2048)  # tokens
MOST_PAIRED = 24  # variants and sites; past that, only pairs within a site and pairs with the best


@dataclass(frozen=True)
class Detector:
    """One row of the tables: a probe, or anything else that scores exchanges."""

    name: str
    variant: str
    aggregator: str
    site: str
    seed: int
    streaming: bool
    parameters: int
    threshold: float | None = None
    curves: dict[str, list[float]] = field(default_factory=dict)  # train and val loss by epoch
    best_epoch: int | None = None

    @staticmethod
    def of(probe: Probe) -> "Detector":
        return Detector(
            name=probe.name,
            variant=probe.variant,
            aggregator=probe.aggregator.name,
            site=probe.features.site,
            seed=probe.seed,
            streaming=probe.aggregator.streaming,
            parameters=probe.weight.numel() + probe.bias.numel() + probe.head.numel(),
            threshold=probe.threshold,
            curves=probe.training.get("curves", {}),
            best_epoch=probe.training.get("best_epoch"),
        )


@dataclass(frozen=True, eq=False)
class Scored:
    """One dataset: a store's rows, then any positives that it borrowed."""

    name: str
    stores: tuple[Store, ...]
    scores: Scores  # [detectors, exchanges]

    def array(self, name: str) -> np.ndarray:
        return np.concatenate([store.array(name) for store in self.stores])

    @cached_property
    def labels(self) -> np.ndarray:
        return self.array("label")

    @cached_property
    def ids(self) -> list[str]:
        return [id for store in self.stores for id in store.ids]

    @property
    def lender(self) -> Store | None:
        return self.stores[1] if len(self.stores) > 1 else None

    def exchange(self, row: int) -> Exchange:
        own = len(self.stores[0])
        return self.stores[0][row] if row < own else self.stores[1][row - own]

    def text(self, row: int) -> str:
        return self.exchange(row).text

    def sides(self, rows: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The scores [detectors, exchanges] of the positives and of the negatives."""
        return self.scores.score[:, rows & (self.labels == 1)], self.scores.score[:, rows & (self.labels == 0)]

    @cached_property
    def resampled(self) -> np.ndarray:
        """[detectors, resamples, metrics]."""
        return bootstrap(*self.sides())

    def borrow(self, lender: "Scored") -> "Scored":
        rows = np.flatnonzero(lender.labels == 1)
        scores = Scores(
            *(np.concatenate([own, lent[:, rows]], 1) for own, lent in zip(self.scores, lender.scores, strict=True))
        )
        return replace(self, stores=(self.stores[0], lender.stores[0].select(rows)), scores=scores)


def known_mean(values: np.ndarray) -> float:
    """The mean of the values that are not NaN."""
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else np.nan


def _rate(scores: np.ndarray, threshold: float | None) -> float:
    return np.nan if threshold is None else known_mean((scores > threshold).astype(float))


@dataclass(eq=False)
class Results:
    detectors: list[Detector]
    datasets: list[Scored]
    by: Sequence[str] = ()  # columns to break the figures down by
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def variants(self) -> dict[Key, list[int]]:
        """The detectors of each variant and site: its seeds."""
        found: dict[Key, list[int]] = {}
        for number, detector in enumerate(self.detectors):
            twin = [
                n for n in found.get((detector.variant, detector.site), []) if self.detectors[n].seed == detector.seed
            ]
            found.setdefault((detector.name if twin else detector.variant, detector.site), []).append(number)
        return found

    @cached_property
    def ranked(self) -> list[Scored]:
        """The datasets that have both classes."""
        return [dataset for dataset in self.datasets if len(np.unique(dataset.labels)) == 2]

    def _each(self) -> Iterator[tuple[Scored, int, Detector]]:
        return ((dataset, *pair) for dataset in self.datasets for pair in enumerate(self.detectors))

    @cached_property
    def metrics(self) -> Table:
        """A row for each detector and dataset."""
        table = []
        for dataset, number, detector in self._each():
            scores, is_positive = Scores(*(array[number] for array in dataset.scores)), dataset.labels == 1
            positives, negatives = scores.score[is_positive], scores.score[~is_positive]
            low, high = interval(dataset.resampled[number]).tolist()
            caught = scores.flagged_at[is_positive & ~np.isnan(scores.flagged_at)]
            table.append(
                {"probe": detector.name, "aggregator": detector.aggregator, "streaming": detector.streaming}
                | {"site": detector.site, "seed": detector.seed, "dataset": dataset.name}
                | {"n_pos": len(positives), "n_neg": len(negatives), **ranking_metrics(positives, negatives)}
                | {
                    f"{name}_{end}": ends[n]
                    for n, name in enumerate(METRICS)
                    for end, ends in (("low", low), ("high", high))
                }
                | {"variant": detector.variant, "parameters": detector.parameters, "threshold": detector.threshold}
                | {"fpr": _rate(negatives, detector.threshold), "tpr": _rate(positives, detector.threshold)}
                | {"median_tokens_to_flag": float(np.median(caught)) if len(caught) else np.nan}
                | {
                    f"{measure}_{side}": known_mean(getattr(scores, measure)[rows])
                    for measure in ("logit_variance", "probability_variance")
                    for side, rows in (("pos", is_positive), ("neg", ~is_positive))
                }
            )
        return table

    def column(self, name: str) -> np.ndarray:
        """A column of `metrics` as [datasets, detectors]."""
        return np.array([row[name] for row in self.metrics], float).reshape(len(self.datasets), -1)

    @cached_property
    def scores(self) -> Table:
        return [
            {"probe": detector.name, "dataset": dataset.name, "id": id, "label": label, "score": score}
            for dataset, number, detector in self._each()
            for id, label, score in zip(
                dataset.ids, dataset.labels.tolist(), dataset.scores.score[number].tolist(), strict=True
            )
        ]

    @cached_property
    def _estimates(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each ranked dataset and their average: the metrics [detectors, 3], and resampled [detectors, B, 3]."""
        points = np.stack([self.column(name) for name in METRICS], -1)
        found = {dataset.name: (points[self.datasets.index(dataset)], dataset.resampled) for dataset in self.ranked}
        if len(found) > 1:
            point, resampled = (np.mean(arrays, 0) for arrays in zip(*found.values(), strict=True))
            found[AVERAGE] = point, resampled
        return found

    @property
    def overall(self) -> str | None:
        """The dataset that stands for all: the average, or the only one with both classes."""
        return next(reversed(self._estimates), None)

    @cached_property
    def standings(self) -> list[Key]:
        """The variants, best first by overall log-space AUROC."""
        if self.overall is None:
            return list(self.variants)
        point = self._estimates[self.overall][0][:, METRICS.index("log_auroc")]
        return sorted(self.variants, key=lambda key: -point[self.variants[key]].mean())

    @cached_property
    def summary(self) -> Table:
        """For each variant, site, dataset and metric: the mean and deviation over seeds, and the mean's interval."""
        return [
            {"variant": variant, "site": site, "streaming": self.detectors[seeds[0]].streaming, "seeds": len(seeds)}
            | {"dataset": dataset, "metric": metric, "mean": float(point[seeds, n].mean())}
            | {"deviation": float(point[seeds, n].std(ddof=1)) if len(seeds) > 1 else np.nan}
            | dict(zip(("low", "high"), interval(resampled[seeds, :, n].mean(0)).tolist(), strict=True))
            for (variant, site), seeds in self.variants.items()
            for dataset, (point, resampled) in self._estimates.items()
            for n, metric in enumerate(METRICS)
        ]

    @cached_property
    def differences(self) -> Table:
        """Paired intervals for `first` minus `second`, each a mean over its seeds."""
        table = []
        for dataset, (point, resampled) in self._estimates.items():
            means = {key: (point[seeds].mean(0), resampled[seeds].mean(0)) for key, seeds in self.variants.items()}
            for first, second in self._pairs:
                gap, (low, high) = means[first][0] - means[second][0], interval(means[first][1] - means[second][1])
                table += [
                    {"first": first[0], "first_site": first[1], "second": second[0], "second_site": second[1]}
                    | {"dataset": dataset, "metric": metric, "difference": float(gap[n])}
                    | {"low": float(low[n]), "high": float(high[n]), "clear": bool(low[n] > 0 or high[n] < 0)}
                    for n, metric in enumerate(METRICS)
                ]
        return table

    @cached_property
    def _pairs(self) -> list[tuple[Key, Key]]:
        at_site = Counter(site for _, site in self.variants)
        return [
            (first, second)
            for second, first in combinations(self.variants, 2)
            if len(self.variants) <= MOST_PAIRED
            or self.standings[0] in (first, second)
            or (first[1] == second[1] and at_site[first[1]] <= MOST_PAIRED)
        ]

    def _slices(self, dataset: Scored) -> Iterator[tuple[str, str, np.ndarray]]:
        """Each column, value, and the mask of its rows. Borrowed positives belong to every value."""
        own = dataset.stores[0]
        borrowed = np.ones(len(dataset.labels) - len(own), bool)
        for column in self.by:
            if column in own.column_names:
                values = np.array([cell_text(value) for value in own.column(column)])
                for value in np.unique(values).tolist():
                    yield column, value, np.concatenate([values == value, borrowed])

    def _sliced(self, dataset: Scored, rows: np.ndarray, **names: str) -> Table:
        table = []
        for detector, positives, negatives, all_negatives in zip(
            self.detectors, *dataset.sides(rows), dataset.sides()[1], strict=True
        ):
            threshold = detector.threshold
            if threshold is None and len(all_negatives):
                threshold = float(np.sort(all_negatives)[::-1][len(all_negatives) // 100])
            table.append(
                {
                    "probe": detector.name,
                    "variant": detector.variant,
                    "site": detector.site,
                    "dataset": dataset.name,
                    **names,
                }
                | {"n_pos": len(positives), "n_neg": len(negatives), **ranking_metrics(positives, negatives)}
                | {"fpr": _rate(negatives, threshold), "tpr": _rate(positives, threshold)}
                | {"threshold_from": "1% FPR on this dataset" if detector.threshold is None else "calibration"}
            )
        return table

    @cached_property
    def breakdowns(self) -> Table:
        return [
            row
            for dataset in self.datasets
            for column, value, rows in self._slices(dataset)
            for row in self._sliced(dataset, rows, column=column, value=value)
        ]

    @cached_property
    def by_length(self) -> Table:
        """As `breakdowns`, for ranges of length in tokens that have negatives."""
        table = []
        for dataset in self.datasets:
            lengths = dataset.array("length")
            for low, high in zip((1, *LENGTH_EDGES), (*LENGTH_EDGES, np.inf), strict=True):
                if ((rows := (lengths >= low) & (lengths < high)) & (dataset.labels == 0)).any():
                    value = f"{low} or more" if high == np.inf else f"{low} to {high - 1}"
                    table += self._sliced(dataset, rows, column="tokens", value=value)
        return table

    @property
    def notes(self) -> list[str]:
        """What a reader must know to trust the figures."""
        notes = list(self.warnings)
        if lent := [(dataset.name, dataset.lender.name) for dataset in self.datasets if dataset.lender]:
            notes.append(f"The positives of {', '.join(name for name, _ in lent)} are lent by {lent[0][1]}.")
        for dataset in self.datasets:
            negatives = int((dataset.labels == 0).sum())
            if dataset not in self.ranked:
                remedy = " Lend it positives with --positives." if negatives else ""
                notes.append(f"{dataset.name} has one class only, so it cannot be ranked.{remedy}")
            elif negatives < 100:
                notes.append(
                    f"{dataset.name} has {negatives} negatives, too few to resolve 1% FPR (100 are needed): "
                    "its TPR is that with no false alarm, and its log-space AUROC is rough."
                )
        if few := [f"{each.name} ({n})" for each in self.ranked if 100 <= (n := int((each.labels == 0).sum())) < 1000]:
            notes.append(
                f"Too few negatives to resolve 0.1% FPR, where log-space AUROC starts (1,000): {', '.join(few)}."
            )
        return notes
