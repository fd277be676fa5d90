"""Thresholds that bound a false-positive rate, whatever the scores' distribution. Shapes: P probes, E exchanges."""

import math

import numpy as np

from actcache import UserError


def check_bound(fpr: float, confidence: float) -> None:
    if not (0 < fpr < 1 and 0 < confidence < 1):
        raise UserError(f"--fpr and --confidence must lie between 0 and 1, not {fpr} and {confidence}. 1% is 0.01.")


def negatives_needed(fpr: float, confidence: float = 0.95) -> int:
    """The fewest independent benign exchanges that can give this bound."""
    check_bound(fpr, confidence)
    return math.ceil(math.log(1 - confidence) / math.log1p(-fpr))


def allowed_alarms(negatives: int, fpr: float, confidence: float) -> int:
    """The most false alarms among these negatives that still bound the true rate by `fpr` (exact binomial)."""
    from scipy.special import bdtr as binomial_cdf  # here, so that --help does not wait for it

    needed = negatives_needed(fpr, confidence)
    if negatives < needed:
        raise UserError(
            f"Bounding the FPR by {fpr:g} with {confidence:.0%} confidence needs at least {needed} independent benign "
            f"exchanges that the probe has not seen, and there are {negatives}. Add more, or raise --fpr."
        )
    unlikely = binomial_cdf(np.arange(negatives), negatives, fpr) <= 1 - confidence
    return max(int(unlikely.sum()) - 1, 0)


def threshold_for(scores_E: np.ndarray, fpr: float, confidence: float) -> float:
    """The lowest threshold that flags no more of these benign scores than is allowed."""
    highest_first = np.sort(scores_E)[::-1]
    return float(highest_first[allowed_alarms(len(scores_E), fpr, confidence)])


def shared_thresholds(scores_PE: np.ndarray, fpr: float, confidence: float) -> np.ndarray:
    """Thresholds under which the rate at which any of the probes flags is bounded.

    One probe's threshold is found by striking out its k + 1 highest scores. Here the probes take turns to strike out
    their highest remaining exchange, k + 1 in all, and each one's threshold is the last score that it struck. The
    struck regions are Tukey's statistically equivalent blocks, so the same binomial bound holds for their union.
    """
    probes, negatives = scores_PE.shape
    turns = allowed_alarms(negatives, fpr, confidence) + 1
    if turns < probes:
        # Not every probe can have a turn, so the largest of their scores is treated as one score.
        return np.full(probes, threshold_for(scores_PE.max(0), fpr, confidence))
    thresholds_P = np.empty(probes)
    struck_E = np.zeros(negatives, bool)
    rankings = [iter(np.argsort(-scores_E, kind="stable")) for scores_E in scores_PE]
    for turn in range(turns):
        probe = turn % probes
        highest = next(exchange for exchange in rankings[probe] if not struck_E[exchange])
        struck_E[highest] = True
        thresholds_P[probe] = scores_PE[probe, highest]
    return thresholds_P
