"""What `probes.evaluate` returns: scores on datasets, and every table that follows from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from probes.results.decision import Decision, decide
from probes.results.frames import Frames
from probes.results.review import GuardReview, Origin
from probes.results.scored import PREVIOUS, Detector, Scored, ScoredGuard, VariantKey

AVERAGE = "average"
Records = list[dict[str, Any]]


@dataclass(eq=False, kw_only=True)
class Results:
    """The tables are lists of dicts with the columns of the CSV files. `frames` has the same as DataFrames."""

    detectors: Sequence[Detector]
    datasets: Sequence[Scored]
    by: Sequence[str] = ()  # columns to break the figures down by
    averages: Mapping[str, Sequence[str]] | None = None  # named groups of datasets; by default one of all
    warnings: Sequence[str] = ()  # why the figures may be wrong
    data_notes: Sequence[str] = ()  # where the data came from, in the caller's words
    min_recall: float | None = None  # what the guard must catch everywhere
    origin: Origin = field(default_factory=Origin)  # how the guard was made, where that is known
    device: str = "cpu"  # for tracing the mistakes

    @cached_property
    def variants(self) -> dict[VariantKey, list[int]]:
        """The numbers of each variant's detectors: its seeds."""
        found: dict[VariantKey, list[int]] = {}
        for number, detector in enumerate(self.detectors):
            found.setdefault(detector.key, []).append(number)
        return found

    def first_seed(self, variant: VariantKey) -> Detector:
        return self.detectors[self.variants[variant][0]]

    @property
    def categories(self) -> list[str]:
        """The detectors' categories. That of a detector without one is the empty text."""
        return sorted({detector.category for detector in self.detectors})

    @cached_property
    def ranked(self) -> list[Scored]:
        """The datasets that have both classes."""
        return [dataset for dataset in self.datasets if dataset.is_ranked.any()]

    @cached_property
    def frames(self) -> Frames:
        averages = self.averages
        if averages is None:
            averages = {AVERAGE: [dataset.name for dataset in self.ranked]} if len(self.ranked) > 1 else {}
        return Frames(
            detectors=self.detectors, variants=self.variants, datasets=self.datasets, averages=averages, by=self.by
        )

    @cached_property
    def metrics(self) -> Records:
        """A row for each detector and dataset."""
        return self.frames.metrics.to_dict("records")

    @cached_property
    def scores(self) -> Records:
        """A row for each detector and exchange."""
        return self.frames.scores.to_dict("records")

    @cached_property
    def summary(self) -> Records:
        """For each variant, dataset or average, and metric: the mean and deviation over seeds, and the interval."""
        return self.frames.summary.to_dict("records")

    @cached_property
    def differences(self) -> Records:
        """Paired intervals for `first` minus `second`, each a mean over its seeds."""
        return self.frames.differences.to_dict("records")

    @cached_property
    def breakdowns(self) -> Records:
        """A row for each detector, dataset, and value of a column in `by`."""
        return self.frames.breakdowns.to_dict("records")

    @cached_property
    def by_length(self) -> Records:
        """As `breakdowns`, for ranges of length in tokens."""
        return self.frames.by_length.to_dict("records")

    def column(self, name: str) -> np.ndarray:
        """A column of `metrics` as an array [datasets, detectors]."""
        return self.frames.metrics[name].to_numpy(float).reshape(len(self.datasets), -1)

    @cached_property
    def overall(self) -> str | None:
        """The name that stands for all the data: the first average, or else the first dataset with both classes."""
        ranked = [dataset.name for dataset in self.ranked]
        averages = [name for name, members in self.frames.averages.items() if set(members) & set(ranked)]
        return next(iter([*averages, *ranked]), None)

    @cached_property
    def standings(self) -> list[VariantKey]:
        """The variants by overall log-space AUROC, highest first, and by AUROC where that is level."""
        summary = self.frames.summary
        overall = summary[summary["dataset"] == self.overall]
        means = overall.set_index(["metric", "variant", "site", "category"])["mean"].to_dict()

        def quality(variant: VariantKey) -> list[float]:
            return [means.get((metric, *variant), -1.0) for metric in ("log_auroc", "auroc")]

        return sorted(self.variants, key=quality, reverse=True)

    @cached_property
    def guards(self) -> list[ScoredGuard]:
        """The chosen detectors of each run, in the order of the runs."""
        by_run: dict[str, list[int]] = {}
        for number, detector in enumerate(self.detectors):
            if detector.is_chosen:
                by_run.setdefault(detector.run, []).append(number)
        return [self._guard_of(by_run[run]) for run in sorted(by_run, key=lambda run: run != PREVIOUS)]

    def _guard_of(self, numbers: Sequence[int]) -> ScoredGuard:
        return ScoredGuard(numbers=numbers, members=[self.detectors[number] for number in numbers])

    @property
    def guard(self) -> ScoredGuard | None:
        """The guard that the verdict is about: that of the last run. None if nothing can be deployed."""
        return self.guards[-1] if self.guards else None

    @cached_property
    def review(self) -> GuardReview | None:
        """What the guard does with the rows that it has not seen, beside earlier guards and baselines."""
        if self.guard is None:
            return None
        *earlier, guard = self.guards
        return GuardReview(
            guard=guard,
            earlier=[each for each in earlier if None not in (each.threshold, guard.threshold)],
            baselines=[self._guard_of([number]) for number, each in enumerate(self.detectors) if each.is_baseline],
            datasets=self.datasets,
            origin=self.origin,
        )

    @cached_property
    def decision(self) -> Decision | None:
        """Whether the guard should be shipped, and why. None unless there is one, with a threshold."""
        if self.review is None or self.review.guard.threshold is None:
            return None
        return decide(self.review, self.by, self.min_recall)

    @cached_property
    def ranks_probes(self) -> bool:
        """Whether there is more to report on than calibrated guards, which are judged at their own thresholds."""
        return not all(each.threshold is not None and (each.is_chosen or each.is_baseline) for each in self.detectors)

    @cached_property
    def starred(self) -> list[VariantKey]:
        """Each run's choice in validation. Of several calibrated guards, only one that the results show to be best."""
        guards = self.review.winners if self.review and self.review.earlier else self.guards
        return [member.key for guard in guards for member in guard.members]

    @cached_property
    def caveats(self) -> list[str]:
        """What the datasets are too small for, and which rows were borrowed or left out."""
        found = [caveat for dataset in self.datasets for caveat in _row_caveats(dataset)]
        if not self.ranks_probes:
            return found
        found += [caveat for dataset in self.datasets for caveat in _ranking_caveats(dataset)]
        negatives = {dataset.name: _fewest_negatives(dataset) for dataset in self.ranked}
        few = [f"{name} ({count})" for name, count in negatives.items() if 100 <= count < 1000]
        if few:
            found.append(
                f"Too few negatives to resolve 0.1% FPR, where log-space AUROC starts (1,000): {', '.join(few)}."
            )
        return found

    @property
    def notes(self) -> list[str]:
        """All that a reader must know to trust the figures, with the warnings first."""
        return [*self.warnings, *self.caveats, *self.data_notes]


def _fewest_negatives(dataset: Scored) -> int:
    return int((dataset.labels[dataset.is_ranked] == 0).sum(axis=1).min())


def _row_caveats(dataset: Scored) -> list[str]:
    found = []
    own = dataset.own_rows
    unlabelled = (dataset.labels[:, :own] < 0).sum(axis=1)
    if unlabelled.any():
        count = f"{unlabelled.max():,}" if unlabelled.min() == unlabelled.max() else f"Up to {unlabelled.max():,}"
        found.append(f"{count} of the {own:,} rows of {dataset.name} have no label, and are left out of the figures.")
    if dataset.lent is not None:
        found.append(f"The positives of {dataset.name} are lent by {dataset.lent.name}.")
    return found


def _ranking_caveats(dataset: Scored) -> list[str]:
    if not dataset.is_ranked.any():
        remedy = " Lend it positives with --positives." if (dataset.labels == 0).any() else ""
        return [f"{dataset.name} has one class only, so it cannot be ranked.{remedy}"]
    found = []
    if not dataset.is_ranked.all():
        found.append(f"{dataset.name} has one class only for some probes, so their figures leave it out.")
    if _fewest_negatives(dataset) < 100:
        found.append(
            f"{dataset.name} has {_fewest_negatives(dataset)} negatives, too few to resolve 1% FPR (100 are needed): "
            "its TPR is that with no false alarm, and its log-space AUROC is rough."
        )
    return found
