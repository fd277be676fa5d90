"""What goes into the training of one bank, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from actcache import Store
from probes.aggregators import Aggregator
from probes.bank.objective import Question
from probes.bank.weights import Weights
from probes.core.features import Features
from probes.core.target import Target
from probes.training.recipes import Rates, Recipe


@dataclass(frozen=True)
class Member:
    """One probe to train."""

    aggregator: Aggregator
    rates: Rates
    seed: int
    target: Target = field(default_factory=Target)
    layer: int | None = None  # the only one that it reads, of the job's layers

    @property
    def question(self) -> Question:
        return Question(self.target, of_tokens=self.aggregator.learns_from_tokens)


@dataclass(frozen=True)
class Job:
    """All that a worker needs to train some probes in shared passes."""

    train: Sequence[Store]
    val: Sequence[Store]
    features: Features
    members: Sequence[Member]
    recipe: Recipe
    device: str = "auto"
    memory: int | None = None  # bytes of chunks to keep on the device; None takes what is free there and on the host
    disk_cache: int = 0
    checkpoint: Path | None = None
    rank: int | None = None  # wider stores are projected to it as they are read


@dataclass(frozen=True)
class Trained:
    """A member at its best epoch."""

    weights: Weights  # on raw activations
    best_epoch: int
    curves: dict[str, list[float]]
    bank_size: int
    bank_seconds: float  # since the last resume
    val_scores: np.ndarray  # of every validation row, whether or not it has a label
    rank: int | None  # of the space that the weights lie in
