"""Ranking metrics. All follow from one number for each positive: the false alarms that it takes to catch it."""

import numpy as np

METRICS = ("auroc", "tpr_at_1pct_fpr", "log_auroc")
RESAMPLES = 1000
RANKING_SAMPLE, RANKING_SOFTNESS = 1000, 0.2


def weighted_metrics(
    positives: np.ndarray, negatives: np.ndarray, pos_BP: np.ndarray, neg_BN: np.ndarray
) -> np.ndarray:
    """The metrics [B, 3] when each score is counted as often as its weight says."""
    order = np.argsort(-negatives)
    passed_BN = np.pad(np.cumsum(neg_BN[:, order], 1), ((0, 0), (1, 0)))
    above_BP, level_BP = (
        passed_BN[:, np.searchsorted(-negatives[order], -positives, side)] for side in ("left", "right")
    )
    total_B1 = passed_BN[:, -1:]
    each = (
        1 - (above_BP + level_BP) / (2 * total_B1),
        level_BP * 100 <= total_B1,
        (-1 - np.log10(np.clip(level_BP / total_B1, 1e-3, 1e-1))) / 2,
    )
    return np.stack([(credit_BP * pos_BP).sum(1) for credit_BP in each], 1) / pos_BP.sum(1, keepdims=True)


def ranking_metrics(positives: np.ndarray, negatives: np.ndarray) -> dict[str, float]:
    """AUROC, TPR at 1% FPR and log-space AUROC; NaN unless both classes are there."""
    if not (len(positives) and len(negatives)):
        return dict.fromkeys(METRICS, float("nan"))
    ones = (np.ones((1, len(scores)), int) for scores in (positives, negatives))
    return dict(zip(METRICS, weighted_metrics(positives, negatives, *ones)[0].tolist(), strict=True))


def bootstrap(positives_PE: np.ndarray, negatives_PE: np.ndarray, seed: int = 0) -> np.ndarray:
    """The metrics [probes, resamples, 3]. All probes get the same resamples, so their differences are paired."""
    counts = positives_PE.shape[1], negatives_PE.shape[1]
    if not all(counts):
        return np.full((len(positives_PE), RESAMPLES, len(METRICS)), np.nan)
    # A generator for each class, so that lent positives are resampled alike in every dataset.
    generators, rounds = [np.random.default_rng([seed, side]) for side in (1, 0)], []
    for resamples in np.array_split(np.arange(RESAMPLES), min(RESAMPLES, 1 + sum(counts) // 1000)):  # bounds memory
        weights = [
            random.multinomial(n, np.full(n, 1 / n), len(resamples))
            for random, n in zip(generators, counts, strict=True)
        ]
        rounds.append([weighted_metrics(*pair, *weights) for pair in zip(positives_PE, negatives_PE, strict=True)])
    return np.concatenate(rounds, 1)


def interval(resampled: np.ndarray) -> np.ndarray:
    """The 95% percentile interval over the first axis, [2, ...]."""
    return np.quantile(resampled, [0.025, 0.975], 0)


def ranking_loss(positives: np.ndarray, negatives: np.ndarray) -> float:
    """What early stopping minimises: a logistic loss on every positive's lead over every negative.

    Leads are in units of the scores' deviation, so growing confidence alone changes nothing. Unlike AUROC it
    keeps falling once the classes are apart, and it does not jump when two scores swap places.
    """
    sides = [np.sort(side.astype(float)) for side in (positives, negatives)]
    sides = [side[np.linspace(0, len(side) - 1, min(len(side), RANKING_SAMPLE)).round().astype(int)] for side in sides]
    unit = RANKING_SOFTNESS * np.concatenate(sides).std() + 1e-12
    return float(np.logaddexp(0, (sides[1] - sides[0][:, None]) / unit).mean())
