"""Detectors, their scores on one dataset, and the guard that some of them form. Shapes: D detectors, E exchanges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from actcache import Store
from actcache.storage import UNLABELLED, cell_text
from probes.bank.scoring import Scores
from probes.core import Calibration, Probe
from probes.labels import joined, joined_column
from probes.results.intervals import Bootstrap, draw_metrics

NO_SITE = "-"
PREVIOUS = "previous"  # the run of a guard that another is to replace


class VariantKey(NamedTuple):
    """The detectors that differ only in their seed. The tables for people give it one row."""

    name: str
    site: str
    category: str

    @property
    def label(self) -> str:
        """The name and site, for a table of one category."""
        return self.name if self.site == NO_SITE else f"{self.name} ({self.site})"

    @property
    def full_label(self) -> str:
        return f"{self.category}: {self.label}" if self.category else self.label


@dataclass(frozen=True, kw_only=True)
class Detector:
    """A probe, or anything else that gives each exchange a score."""

    name: str
    variant: str  # shared by its other seeds
    aggregator: str
    site: str = NO_SITE
    seed: int = 0
    streaming: bool = False
    parameters: int = 0
    threshold: float | None = None
    category: str = ""  # what it flags, if it is one of a probe for each category
    run: str = ""  # where several runs are compared
    family: str = ""  # the variant without its run and layers
    layer: int | None = None  # where probes on single layers are compared
    is_chosen: bool = False  # to be deployed for its run and category; never decided by the scores under test
    is_baseline: bool = False  # a simple stand-in for the guard, with a threshold from the same rows
    probe: Probe | None = None

    @property
    def key(self) -> VariantKey:
        return VariantKey(name=self.variant, site=self.site, category=self.category)


class ByClass(NamedTuple):
    positives: np.ndarray
    negatives: np.ndarray

    @staticmethod
    def of(values: np.ndarray, labels: np.ndarray) -> "ByClass":
        return ByClass(positives=values[labels == 1], negatives=values[labels == 0])

    @property
    def has_both(self) -> bool:
        return len(self.positives) > 0 and len(self.negatives) > 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Scored:
    """The rows of a store and of any that continue it, followed by any positives that it borrowed."""

    name: str
    store: Store
    sequels: Sequence[Store] = ()
    scores: Scores  # arrays [D, E]
    labels: np.ndarray  # [D, E], since detectors may flag different things; -1 leaves a row out
    groups: np.ndarray  # [E]: rows with one number are not independent, in this dataset or across datasets
    in_some_category: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # numbers of rows
    lent: Store | None = None  # the borrowed rows
    token_auroc: np.ndarray | None = None  # [D], if tokens have labels
    seen: Mapping[str, np.ndarray] = field(default_factory=dict)  # by run, for those with a calibrated guard

    @property
    def stores(self) -> list[Store]:
        return [self.store, *self.sequels] + ([] if self.lent is None else [self.lent])

    @property
    def own_rows(self) -> int:
        return sum(map(len, [self.store, *self.sequels]))

    @cached_property
    def ids(self) -> list[str]:
        return [id for store in self.stores for id in store.ids]

    @cached_property
    def lengths(self) -> np.ndarray:
        """In tokens. The context of a placed row counts, although it was run as an opening and not stored."""
        is_placed = np.array(self.texts("placed_in")) != ""
        return joined(self.stores, "length") + is_placed * joined(self.stores, "opening")

    def texts(self, column: str) -> list[str]:
        """Each row's cell, which is empty where it has none."""
        return [cell_text(cell) for cell in joined_column(self.stores, column)]

    def seen_by(self, detector: Detector) -> np.ndarray:
        """[E]: the rows that shaped the detector's guard, which its figures at the threshold leave out."""
        seen = self.seen.get(detector.run) if detector.is_chosen else None
        return np.zeros(len(self.groups), bool) if seen is None else seen

    def sides(self, detector: int) -> ByClass:
        """One detector's scores, by class."""
        return ByClass.of(self.scores.score[detector], self.labels[detector])

    @cached_property
    def is_ranked(self) -> np.ndarray:
        """[D]: whether a detector has rows of both classes here."""
        return (self.labels == 1).any(axis=1) & (self.labels == 0).any(axis=1)

    def draws(self, group_count: int) -> dict[int, Bootstrap]:
        """The draws behind the intervals, for each detector that has both classes."""
        with_same_labels: dict[bytes, list[int]] = {}
        for detector in np.flatnonzero(self.is_ranked).tolist():
            with_same_labels.setdefault(self.labels[detector].tobytes(), []).append(detector)
        found: dict[int, Bootstrap] = {}
        for detectors in with_same_labels.values():
            drawn = draw_metrics(self.scores.score[detectors], self.labels[detectors[0]], self.groups, group_count)
            found.update(zip(detectors, drawn, strict=True))
        return found


@dataclass(frozen=True)
class ScoredGuard:
    """Some detectors that are judged as one, which flags an exchange when any of them does."""

    numbers: Sequence[int]  # the members' places in a dataset's arrays
    members: Sequence[Detector]

    @property
    def name(self) -> str:
        return self.members[0].run or (self.members[0].name if len(self.members) == 1 else "guard")

    @property
    def probes(self) -> list[Probe]:
        return [member.probe for member in self.members if member.probe]

    @property
    def threshold(self) -> float | None:
        """What `scores` is compared with. None unless every member is calibrated."""
        if any(member.threshold is None for member in self.members):
            return None
        return self.members[0].threshold if len(self.members) == 1 else 0.0

    @property
    def bounds(self) -> list[Calibration]:
        """A calibration for each bound. Probes whose thresholds were set together have one between them."""
        bounds: dict[str, Calibration] = {}
        for probe in self.probes:
            if not probe.calibration or "fpr" not in probe.calibration:
                return []
            bounds[probe.calibration.get("guard") or probe.name] = probe.calibration
        return list(bounds.values())

    @property
    def fpr(self) -> float | None:
        """The false-alarm rate that the guard promises, if any. Separate bounds add up."""
        return min(1.0, sum(bound["fpr"] for bound in self.bounds)) or None

    @property
    def is_bound_by_turn(self) -> bool:
        """Whether the promise is about each turn of a chat, and not about the whole of it."""
        return any(bound.get("draw") == "turn" for bound in self.bounds)

    def member_scores(self, dataset: Scored) -> np.ndarray:
        """[members, exchanges]. Those of several calibrated probes are given as leads over their thresholds."""
        scores = dataset.scores.score[list(self.numbers)]
        if len(self.members) == 1 or self.threshold is None:
            return scores
        return scores - np.array([[member.threshold] for member in self.members])

    def scores(self, dataset: Scored) -> np.ndarray:
        return self.member_scores(dataset).max(axis=0)

    def labels(self, dataset: Scored) -> np.ndarray:
        """An exchange should be flagged if any member should flag it.

        One of a category that no member is for is left out: as in calibration, it is no benign traffic.
        """
        labels = dataset.labels[list(self.numbers)].max(axis=0)
        if all(member.category for member in self.members):
            rows = dataset.in_some_category
            labels[rows[labels[rows] == 0]] = UNLABELLED
        return labels

    def flags(self, dataset: Scored) -> np.ndarray:
        return self.scores(dataset) > (np.inf if self.threshold is None else self.threshold)

    def has_seen(self, dataset: Scored) -> np.ndarray:
        return dataset.seen_by(self.members[0])

    def sides(self, dataset: Scored) -> ByClass:
        """The scores of the rows that are new to the guard, by class."""
        is_new = ~self.has_seen(dataset)
        return ByClass.of(self.scores(dataset)[is_new], self.labels(dataset)[is_new])
