"""The thresholds of probes that are served together."""

from dataclasses import replace

import numpy as np
import torch

from probes.core import Guard
from probes.core.bounds import threshold_for
from tests import made_up


def test_a_strict_probe_beside_a_loose_one_keeps_its_own_bound():
    pair = []
    for seed, fpr in enumerate([0.01, 0.2]):
        scores = np.random.default_rng(seed).normal(size=1000).astype(np.float32)
        probe = made_up.at(made_up.probe(seed=seed), threshold_for(scores, fpr, 0.95), fpr=fpr, confidence=0.95)
        pair.append(replace(probe, benign_scores=torch.tensor(scores), calibrated_on=torch.arange(1000)))
    flagged = torch.stack([probe.benign_scores for probe in pair]) > Guard(pair).thresholds[:, None]
    assert flagged[0].float().mean() <= 0.01
    assert flagged.any(0).float().mean() <= 0.2
