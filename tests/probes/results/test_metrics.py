import json

import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from probes.results.metrics import ranking_loss, ranking_metrics, true_positive_rates
from tests.manual import REPOSITORY

VECTORS = json.loads((REPOSITORY / "tests" / "vectors.json").read_text())


@pytest.mark.parametrize("case", VECTORS["metrics"])
def test_vectors(case):
    assert ranking_metrics(np.array(case["positives"]), np.array(case["negatives"])) == pytest.approx(case["expected"])


@given(st.integers(1, 50), st.integers(1, 400), st.integers(0, 2))
def test_agrees_with_scikit_learn_ties_included(n_pos, n_neg, digits):
    random = np.random.default_rng(n_pos * n_neg)
    positives, negatives = random.normal(2, 1, n_pos).round(digits), random.normal(0, 1, n_neg).round(digits)
    labels, scores = [1] * n_pos + [0] * n_neg, np.r_[positives, negatives]
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    found = ranking_metrics(positives, negatives)
    assert found["auroc"] == pytest.approx(roc_auc_score(labels, scores))
    assert found["tpr_at_1pct_fpr"] == pytest.approx(tpr[fpr <= 0.01].max())
    steps = [tpr[fpr <= budget].max() for budget in np.logspace(-3, -1, 500)]
    assert found["log_auroc"] == pytest.approx(np.mean(steps), abs=0.005)


def test_one_class_has_no_metrics():
    assert np.isnan(list(ranking_metrics(np.ones(3), np.ones(0)).values())).all()


def test_the_stopping_measure_ignores_confidence_and_does_not_saturate():
    noise = np.random.default_rng(0).normal(size=(2, 20))
    assert ranking_loss(10 * (noise[0] + 1) + 5, 10 * noise[1] + 5) == pytest.approx(
        ranking_loss(noise[0] + 1, noise[1])
    )
    assert ranking_loss(noise[0] + 12, noise[1]) < ranking_loss(noise[0] + 8, noise[1])  # both have AUROC 1


def test_roc_curve_agrees_with_scikit_learn_on_ties():
    labels = np.arange(200) % 2
    scores = (np.random.default_rng(0).normal(size=200) + labels).round(1)
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    drawn = true_positive_rates(scores[labels == 1], scores[labels == 0], np.arange(101))
    assert drawn == pytest.approx([tpr[fpr <= alarms / 100].max() for alarms in range(101)])
