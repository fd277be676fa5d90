"""The paper's streaming aggregators: RMAttn, SWiM and SC-TopK."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from actcache import UserError
from actcache.settings import check_choice, check_positive
from probes.aggregators.base import State, Streaming, blend, cross_entropy, only
from probes.aggregators.padding import Padding, Places

EPSILON = 1e-8


def segment_variance(windows_PET: Tensor, mask_ET: Tensor, tau_s: float) -> Tensor:
    """Equations 4 to 6."""
    evidence_PET = (windows_PET / tau_s).sigmoid() * mask_ET
    total_PE = evidence_PET.sum(-1) + EPSILON
    mean_PE = (evidence_PET * windows_PET).sum(-1) / total_PE
    return (evidence_PET * (windows_PET - mean_PE[..., None]).square()).sum(-1) / total_PE


@dataclass(frozen=True)
class Windowed(Streaming):
    """Scores windows of consecutive tokens. The first of its state is the tail of tokens that the next window needs."""

    window: int = 16  # M
    segvar: str = "off"  # which exchanges SegVar applies to: neg, all or off
    segvar_weight: float = 0.01  # λ
    tau_s: float = 2.0

    def __post_init__(self) -> None:
        check_choice("segvar", self.segvar, ("neg", "all", "off"))
        check_positive(window=self.window, tau_s=self.tau_s)

    def counts(self, places: Places, next_roles_ET: Tensor) -> Tensor:
        """Only full windows."""
        return places.positions_ET >= self.window - 1

    def windows(self, values_PVET: Tensor, positions_ET: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """The window that ends at each token, over all tokens so far until there are enough; and the new tail."""
        raise NotImplementedError

    def window_loss(self, windows_PET: Tensor, mask_ET: Tensor, labels_PE: Tensor) -> Tensor:
        raise NotImplementedError

    def all_windows(self, values_PVET: Tensor, padding: Padding) -> Tensor:
        windows_PET, _ = self.windows(values_PVET, padding.positions_T[None], self.start(values_PVET))
        return windows_PET

    def loss(self, values_PVET: Tensor, padding: Padding, labels_PE: Tensor) -> Tensor:
        windows_PET = self.all_windows(values_PVET, padding)
        mask_ET = padding.mask(self.window)
        loss_PE = self.window_loss(windows_PET, mask_ET, labels_PE)
        if self.segvar == "off":
            return loss_PE
        penalty_PE = self.segvar_weight * segment_variance(windows_PET, mask_ET, self.tau_s)
        if self.segvar == "neg":
            penalty_PE = penalty_PE * (1 - labels_PE)
        return loss_PE + penalty_PE


@dataclass(frozen=True)
class RollingAttention(Windowed):
    """The largest attention-weighted window of a small MLP's values."""

    name: ClassVar[str] = "rmattn"
    initial_spread: ClassVar[float] = 0.5
    tuned_bias_lr: ClassVar[float] = 0.01
    window: int = 10
    width: int = 100  # of the MLP

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(width=self.width)

    @property
    def columns(self) -> int:
        return self.width + 1

    @property
    def sparse(self) -> bool:
        return self.segvar == "off"

    def initial_head(self, generator: torch.Generator) -> Tensor:
        """The MLP's second layer, then its bias."""
        return (2 * torch.rand(self.width + 1, generator=generator) - 1) / self.width**0.5

    def values(self, logits_PCT: Tensor, head_PN: Tensor) -> Tensor:
        hidden_PWT, attention_P1T = logits_PCT.split(self.width, 1)
        weights_P1W, bias_P11 = head_PN[:, None].split(self.width, 2)
        logits_P1T = weights_P1W @ hidden_PWT.relu() + bias_P11
        return torch.cat([logits_P1T, attention_P1T], 1)

    def start(self, like_PVET: Tensor) -> State:
        probes, _, exchanges, _ = like_PVET.shape
        tail_PEVT = like_PVET.new_zeros(probes, exchanges, 2, self.window - 1)
        tail_PEVT[:, :, 1] = -torch.inf  # the tokens before the first get no attention
        return (tail_PEVT,)

    def windows(self, values_PVET: Tensor, positions_ET: Tensor, state: State) -> tuple[Tensor, Tensor]:
        joined_PEVT = torch.cat([state[0], values_PVET.transpose(1, 2)], -1)
        logits_PETW, attention_PETW = joined_PEVT.unfold(-1, self.window, 1).unbind(2)
        windows_PET = (attention_PETW.softmax(-1) * logits_PETW).sum(-1)
        return windows_PET, joined_PEVT[..., values_PVET.shape[-1] :]

    def scan(self, values_PVET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        windows_PET, tail = self.windows(values_PVET, places.positions_ET, state)
        return windows_PET, (tail,)

    def window_loss(self, windows_PET: Tensor, mask_ET: Tensor, labels_PE: Tensor) -> Tensor:
        return cross_entropy(only(mask_ET, windows_PET).amax(-1), labels_PE)


@dataclass(frozen=True)
class Smoothed(Windowed):
    """Window means of the token logits, scored through a moving average that starts at the first window."""

    scoring_only: ClassVar[tuple[str, ...]] = ("gamma",)
    tuned_lr: ClassVar[float] = 1e-3
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.gamma <= 1:
            raise UserError(f"gamma must be above 0 and at most 1, not {self.gamma}.")

    def start(self, like_PVET: Tensor) -> State:
        """The tail of logits, and the moving average."""
        probes, _, exchanges, _ = like_PVET.shape
        return like_PVET.new_zeros(probes, exchanges, self.window - 1), like_PVET.new_zeros(probes, exchanges, 1)

    def windows(self, values_PVET: Tensor, positions_ET: Tensor, state: State) -> tuple[Tensor, Tensor]:
        joined_PET = torch.cat([state[0], values_PVET[:, 0]], -1)
        sums_PET = functional.avg_pool2d(joined_PET, (1, self.window), stride=1, divisor_override=1)
        windows_PET = sums_PET / (positions_ET + 1).clamp(max=self.window)
        return windows_PET, joined_PET[..., values_PVET.shape[-1] :]

    def scan(self, values_PVET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        windows_PET, tail = self.windows(values_PVET, places.positions_ET, state)
        rates_ET = torch.where(places.positions_ET < self.window, 1.0, windows_PET.new_full((), self.gamma))
        smooth_PET = blend(windows_PET, rates=rates_ET, before=state[1])
        return smooth_PET, (tail, smooth_PET[..., -1:])


@dataclass(frozen=True)
class Swim(Smoothed):
    name: ClassVar[str] = "swim"
    tau: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(tau=self.tau)

    def window_loss(self, windows_PET: Tensor, mask_ET: Tensor, labels_PE: Tensor) -> Tensor:
        """Equation 8."""
        weights_PET = only(mask_ET, windows_PET / self.tau).softmax(-1)
        return (weights_PET * cross_entropy(windows_PET, labels_PE[..., None])).sum(-1)


@dataclass(frozen=True)
class TopK(Smoothed):
    name: ClassVar[str] = "sc-topk"
    segvar: str = "neg"
    k: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(k=self.k)

    def window_loss(self, windows_PET: Tensor, mask_ET: Tensor, labels_PE: Tensor) -> Tensor:
        """Equations 2 and 3."""
        return cross_entropy(top_mean(windows_PET, mask_ET, self.k), labels_PE)


def top_mean(scores_PET: Tensor, mask_ET: Tensor, k: int) -> Tensor:
    """The mean of the k largest, or of as many as there are."""
    top_PEK = only(mask_ET, scores_PET).topk(min(k, scores_PET.shape[-1])).values
    return torch.where(top_PEK.isneginf(), 0, top_PEK).sum(-1) / mask_ET.sum(-1).clamp(max=k)
