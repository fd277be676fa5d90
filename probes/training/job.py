"""What goes into the training of one bank, which process does it, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import Tensor, distributed

from actcache import Store
from probes.aggregators import Aggregator
from probes.bank.gradient import Question
from probes.bank.sampler import Corpus
from probes.bank.weights import Weights
from probes.core.features import Features
from probes.core.target import Target
from probes.training.config import Rates, Recipe

Value = TypeVar("Value")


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


@dataclass(frozen=True)
class Replica:
    """A process's place among those that train at the same time. `Replica()` works alone."""

    index: int = 0
    size: int = 1  # of the processes that train one bank together
    workers_here: int = 1  # that share this machine's memory, whichever bank they train

    @property
    def leads(self) -> bool:
        return self.index == 0

    def own_rows(self, corpus: Corpus) -> np.ndarray:
        """A mask of the exchanges that this process reads: those of whole parts, so that no chunk is read twice."""
        return (corpus.part + corpus.store_of) % self.size == self.index

    def add_up(self, tensor: Tensor) -> None:
        """Replace each process's tensor with the sum of them all."""
        if self.size == 1 or not tensor.numel():
            return
        shared = tensor.cuda() if distributed.get_backend() == "nccl" else tensor
        distributed.all_reduce(shared)
        tensor.copy_(shared)

    def from_leader(self, value: Value) -> Value:
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]
