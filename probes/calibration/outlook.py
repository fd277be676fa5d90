"""How much recall more benign exchanges would buy."""

from typing import Any

import numpy as np

from probes.core.bounds import allowed_alarms

FACTORS = (1, 3, 10)


def recall_outlook(
    benign: np.ndarray, positives: np.ndarray, threshold: float, fpr: float, confidence: float
) -> list[dict[str, Any]]:
    """The share of these positives that is caught now, and an estimate of it with several times the negatives.

    To be sure of its bound from n negatives, a threshold aims at a rate of (k + 1) / (n + 1), below `fpr`. With more
    it aims closer to `fpr`, and the benign scores at hand show how far the threshold would fall.
    """

    def aimed_rate(negatives: int) -> float:
        return (allowed_alarms(negatives, fpr, confidence) + 1) / (negatives + 1)

    highest_first = np.sort(benign)[::-1].clip(min=-1e30)
    rank_now = max(1, int((benign >= threshold).sum()))  # a shared threshold may be above all of one probe's scores
    outlook = []
    for factor in FACTORS:
        negatives = factor * len(benign)
        rank = max(rank_now, rank_now * aimed_rate(negatives) / aimed_rate(len(benign)))
        lowered = np.interp(rank, np.arange(rank_now, len(benign) + 1), highest_first[rank_now - 1 :])
        recall = (positives > (threshold if factor == 1 else lowered)).mean()
        outlook.append({"negatives": negatives, "recall": float(recall)})
    return outlook
