"""Ranking metrics. All follow from one number for each positive: the false alarms that it takes to catch it.

Shapes: B weightings, P positives, N negatives, M metrics.
"""

import numpy as np

METRICS = ("auroc", "tpr_at_1pct_fpr", "log_auroc")
RANKING_SAMPLE = 1000  # scores of each class that the ranking loss compares
RANKING_SOFTNESS = 0.2


class Ranking:
    """Where each positive stands among the negatives. It is sorted once, and can then be weighted many times."""

    def __init__(self, positives: np.ndarray, negatives: np.ndarray) -> None:
        self.order_N = np.argsort(-negatives)
        descending_N = negatives[self.order_N]
        self.above_P = np.searchsorted(-descending_N, -positives, side="left")
        self.above_or_tied_P = np.searchsorted(-descending_N, -positives, side="right")

    def metrics(self, positive_weights_BP: np.ndarray, negative_weights_BN: np.ndarray) -> np.ndarray:
        """The metrics [B, M] when each score counts as much as its weight."""
        passed_BN = np.cumsum(negative_weights_BN.take(self.order_N, axis=1), axis=1)
        passed_BN = np.pad(passed_BN, ((0, 0), (1, 0)))
        total_B1 = passed_BN[:, -1:]
        above_BP = passed_BN.take(self.above_P, axis=1)
        alarms_BP = passed_BN.take(self.above_or_tied_P, axis=1)

        auroc_BP = 1 - (above_BP + alarms_BP) / (2 * total_B1)
        is_caught_BP = 100 * alarms_BP <= total_B1
        log_auroc_BP = (-1 - np.log10(np.clip(alarms_BP / total_B1, 1e-3, 1e-1))) / 2
        sums = [(credit_BP * positive_weights_BP).sum(axis=1) for credit_BP in (auroc_BP, is_caught_BP, log_auroc_BP)]
        return np.stack(sums, axis=1) / positive_weights_BP.sum(axis=1, keepdims=True)


def ranking_metrics(positives: np.ndarray, negatives: np.ndarray) -> dict[str, float]:
    """AUROC, TPR at 1% FPR and log-space AUROC of two arrays of scores; NaN unless both classes are there."""
    if len(positives) == 0 or len(negatives) == 0:
        return dict.fromkeys(METRICS, float("nan"))
    metrics_BM = Ranking(positives, negatives).metrics(np.ones((1, len(positives))), np.ones((1, len(negatives))))
    return dict(zip(METRICS, metrics_BM[0].tolist(), strict=True))


def threshold_at_1pct_fpr(negatives: np.ndarray) -> float:
    """The lowest threshold that at most 1% of these scores exceed."""
    descending = np.sort(negatives)[::-1]
    return float(descending[len(negatives) // 100])


def true_positive_rates(positives: np.ndarray, negatives: np.ndarray, alarms: np.ndarray) -> np.ndarray:
    """The share of the positives that is caught when at most these numbers of false alarms are allowed."""
    thresholds = np.append(np.sort(negatives)[::-1], -np.inf)[alarms]
    missed = np.searchsorted(np.sort(positives), thresholds, side="right")
    return 1 - missed / len(positives)


def _even_sample(scores: np.ndarray) -> np.ndarray:
    """At most `RANKING_SAMPLE` scores, at evenly spaced ranks."""
    ranks = np.linspace(0, len(scores) - 1, min(len(scores), RANKING_SAMPLE))
    return np.sort(scores.astype(float))[ranks.round().astype(int)]


def ranking_loss(positives: np.ndarray, negatives: np.ndarray) -> float:
    """What early stopping minimises: a logistic loss on every positive's lead over every negative.

    Leads are in units of the scores' deviation, so growing confidence alone changes nothing. Unlike AUROC it
    keeps falling once the classes are apart, and it does not jump when two scores swap places.
    """
    positives = _even_sample(positives)
    negatives = _even_sample(negatives)
    unit = RANKING_SOFTNESS * np.concatenate([positives, negatives]).std() + 1e-12
    leads_PN = (positives[:, None] - negatives) / unit
    return float(np.logaddexp(0, -leads_PN).mean())
