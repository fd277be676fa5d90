import numpy as np
import pytest
from scipy import stats

import probes
from actcache import UserError
from probes.bank.scoring import score_store
from probes.calibration.calibrating import allowed_alarms, threshold_for
from probes.cascade import Cascade
from probes.results.metrics import ranking_metrics


@pytest.mark.parametrize(("negatives", "fpr"), [(299, 0.01), (1000, 0.01), (200, 0.1)])
def test_in_simulation_the_bound_holds_at_its_confidence(negatives, fpr):
    draws = np.random.default_rng(0).normal(size=(1500, negatives))
    true_rates = stats.norm.sf([threshold_for(scores, fpr, 0.95) for scores in draws])
    assert stats.binomtest(int((true_rates > fpr).sum()), len(draws), 0.05, "greater").pvalue > 0.01
    # One more false alarm would break it, so no recall is given away.
    lower = np.sort(draws)[:, -allowed_alarms(negatives, fpr, 0.95) - 2]
    assert (stats.norm.sf(lower) > fpr).mean() > 0.05


def test_too_few_negatives_says_how_many_are_needed(run, stores):
    with pytest.raises(UserError, match=r"at least 299 .* there are 16"):
        probes.calibrate(run, stores["val"])


def test_repeats_and_training_rows_do_not_count(run, stores):
    [probe, *_] = probes.calibrate(run, [stores["train"], stores["test"], stores["test"]])
    assert probe.calibration["negatives"] == 320


def test_the_threshold_and_its_provenance_are_kept_in_the_file(run, stores, tmp_path):
    source, out = run / "sc-topk-attn-seed0.safetensors", tmp_path / "guard.safetensors"
    probes.calibrate(source, stores["test"], out, fpr=0.05)
    [probe], benign = probes.load(out), stores["test"].array("label") == 0
    assert (score_store([probe], stores["test"]).score[0, benign] > probe.threshold).sum() == 9
    assert [probe.calibration[key] for key in ("fpr", "confidence", "allowed_false_alarms")] == [0.05, 0.95, 9]
    assert probe.calibration["stores"][0]["store"] == "test" and probes.load(source)[0].threshold is None
    [row] = probes.evaluate(out, stores["test"]).metrics
    assert row["fpr"] == 9 / 320 and row["median_tokens_to_flag"] >= 16
    with pytest.raises(UserError, match="--overwrite"):
        probes.calibrate(source, stores["test"], out)


def test_a_cascade_goes_from_the_probe_to_the_judge():
    random, labels = np.random.default_rng(0), np.arange(2000) % 2
    scores, verdicts = random.normal(2 * labels), random.normal(5 * labels)
    quality = []
    for share in (0, 0.2, 1):
        cascade = Cascade.choose(scores, labels, share)
        assert cascade.escalates(scores).mean() == pytest.approx(share)
        ranks = cascade.ranks(scores, np.where(cascade.escalates(scores), verdicts, np.nan))
        quality.append(ranking_metrics(ranks[1::2], ranks[::2])["log_auroc"])
    assert quality[0] == ranking_metrics(scores[1::2], scores[::2])["log_auroc"] < quality[1] < quality[2]
    assert quality[2] == ranking_metrics(verdicts[1::2], verdicts[::2])["log_auroc"]
