"""Whether the 95% intervals hold the truth, on simulated scores whose true metrics are known."""

import numpy as np
import pytest
from scipy import stats

from probes.results import intervals
from probes.results.intervals import draw_metrics, rate_of, sign_test

WEAK = 1.0  # how many deviations the positives lie above the negatives
STRONG = 3.5
POSITIVE_GROUPS = 60
LEAST_COVERAGE = 0.92  # of 100 trials, which allows for the luck of the draw


def true_metrics(gap):
    """Of two normal distributions, in closed form."""

    def tpr(fpr):
        return stats.norm.sf(stats.norm.isf(fpr) - gap)

    return np.array([stats.norm.cdf(gap / np.sqrt(2)), tpr(0.01), tpr(np.logspace(-3, -1, 2001)).mean()])


def simulate(negatives, group_size, trials):
    """The intervals [trials, 2 ends, 3, metrics] of a weak probe, a strong one, and the second minus the first."""
    random = np.random.default_rng(negatives + group_size)
    labels = np.repeat([1, 0], [POSITIVE_GROUPS * group_size, negatives])
    groups = np.arange(len(labels)) // group_size
    found = []
    for _ in range(trials):
        # Of each score's variance, 0.5 is its group's for both probes, 0.4 its group's for one, and 0.1 its own.
        both = np.sqrt(0.5) * random.normal(size=groups[-1] + 1)
        each = np.sqrt(0.4) * random.normal(size=(2, groups[-1] + 1))
        noise = (both + each)[:, groups] + np.sqrt(0.1) * random.normal(size=(2, len(labels)))
        weak, strong = draw_metrics(noise + np.outer([WEAK, STRONG], labels), labels, groups, groups[-1] + 1)
        found.append([draws.interval() for draws in (weak, strong, strong.minus(weak))])
    return np.array(found).swapaxes(1, 2)


def coverage(found):
    truth = np.array([true_metrics(WEAK), true_metrics(STRONG), true_metrics(STRONG) - true_metrics(WEAK)])
    return ((found[:, 0] <= truth) & (truth <= found[:, 1])).mean(axis=0)


@pytest.mark.parametrize(("negatives", "group_size"), [(100, 1), (200, 1), (1000, 1), (200, 5), (1000, 10)])
def test_intervals_and_paired_differences_hold_their_coverage(negatives, group_size, monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 200)
    found = simulate(negatives, group_size, trials=100)
    assert coverage(found).min() >= LEAST_COVERAGE
    # Wide intervals cover everything. These must still tell the strong probe from the weak one.
    is_clear = found[:, 0, 2] > 0
    assert is_clear[:, 0].mean() > 0.8
    if (negatives, group_size) == (1000, 1):
        assert is_clear.mean() > 0.95


@pytest.mark.parametrize("gap", [WEAK, STRONG])
def test_two_equally_good_probes_seldom_differ_clearly(gap, monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 200)
    random = np.random.default_rng(0)
    labels = np.arange(300) % 2
    clear = []
    for _ in range(100):
        one, other = draw_metrics(random.normal(size=(2, 300)) + gap * labels, labels, np.arange(300), 300)
        low, high = one.minus(other).interval()
        clear.append((low > 0) | (high < 0))
    assert np.mean(clear, axis=0).max() <= 1 - LEAST_COVERAGE


def test_classes_that_are_fully_apart_still_leave_doubt():
    labels = np.arange(200) % 2
    (draws,) = draw_metrics(labels[None].astype(float), labels, np.arange(200), 200)
    low, high = draws.interval()
    assert high == pytest.approx(1)
    # The true FPR may be as high as the exact binomial bound for 0 of 100, and the TPR as low as that for 100 of 100.
    assert low[2] == pytest.approx((-1 - np.log10(stats.beta.ppf(0.975, 1, 100))) / 2, abs=0.03)
    assert low[1] == 0 and 0.9 < low[0] < 0.97


def test_copies_of_a_row_add_no_certainty_to_a_rate():
    hits = np.arange(60) < 12
    alone = rate_of(hits, np.arange(60))
    copied = rate_of(np.repeat(hits, 10), np.repeat(np.arange(60), 10))
    assert (alone.low, alone.high) == pytest.approx((stats.beta.ppf(0.025, 12, 49), stats.beta.ppf(0.975, 13, 48)))
    assert (copied.hits, copied.total) == (120, 600)
    assert (copied.low, copied.high) == pytest.approx((alone.low, alone.high), abs=0.015)


@pytest.mark.parametrize("share", [0.03, 0.5, 0.95])
@pytest.mark.parametrize("likeness", [0.0, 0.5, 1.0])
def test_a_rate_over_groups_of_many_sizes_holds_its_coverage(share, likeness):
    random = np.random.default_rng(0)
    covered = []
    for _ in range(400):
        groups = np.repeat(np.arange(40), random.integers(1, 12, size=40))
        noise = np.sqrt(likeness) * random.normal(size=40)[groups] + np.sqrt(1 - likeness) * random.normal(
            size=len(groups)
        )
        rate = rate_of(noise < stats.norm.ppf(share), groups)
        covered.append(rate.low <= share <= rate.high)
    assert np.mean(covered) >= 0.94


def test_a_few_contexts_widen_a_rate_only_if_they_differ():
    groups = np.arange(600) // 4
    contexts = np.arange(600) % 8
    none = rate_of(np.zeros(600, bool), groups, contexts)
    assert stats.beta.ppf(0.975, 1, 150) <= none.high < 0.03
    gathered = rate_of(contexts == 0, groups, contexts)
    assert gathered.low < 0.01 and gathered.high > 0.35


@pytest.mark.parametrize("likeness", [0.0, 0.6])
def test_a_rate_holds_its_coverage_for_new_rows_in_the_same_contexts(likeness):
    random = np.random.default_rng(0)
    groups = np.arange(400) // 4
    covered = []
    for _ in range(200):
        shares = stats.norm.cdf((-1.3 + np.sqrt(likeness) * random.normal(size=8)) / np.sqrt(1 - likeness))
        contexts = random.integers(8, size=400)
        rate = rate_of(random.random(100)[groups] < shares[contexts], groups, contexts)
        covered.append(rate.low <= shares.mean() <= rate.high)
    assert np.mean(covered) >= 0.94


def test_the_sign_test_is_mcnemars_and_gives_a_group_one_vote():
    gains = np.repeat([1, -1, 0], [2, 9, 30])
    expected = stats.binomtest(2, 11).pvalue
    assert sign_test(gains, np.arange(41)) == pytest.approx(expected)
    assert sign_test(np.repeat(gains, 5), np.repeat(np.arange(41), 5)) == pytest.approx(expected)
    assert sign_test(np.zeros(3), np.arange(3)) == 1
