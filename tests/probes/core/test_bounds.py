"""The false-positive bound, checked by simulation against known distributions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from actcache import UserError
from actcache.data import ROWS_PER_CALIBRATION_CONTEXT
from probes.calibration import negatives_needed
from probes.calibration.calibrate import recall_outlook
from probes.core import Guard
from probes.core.bounds import allowed_alarms, shared_thresholds, threshold_for
from tests import made_up


def breaks_bound(true_rates, fpr):
    """Whether clearly more than 5% of the simulated calibrations gave a true rate above `fpr`."""
    return stats.binomtest(int((np.array(true_rates) > fpr).sum()), len(true_rates), 0.05, "greater").pvalue < 0.01


@pytest.mark.parametrize(("negatives", "fpr"), [(299, 0.01), (1000, 0.01), (200, 0.1)])
def test_in_simulation_the_bound_holds_at_its_confidence(negatives, fpr):
    draws = np.random.default_rng(0).normal(size=(1500, negatives))
    assert not breaks_bound(stats.norm.sf([threshold_for(scores, fpr, 0.95) for scores in draws]), fpr)
    # One more false alarm would break it, so no recall is given away.
    lower = np.sort(draws)[:, -allowed_alarms(negatives, fpr, 0.95) - 2]
    assert (stats.norm.sf(lower) > fpr).mean() > 0.05


@pytest.mark.parametrize("context_share", [0.0, 0.3, 0.6])
def test_in_simulation_the_bound_holds_at_every_turn_although_rows_share_contexts(context_share):
    """A score is made of its request's part, its context's and its reply's, and drifts up with the context's length."""
    generator = np.random.default_rng(0)
    runs, rows, drift = 1500, 240, 0.3
    sharing = 2 * ROWS_PER_CALIBRATION_CONTEXT  # the most that do
    requests = generator.normal(size=(runs, rows))
    lengths = generator.uniform(0.1, 1, size=(runs, rows // sharing))
    contexts = context_share**0.5 * generator.normal(size=lengths.shape) + drift * lengths
    in_context = (1 - context_share) ** 0.5 * requests + contexts.repeat(sharing, 1)
    forms = [prompt + 0.5 * generator.normal(size=(runs, rows)) for prompt in (requests, in_context) for _ in range(2)]
    thresholds = np.array([threshold_for(scores, 0.05, 0.95) for scores in np.max(forms, 0)])
    for length in (0, 0.5, 1):
        assert not breaks_bound(stats.norm.sf(thresholds, drift * length, 1.25**0.5), 0.05)
    # A threshold from first turns alone does not hold at a late one.
    from_first_turns = [threshold_for(scores, 0.05, 0.95) for scores in forms[0]]
    assert breaks_bound(stats.norm.sf(from_first_turns, drift, 1.25**0.5), 0.05)


def test_the_fewest_negatives():
    assert [negatives_needed(fpr) for fpr in (0.05, 0.01, 0.001)] == [59, 299, 2995]
    assert allowed_alarms(299, 0.01, 0.95) == 0
    with pytest.raises(UserError, match=r"at least 299 .* there are 298"):
        allowed_alarms(298, 0.01, 0.95)


def rate_of_any(thresholds, correlation):
    """The chance that any of some equally correlated standard normals is above its threshold."""
    common, weights = np.polynomial.hermite_e.hermegauss(60)
    below = stats.norm.cdf((np.array(thresholds)[..., None] - correlation**0.5 * common) / (1 - correlation) ** 0.5)
    return 1 - below.prod(-2) @ weights / weights.sum()


@pytest.mark.parametrize("correlation", [0, 0.8])
@pytest.mark.parametrize(("count", "negatives"), [(2, 100), (3, 400), (5, 59)])
def test_in_simulation_several_probes_share_the_bound(count, negatives, correlation):
    random, scales = np.random.default_rng(0), np.arange(1, count + 1)
    draws = correlation**0.5 * random.normal(size=(1000, 1, negatives))
    draws = (draws + (1 - correlation) ** 0.5 * random.normal(size=(1000, count, negatives))) * scales[:, None]
    shared = rate_of_any([shared_thresholds(scores, 0.05, 0.95) / scales for scores in draws], correlation)
    own = rate_of_any([[threshold_for(each, 0.05, 0.95) for each in scores] / scales for scores in draws], correlation)
    assert not breaks_bound(shared, 0.05) and breaks_bound(own, 0.05)
    # On average the guard uses all of the rate that one probe would.
    assert shared.mean() == pytest.approx((allowed_alarms(negatives, 0.05, 0.95) + 1) / (negatives + 1), rel=0.1)


def calibrated(probe, scores, rows):
    scores = scores.astype(np.float32)
    probe = made_up.at(probe, threshold_for(scores, 0.05, 0.95), fpr=0.05, confidence=0.95)
    return replace(probe, benign_scores=torch.tensor(scores), calibrated_on=torch.tensor(rows))


@pytest.mark.parametrize("same_rows", [True, False])
def test_probes_that_were_calibrated_apart_share_the_bound_when_served_together(same_rows):
    random, pair, rates = np.random.default_rng(0), [made_up.probe(seed=0), made_up.probe(seed=1)], []
    for _ in range(400):
        rows = [random.permutation(200), random.permutation(200) + (0 if same_rows else 200)]
        guard = Guard([calibrated(probe, random.normal(size=200), own) for probe, own in zip(pair, rows, strict=True)])
        rates.append(rate_of_any(guard.thresholds.numpy(), 0))
    assert not breaks_bound(rates, 0.05)
    # Together they may flag 4 of 200. Apart, each has 2.5% at 97.5% confidence, which allows none.
    assert np.mean(rates) == pytest.approx((5 if same_rows else 2) / 201, rel=0.1)


def test_equal_probes_lose_nothing_by_sharing():
    scores, order = np.random.default_rng(0).normal(size=400), np.random.default_rng(1).permutation(400)
    pair = [
        calibrated(made_up.probe(seed=0), scores, np.arange(400)),
        calibrated(made_up.probe(seed=1), scores[order], order),
    ]
    assert Guard(pair).thresholds.min() == pair[0].threshold


def test_probes_that_cannot_share_the_bound_say_so(caplog):
    scores = np.arange(60.0)
    pair = [calibrated(made_up.probe(seed=seed), scores, np.arange(60) + 60 * seed) for seed in (0, 1)]
    with pytest.raises(UserError, match="on the same ones"):
        Guard(pair)
    assert Guard(pair, share_bound=False).thresholds.tolist() == [59, 59]
    assert Guard([replace(probe, benign_scores=None) for probe in pair]).thresholds.tolist() == [59, 59]
    assert "rates add up" in caplog.text


def test_the_outlook_foresees_the_recall_that_more_negatives_give():
    random, foreseen, real = np.random.default_rng(0), [], []
    positives = random.normal(2.5, size=4000)
    for benign in random.normal(size=(200, 3200)):
        steps = recall_outlook(benign[:320], positives, threshold_for(benign[:320], 0.01, 0.95), 0.01, 0.95)
        foreseen.append([step["recall"] for step in steps])
        real.append([(positives > threshold_for(benign[: step["negatives"]], 0.01, 0.95)).mean() for step in steps])
    assert np.mean(real, 0)[2] > np.mean(real, 0)[0] + 0.1
    np.testing.assert_allclose(np.mean(foreseen, 0), np.mean(real, 0), atol=0.05)


def test_the_outlook_of_a_probe_whose_shared_threshold_is_above_all_its_scores():
    steps = recall_outlook(np.arange(59.0), np.array([30.0, 200.0]), threshold=100, fpr=0.05, confidence=0.95)
    assert [step["recall"] for step in steps] == [0.5, 0.5, 0.5]
