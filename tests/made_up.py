"""Probes with random weights, for tests of serving that need no training."""

from dataclasses import replace

import torch

from actcache.model import ModelIdentity
from actcache.settings import ROLES
from probes.aggregators import AGGREGATORS
from probes.core import Features, Probe

STREAMING = [name for name, kind in AGGREGATORS.items() if kind.streaming]
SMALL = {"rmattn": {"width": 3}, "multimax": {"width": 3, "heads": 2}}
MODEL = ModelIdentity("made-up", None, "weights", "template", None, None)


def probe(kind="swim", seed=0, roles=ROLES, hidden=4, site="attn", layers=(0,), settings=None, **fields):
    aggregator = AGGREGATORS[kind](**SMALL.get(kind, {}) | (settings or {}))
    features = Features(site, layers, roles)
    generator = torch.Generator().manual_seed(seed)
    defaults = {
        "name": f"{kind}-{seed}",
        "variant": kind,
        "seed": seed,
        "aggregator": aggregator,
        "features": features,
        "model": MODEL,
        "signature": "",
        "weight": torch.randn(aggregator.columns, len(features.planes), hidden, generator=generator) / hidden**0.5,
        "bias": torch.randn(aggregator.columns, generator=generator),
        "head": aggregator.initial_head(generator),
        "trained_on": torch.zeros(0, dtype=torch.long),
        "validated_on": torch.zeros(0, dtype=torch.long),
    }
    return Probe(**defaults | fields)


def at(probe, threshold, **covers):
    return replace(probe, calibration={"threshold": float(threshold), **covers})
