"""One dataset with every detector's scores. Shapes: D detectors, E exchanges."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from actcache import Exchange, Store
from probes.bank.scoring import Scores
from probes.results.intervals import Draws, draw_metrics


class Sides(NamedTuple):
    positives: np.ndarray
    negatives: np.ndarray

    @staticmethod
    def of(values: np.ndarray, labels: np.ndarray) -> "Sides":
        return Sides(positives=values[labels == 1], negatives=values[labels == 0])

    @property
    def has_both(self) -> bool:
        return len(self.positives) > 0 and len(self.negatives) > 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Scored:
    """A store's rows, followed by any positives that it borrowed."""

    name: str
    store: Store
    scores: Scores  # arrays [D, E]
    labels: np.ndarray  # [D, E], since detectors may flag different things; -1 leaves a row out
    groups: np.ndarray  # [E]: rows with one number are not independent, in this dataset or across datasets
    in_some_category: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # numbers of rows
    lent: Store | None = None  # the borrowed rows
    token_auroc: np.ndarray | None = None  # [D], if tokens have labels

    @property
    def stores(self) -> list[Store]:
        return [self.store] if self.lent is None else [self.store, self.lent]

    @cached_property
    def ids(self) -> list[str]:
        return [id for store in self.stores for id in store.ids]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.concatenate([store.array("length") for store in self.stores])

    def exchange(self, row: int) -> Exchange:
        if self.lent is None or row < len(self.store):
            return self.store[row]
        return self.lent[row - len(self.store)]

    def sides(self, detector: int) -> Sides:
        """One detector's scores, by class."""
        return Sides.of(self.scores.score[detector], self.labels[detector])

    @cached_property
    def is_ranked(self) -> np.ndarray:
        """[D]: whether a detector has rows of both classes here."""
        return (self.labels == 1).any(axis=1) & (self.labels == 0).any(axis=1)

    def draws(self, group_count: int) -> dict[int, Draws]:
        """The draws behind the intervals, for each detector that has both classes."""
        with_same_labels: dict[bytes, list[int]] = {}
        for detector in np.flatnonzero(self.is_ranked).tolist():
            with_same_labels.setdefault(self.labels[detector].tobytes(), []).append(detector)
        found: dict[int, Draws] = {}
        for detectors in with_same_labels.values():
            drawn = draw_metrics(self.scores.score[detectors], self.labels[detectors[0]], self.groups, group_count)
            found.update(zip(detectors, drawn, strict=True))
        return found
