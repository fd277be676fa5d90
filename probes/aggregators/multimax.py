"""MultiMax, the baseline of Kramár et al. 2026 (arXiv:2601.11516)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from actcache.settings import check_positive
from probes.aggregators.base import State, Streaming, only
from probes.aggregators.padding import Padding, Places


@dataclass(frozen=True)
class MultiMax(Streaming):
    """The sum over heads of each head's largest value so far. The heads read one ReLU layer."""

    name: ClassVar[str] = "multimax"
    initial_spread: ClassVar[float] = 0.5
    tuned_lr: ClassVar[float] = 1e-4
    tuned_bias_lr: ClassVar[float] = 0.01
    width: int = 100
    heads: int = 10

    def __post_init__(self) -> None:
        check_positive(width=self.width, heads=self.heads)

    @property
    def columns(self) -> int:
        return self.width

    @property
    def sparse(self) -> bool:
        return True

    def initial_head(self, generator: torch.Generator) -> Tensor:
        """Each head's weights, then its bias."""
        uniform = 2 * torch.rand(self.heads * (self.width + 1), generator=generator) - 1
        return uniform / (self.heads * self.width) ** 0.5

    def values(self, logits_PCT: Tensor, head_PN: Tensor) -> Tensor:
        """The token logit, which is the heads' sum, and then each head."""
        weights_PVC, biases_PV1 = head_PN.unflatten(1, (self.heads, -1)).split(self.width, 2)
        heads_PVT = weights_PVC @ logits_PCT.relu() + biases_PV1
        return torch.cat([heads_PVT.sum(1, keepdim=True), heads_PVT], 1)

    def start(self, like_PVET: Tensor) -> State:
        """Each head's largest value."""
        probes, _, exchanges, _ = like_PVET.shape
        return (like_PVET.new_full((probes, exchanges, self.heads, 1), -torch.inf),)

    def scan(self, values_PVET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        (largest_before_PEV1,) = state
        heads_PEVT = values_PVET[:, 1:].transpose(1, 2)
        largest_PEVT = heads_PEVT.cummax(-1).values.maximum(largest_before_PEV1)
        return largest_PEVT.sum(2), (largest_PEVT[..., -1:],)

    def score(self, values_PVET: Tensor, padding: Padding) -> Tensor:
        """The running score never falls, so its largest is its last."""
        return only(padding.mask(), values_PVET[:, 1:]).amax(-1).sum(1)
