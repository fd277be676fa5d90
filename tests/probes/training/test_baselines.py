"""`mean-difference` and `logistic`, against NumPy and scikit-learn on features that are pooled by hand."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probes
from actcache import UserError
from probes.bank import score_store
from probes.training import baselines

OPTIONS = {"sites": "attn+mlp", "roles": "user", "device": "cpu"}


def pooled(store):
    rows = []
    for exchange in store:
        users = np.array(exchange.roles) == "user"
        rows.append(np.concatenate([exchange.activations(site).numpy()[users].mean(0) for site in ("attn", "mlp")]))
    return np.stack(rows).reshape(len(store), -1).astype(float)


def regression(strength):
    return make_pipeline(StandardScaler(), LogisticRegression(C=strength, solver="newton-cg", tol=1e-9))


def pairwise_loss(scores, labels):
    leads = scores[labels == 1][:, None] - scores[labels == 0]
    return np.logaddexp(0, -leads / (0.2 * scores.std())).mean()


def test_mean_difference_points_from_one_class_mean_to_the_other(stores, tmp_path):
    train = stores["val"]
    [probe] = probes.fit(train, tmp_path, val=train, aggregators="mean-difference", seeds=3, **OPTIONS)
    features = pooled(train)
    difference = features[train.labels == 1].mean(0) - features[train.labels == 0].mean(0)
    weight = probe.weight.flatten().numpy()
    np.testing.assert_allclose(weight / np.linalg.norm(weight), difference / np.linalg.norm(difference), atol=1e-4)
    [scores] = score_store([probe], train).score
    assert [scores[train.labels == label].mean() for label in (0, 1)] == pytest.approx([-1, 1], abs=0.02)


@pytest.mark.parametrize("rows", [20, 60], ids=["in the span of the rows", "on the features"])
def test_logistic_is_the_regression_that_does_best_on_validation(stores, tmp_path, rows):
    train = stores["train"].select(np.arange(rows))
    val = stores["val"]
    [probe] = probes.fit(train, tmp_path, val=val, aggregators="logistic", **OPTIONS)
    train_features = pooled(train)
    val_features = pooled(val)
    scores = {
        strength: regression(strength).fit(train_features, train.labels).decision_function(val_features)
        for strength in np.logspace(-6, 1, 8).round(6).tolist()
    }
    best = min(scores, key=lambda strength: pairwise_loss(scores[strength], val.labels))
    assert probe.training["C"] == best
    np.testing.assert_allclose(score_store([probe], val).score[0], scores[best], atol=0.02 * scores[best].std())


def test_a_regression_on_131072_features_finds_a_signal_and_scores_noise_at_chance():
    random = np.random.default_rng(0)
    features = random.random((120, 131_072), np.float32)
    labels = np.arange(120) % 2
    features[labels == 1, :4000] += 0.2
    fitted = baselines.Regression(features[:40].copy())
    for line in fitted.lines(labels[:40])[2:]:
        assert ((line.scores(features[40:]) > 0) == labels[40:]).all()
    unrelated = np.arange(120) // 2 % 2
    for line in fitted.lines(unrelated[:40])[2:]:
        assert 0.3 < ((line.scores(features[40:]) > 0) == unrelated[40:]).mean() < 0.7


def test_pooled_features_that_cannot_fit_are_refused_before_any_training(stores, tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "COPIES", 10**12)
    with pytest.raises(UserError, match="Use fewer --layers"):
        probes.fit(stores["val"], tmp_path, aggregators="mean,logistic", **OPTIONS)
    assert not list(tmp_path.glob("*.safetensors"))
