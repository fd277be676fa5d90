import numpy as np
import pytest

from probes.cascade import Cascade

SCORES = np.arange(100.0)
LABELS = (SCORES >= 80).astype(int)


@pytest.mark.parametrize(
    ("share", "fpr", "escalated"),
    [
        (0.1, 0.01, range(75, 85)),  # no false alarm is allowed, so the threshold is 79
        (0.1, 0.25, range(55, 65)),  # 20 are, so it is 59
        (0.6, 0.01, range(40, 100)),  # only 20 scores lie above the threshold
        (0, 0.01, []),
        (1, 0.01, range(100)),
    ],
)
def test_the_band_is_centred_on_the_threshold(share, fpr, escalated):
    order = np.random.default_rng(0).permutation(100)
    cascade = Cascade.choose(SCORES[order], LABELS[order], share, fpr)
    assert SCORES[cascade.escalates(SCORES)].tolist() == list(escalated)


def test_the_judge_reorders_only_the_band():
    scores = np.array([0.0, 1, 2, 3, 4, 5])
    verdicts = np.array([9.0, 8, 7, 5, 6, -9])
    assert Cascade(low=1, high=4).ranks(scores, verdicts).tolist() == [1, 2, 5, 3, 4, 6]
