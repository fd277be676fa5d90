"""The probes that would be deployed, judged as one detector: it flags an exchange when any of them does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actcache.storage import UNLABELLED
from probes.core import Probe
from probes.results.detector import Detector
from probes.results.intervals import Rate, rate_of
from probes.results.scored import Scored, Sides


@dataclass(frozen=True)
class Guard:
    numbers: Sequence[int]  # the members' places in a dataset's arrays
    members: Sequence[Detector]

    @property
    def probes(self) -> list[Probe]:
        return [member.probe for member in self.members if member.probe]

    @property
    def threshold(self) -> float | None:
        """What `scores` is compared with. None unless every member is calibrated."""
        if any(member.threshold is None for member in self.members):
            return None
        return self.members[0].threshold if len(self.members) == 1 else 0.0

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

    def sides(self, dataset: Scored) -> Sides:
        return Sides.of(self.scores(dataset), self.labels(dataset))

    def flag_rate(self, dataset: Scored, label: int) -> Rate | None:
        """How many rows with this label are flagged. None without such rows, or without a threshold."""
        rows = self.labels(dataset) == label
        if self.threshold is None or not rows.any():
            return None
        return rate_of(self.scores(dataset)[rows] > self.threshold, dataset.groups[rows])
