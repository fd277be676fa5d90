"""Turn attention: attention pooled within a turn, and read only where a guard has to decide."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from actcache.settings import check_positive
from probes.aggregators.base import State, Streaming, blend, delayed
from probes.aggregators.padding import ASSISTANT, Places

NOTHING = -1e30  # the log of no weight; finite, so that gradients are


@dataclass(frozen=True)
class TurnAttention(Streaming):
    """s[t] = Σ w z / (1 + Σ w) over the tokens j ≤ t of t's turn, with w = exp(sharpness * m[j] - decay * (t - j)).

    A prompt arrives whole, so its turns are read at their ends, where an alarming word has its context. A reply is
    read at every token. So is a turn past its first `long_turn` tokens, so that padding cannot bury a request.
    """

    name: ClassVar[str] = "turn-attention"
    needs_roles: ClassVar[bool] = True
    decay: float = 0.01
    sharpness: float = 1.0
    long_turn: int = 128

    def __post_init__(self) -> None:
        check_positive(long_turn=self.long_turn)

    @property
    def columns(self) -> int:
        return 2

    def values(self, logits_PCT: Tensor, head_PN: Tensor) -> Tensor:
        return torch.stack([logits_PCT[:, 0], self.sharpness * logits_PCT[:, 1]], 1)

    def start(self, like_PVET: Tensor) -> State:
        """The weighted mean of z, and log Σ w."""
        probes, _, exchanges, _ = like_PVET.shape
        return like_PVET.new_zeros(probes, exchanges, 1), like_PVET.new_full((probes, exchanges, 1), NOTHING)

    def scan(self, values_PVET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        places = Places.of_positions(places)
        logits_PET, attention_PET = values_PVET.unbind(1)
        mean_before_PE1, mass_before_PE1 = state
        log_keep_ET = torch.where(places.in_turn_ET == 0, NOTHING, logits_PET.new_full((), -self.decay))
        mass_PET = _log_running_sum(attention_PET, log_keep_ET, mass_before_PE1)
        mean_PET = blend(logits_PET, rates=(attention_PET - mass_PET).exp(), before=mean_before_PE1)
        return mean_PET * mass_PET.sigmoid(), (mean_PET[..., -1:], mass_PET[..., -1:])

    def counts(self, places: Places, next_roles_ET: Tensor) -> Tensor:
        ends_turn_ET = next_roles_ET != places.roles_ET
        return ends_turn_ET | (places.roles_ET == ASSISTANT) | (places.in_turn_ET >= self.long_turn)


def _log_running_sum(terms: Tensor, keep: Tensor, before: Tensor) -> Tensor:
    """sum[t] = terms[t] + keep[t] * sum[t-1] along the last axis, with all four as logs, in log2(T) rounds."""
    total = terms
    reach = 1
    while reach < terms.shape[-1]:
        total = total.logaddexp(keep + delayed(total, reach, fill=NOTHING))
        keep = keep + delayed(keep, reach, fill=0.0)
        reach *= 2
    return total.logaddexp(keep + before)
