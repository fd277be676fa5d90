"""Small training jobs, with every aggregator that learns from rows, and products with their exact results."""

from types import SimpleNamespace

import pytest
import torch

from probes.aggregators import AGGREGATORS
from probes.bank.loader import Tile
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


def product_case(encoding, by_plane, columns, width, tokens):
    """Random operands for a tile of three planes, with the `logits` and the gradient's `total` in float64."""
    torch.manual_seed(0)
    stride = tokens + 9
    codes, scales = encoding.quantise(torch.randn(3, stride, width))
    rows = torch.randperm(stride)[:tokens]
    weights = torch.randn(columns, 3, width)
    gradients = torch.randn(3 if by_plane else 1, columns, tokens) * torch.rand(columns, 1) ** 8
    values = (encoding.unpack(codes).double() * scales[..., None])[:, rows]
    logits = torch.einsum("klw,ltw->lkt", weights.double(), values)
    return SimpleNamespace(
        encoding=encoding,
        by_plane=by_plane,
        tile=Tile(codes.flatten(0, 1), rows, stride, scales[:, rows]),
        weights=weights,
        gradients=gradients,
        logits=logits if by_plane else logits.sum(0, keepdim=True),
        total=(gradients.double() @ values).transpose(0, 1),
    )
