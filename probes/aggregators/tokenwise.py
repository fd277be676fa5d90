"""The token probe, which learns from labels on turns and spans."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from probes.aggregators.base import State, Streaming, cross_entropy
from probes.aggregators.padding import Padding, Places


@dataclass(frozen=True)
class Token(Streaming):
    """Each token's running score is its own logit, so an exchange scores as its highest token."""

    name: ClassVar[str] = "token"
    by_default: ClassVar[bool] = False
    learns_from_tokens: ClassVar[bool] = True
    tuned_lr: ClassVar[float] = 1e-3

    def start(self, like_PVET: Tensor) -> State:
        return ()

    def scan(self, values_PVET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        return values_PVET[:, 0], state

    def loss(self, values_PVET: Tensor, padding: Padding, labels_PET: Tensor) -> Tensor:
        """The mean cross-entropy of an exchange's labelled tokens. A label of -1 marks a token that has none."""
        labelled_PET = (labels_PET >= 0) & padding.mask()
        losses_PET = cross_entropy(values_PVET[:, 0], labels_PET) * labelled_PET
        return losses_PET.sum(-1) / labelled_PET.sum(-1).clamp(min=1)
