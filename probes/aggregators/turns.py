"""Turn attention: attention pooled within a turn, and read only where a guard has to decide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from actcache.settings import check_positive
from probes.aggregators.base import State, Streaming, blend, delayed, only
from probes.aggregators.leaky import LeakyAttention
from probes.aggregators.padding import ASSISTANT, Padding, Places

NOTHING = -1e30  # the log of no weight; finite, so that gradients are
LOOKOUT = LeakyAttention()


@dataclass(frozen=True)
class TurnAttention(Streaming):
    """Two heads, each with a logit z and an attention logit m.

    The turn head pools the tokens j ≤ t since the last turn of the prompt began, so a reply joins its request:
    s[t] = Σ w z / (1 + Σ w), with w = exp(sharpness * m[j] - decay * (t - j)). A short turn of the prompt is read only
    at its end, where an alarming word has its context.

    That head learns to trust a turn's last tokens, so benign text after a request would hide it. Replies and long
    turns are therefore read at every token, and there the score is also at least the lookout's highest in the turn.
    The lookout is a leaky attention with its own loss.
    """

    name: ClassVar[str] = "turn-attention"
    needs_roles: ClassVar[bool] = True
    turn_decay: float = 0.01
    turn_sharpness: float = 0.5
    long_turn: int = 48  # tokens

    def __post_init__(self) -> None:
        check_positive(long_turn=self.long_turn)

    @property
    def columns(self) -> int:
        return 4

    def values(self, logits_PCT: Tensor, head_PN: Tensor) -> Tensor:
        """The turn head's z and m, then the lookout's."""
        turn_P2T = torch.stack([logits_PCT[:, 0], self.turn_sharpness * logits_PCT[:, 1]], 1)
        return torch.cat([turn_P2T, LOOKOUT.values(logits_PCT[:, 2:], head_PN)], 1)

    def start(self, like_PVET: Tensor) -> State:
        """The turn head's mean of z and log Σ w, the lookout's highest in the turn, and the lookout's own state."""
        probes, _, exchanges, _ = like_PVET.shape
        zeros_PE1 = like_PVET.new_zeros(probes, exchanges, 1)
        return zeros_PE1, zeros_PE1 + NOTHING, zeros_PE1 + NOTHING, *LOOKOUT.start(like_PVET)

    def scan(self, values_PVET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        turn_PET, turn_state = self._scan_turn_head(values_PVET[:, :2], places, state[:2])
        lookout_PET, lookout_state = LOOKOUT.scan(values_PVET[:, 2:], places, state[3:])
        forget_ET = torch.where(places.in_turn_ET == 0, NOTHING, turn_PET.new_zeros(()))
        highest_PET = _accumulate(torch.maximum, lookout_PET, forget_ET, before=state[2])
        running_PET = torch.where(self._is_watched(places), turn_PET.maximum(highest_PET), turn_PET)
        return running_PET, (*turn_state, highest_PET[..., -1:], *lookout_state)

    def counts(self, places: Places, next_roles_ET: Tensor) -> Tensor:
        ends_turn_ET = next_roles_ET != places.roles_ET
        return ends_turn_ET | self._is_watched(places)

    def loss(self, values_PVET: Tensor, padding: Padding, labels_PE: Tensor) -> Tensor:
        """Each head learns alone, so neither leaves a request to the other; and alike, so one threshold suits both."""
        thinned_P2ET = LOOKOUT.thinned(values_PVET[:, :2], padding)
        turn_PET, _ = self._scan_turn_head(thinned_P2ET, padding.places(with_roles=True), self.start(values_PVET)[:2])
        score_PE = only(self.counted(padding), turn_PET).amax(-1)
        return LOOKOUT.loss_of_scores(score_PE, labels_PE) + LOOKOUT.loss(values_PVET[:, 2:], padding, labels_PE)

    def _is_watched(self, places: Places) -> Tensor:
        return (places.roles_ET == ASSISTANT) | (places.in_turn_ET >= self.long_turn)

    def _scan_turn_head(self, values_P2ET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        logits_PET, attention_PET = values_P2ET.unbind(1)
        mean_before_PE1, mass_before_PE1 = state
        starts_afresh_ET = (places.in_turn_ET == 0) & (places.roles_ET != ASSISTANT)
        log_keep_ET = torch.where(starts_afresh_ET, NOTHING, logits_PET.new_full((), -self.turn_decay))
        mass_PET = _accumulate(torch.logaddexp, attention_PET, log_keep_ET, before=mass_before_PE1)
        mean_PET = blend(logits_PET, rates=(attention_PET - mass_PET).exp(), before=mean_before_PE1)
        return mean_PET * mass_PET.sigmoid(), (mean_PET[..., -1:], mass_PET[..., -1:])


def _accumulate(combine: Callable[[Tensor, Tensor], Tensor], terms: Tensor, shifts: Tensor, before: Tensor) -> Tensor:
    """out[t] = combine(terms[t], out[t-1] + shifts[t]) along the last axis, in log2(T) rounds as `blend` is."""
    total = terms
    reach = 1
    while reach < terms.shape[-1]:
        total = combine(total, shifts + delayed(total, reach, fill=NOTHING))
        shifts = shifts + delayed(shifts, reach, fill=0.0)
        reach *= 2
    return combine(total, shifts + before)
