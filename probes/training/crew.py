"""A process's place among those that train at the same time."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor, distributed

from probes.bank.corpus import Corpus

Value = TypeVar("Value")


@dataclass(frozen=True)
class Crew:
    """`Crew()` is a process that works alone."""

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
