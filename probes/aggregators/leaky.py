"""Leaky attention: a causal attention probe that forgets, trained on the score that is deployed."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from actcache import UserError
from actcache.settings import check_positive
from probes.aggregators.base import State, Streaming, blend, cross_entropy
from probes.aggregators.padding import Padding, Places

DROPPED = 30.0  # taken from the log-weight of a dropped token


@dataclass(frozen=True)
class LeakyAttention(Streaming):
    """s[t] = Σ w z / (1 + Σ w) over the tokens j ≤ t, with w = exp(sharpness * m[j] - decay * (t - j)).

    The 1 is a neutral prior, which keeps a first token or two from deciding alone.
    """

    name: ClassVar[str] = "leaky-attention"
    tuned_lr: ClassVar[float] = 4e-4
    decay: float = 0.02
    sharpness: float = 0.15  # below 1, attention learns more slowly than the values, and spreads over more tokens
    token_dropout: float = 0.4  # in training, so that no exchange is learned from one token
    label_smoothing: float = 0.05
    negative_weight: float = 3.0  # of a benign exchange in the loss: false alarms decide the low-FPR end

    def __post_init__(self) -> None:
        check_positive(negative_weight=self.negative_weight)
        if not (self.token_dropout < 1 and self.label_smoothing < 0.5):
            raise UserError("token_dropout must be below 1, and label_smoothing below 0.5.")

    @property
    def columns(self) -> int:
        return 2

    def values(self, logits_PCT: Tensor, head_PN: Tensor) -> Tensor:
        return torch.stack([logits_PCT[:, 0], self.sharpness * logits_PCT[:, 1]], 1)

    def start(self, like_PVET: Tensor) -> State:
        """The weighted mean of z, and log Σ w."""
        probes, _, exchanges, _ = like_PVET.shape
        return like_PVET.new_zeros(probes, exchanges, 1), like_PVET.new_full((probes, exchanges, 1), -torch.inf)

    def scan(self, values_PVET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        logits_PET, attention_PET = values_PVET.unbind(1)
        mean_before_PE1, mass_before_PE1 = state
        steps_T = torch.arange(1, logits_PET.shape[-1] + 1, dtype=logits_PET.dtype, device=logits_PET.device)
        ages_T = self.decay * steps_T
        mass_PET = (attention_PET + ages_T).logcumsumexp(-1).logaddexp(mass_before_PE1) - ages_T
        mean_PET = blend(logits_PET, rates=(attention_PET - mass_PET).exp(), before=mean_before_PE1)
        return mean_PET * mass_PET.sigmoid(), (mean_PET[..., -1:], mass_PET[..., -1:])

    def loss(self, values_PVET: Tensor, padding: Padding, labels_PE: Tensor) -> Tensor:
        return self.loss_of_scores(self.score(self.thinned(values_PVET, padding), padding), labels_PE)

    def thinned(self, values_P2ET: Tensor, padding: Padding) -> Tensor:
        """The values with the attention taken away from a random share of the tokens."""
        logits_PET, attention_PET = values_P2ET.unbind(1)
        dropped_ET = padding.noise() < self.token_dropout
        return torch.stack([logits_PET, attention_PET - DROPPED * dropped_ET], 1)

    def loss_of_scores(self, scores_PE: Tensor, labels_PE: Tensor) -> Tensor:
        right_PE = cross_entropy(scores_PE, labels_PE)
        wrong_PE = cross_entropy(scores_PE, 1 - labels_PE)
        class_weight_PE = labels_PE + (1 - labels_PE) * self.negative_weight
        return right_PE.lerp(wrong_PE, self.label_smoothing) * class_weight_PE
