"""A probe settles the clear cases and passes the rest to a costlier judge."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata


@dataclass(frozen=True)
class Cascade:
    """Probe scores above `low` and up to `high` are escalated. Higher ones are flagged, lower ones pass."""

    low: float
    high: float

    @staticmethod
    def choose(scores: np.ndarray, labels: np.ndarray, share: float, fpr: float = 0.01) -> "Cascade":
        """The band that holds `share` of these validation scores.

        The probe is least sure near its threshold at `fpr`, so the band has as many scores below that threshold as
        above it. Where one side runs out, the band takes more from the other.
        """
        negatives_from_highest = np.sort(scores[labels == 0])[::-1]
        threshold = negatives_from_highest[int(fpr * len(negatives_from_highest))]
        passed = int((scores <= threshold).sum())
        escalated = round(share * len(scores))
        below_band = int(np.clip(passed - escalated // 2, 0, len(scores) - escalated))
        # edges[n] is the bound that the n lowest scores do not exceed.
        edges = np.concatenate([[-np.inf], np.sort(scores)[:-1], [np.inf]])
        return Cascade(low=float(edges[below_band]), high=float(edges[below_band + escalated]))

    def escalates(self, scores: np.ndarray) -> np.ndarray:
        return (scores > self.low) & (scores <= self.high)

    def ranks(self, scores: np.ndarray, verdicts: np.ndarray) -> np.ndarray:
        """One ranking of all exchanges: by the probe outside the band, by the judge's `verdicts` within it."""
        inside = self.escalates(scores)
        below_band = (scores <= self.low).sum()
        ranks = rankdata(scores)
        ranks[inside] = below_band + rankdata(verdicts[inside])
        return ranks
