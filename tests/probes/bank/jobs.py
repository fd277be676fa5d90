"""Small training jobs, with every aggregator that learns from rows."""

import pytest

from probes.aggregators import AGGREGATORS
from probes.core import Features
from probes.training.config import Rates, Recipe
from probes.training.job import Job, Member

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
FEATURES = Features("attn", (0, 2))
RATES = Rates(lr=3e-3, bias_lr=0.02, head_lr=0.01, weight_decay=0.1)
KINDS = [kind() for kind in AGGREGATORS.values() if not (kind.closed_form or kind.learns_from_tokens)]
KINDS += [AGGREGATORS["rmattn"](segvar="neg", segvar_weight=0.5), AGGREGATORS["swim"](segvar="all", segvar_weight=0.5)]
MEMBERS = [Member(aggregator, RATES, seed=1) for aggregator in KINDS]
ATTENTION = Member(AGGREGATORS["attention"](), RATES, seed=1)


def job(stores, members=MEMBERS, features=FEATURES, standardise=True, epochs=1, **changes):
    recipe = Recipe("default", standardise, epochs=epochs, batch_size=24, patience=epochs)
    return Job(stores, stores, features, members, recipe, **{"device": "cpu"} | changes)
