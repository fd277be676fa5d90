"""Aggregators that need the whole exchange: those of the paper's Appendix C.1, and the usual baselines."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from probes.aggregators.base import Aggregator, only
from probes.aggregators.padding import Padding


@dataclass(frozen=True)
class Mean(Aggregator):
    name: ClassVar[str] = "mean"
    tuned_lr: ClassVar[float] = 1e-3

    def score(self, values_PVET: Tensor, padding: Padding) -> Tensor:
        return (values_PVET[:, 0] * padding.mask()).sum(-1) / padding.lengths_E


@dataclass(frozen=True)
class Softmax(Aggregator):
    """Weighs the token logits by the softmax of the last value: here, themselves."""

    name: ClassVar[str] = "softmax"

    def score(self, values_PVET: Tensor, padding: Padding) -> Tensor:
        weights_PET = only(padding.mask(), values_PVET[:, -1]).softmax(-1)
        return (weights_PET * values_PVET[:, 0]).sum(-1)


@dataclass(frozen=True)
class Attention(Softmax):
    """A second column gives the weights."""

    name: ClassVar[str] = "attention"

    @property
    def columns(self) -> int:
        return 2


@dataclass(frozen=True)
class LastToken(Aggregator):
    """The logit of the exchange's last token."""

    name: ClassVar[str] = "last-token"
    by_default: ClassVar[bool] = False

    def score(self, values_PVET: Tensor, padding: Padding) -> Tensor:
        return (values_PVET[:, 0] * padding.last()).sum(-1)


@dataclass(frozen=True)
class MeanDifference(Mean):
    """Scores as `mean`. Its direction is the positives' mean features minus the negatives'."""

    name: ClassVar[str] = "mean-difference"
    by_default: ClassVar[bool] = False
    closed_form: ClassVar[bool] = True


@dataclass(frozen=True)
class Logistic(Mean):
    """Scores as `mean`. Its weights are a regularised logistic regression on each exchange's mean features."""

    name: ClassVar[str] = "logistic"
    by_default: ClassVar[bool] = False
    closed_form: ClassVar[bool] = True
