"""The one definition of an aggregator that training, evaluation and serving share.

An aggregator turns the logits of an exchange's tokens into one score, and into a loss to train on.
Shapes: P probes with the same settings, C columns of one probe, V values of a token, E exchanges, T tokens.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from probes.aggregators.padding import Padding, Places

# What a stream remembers. Each tensor has the exchanges on its second axis, and a size that never grows.
State = tuple[Tensor, ...]


@dataclass(frozen=True)
class Aggregator:
    """Subclass it and define `score`. The subclass's fields are its settings, which `probes fit` can sweep."""

    name: ClassVar[str]
    streaming: ClassVar[bool] = False
    by_default: ClassVar[bool] = True  # whether `probes fit` trains it when no aggregator is named
    needs_roles: ClassVar[bool] = False
    learns_from_tokens: ClassVar[bool] = False  # its loss takes a label for each token
    closed_form: ClassVar[bool] = False  # it is fitted on pooled features, not by gradient steps
    scoring_only: ClassVar[tuple[str, ...]] = ()  # settings that play no part in training
    initial_spread: ClassVar[float] = 0.1  # deviation of a column's logits before training
    tuned_lr: ClassVar[float] = 3e-4  # the default recipe's rates
    tuned_bias_lr: ClassVar[float] = 0.1  # centred features need a fast bias to push benign tokens down

    @property
    def columns(self) -> int:
        """How many linear functions of a token's features the probe has."""
        return 1

    @property
    def sparse(self) -> bool:
        """Whether the gradient touches few enough tokens to be worth finding them."""
        return False

    def initial_head(self, generator: torch.Generator) -> Tensor:
        """A vector of any learned weights beyond the columns."""
        return torch.zeros(0)

    def values(self, logits_PCT: Tensor, head_PN: Tensor) -> Tensor:
        """What `score` and `loss` need of each token, [P, V, T]. The first value is the token logit."""
        return logits_PCT

    def score(self, values_PVET: Tensor, padding: Padding) -> Tensor:
        """Each exchange's logit, [P, E]. Padding may hold any finite value, and must not change it."""
        raise NotImplementedError

    def loss(self, values_PVET: Tensor, padding: Padding, labels_PE: Tensor) -> Tensor:
        """Each exchange's loss, [P, E]. Labels are 0 or 1; probes that share them may share one row."""
        return cross_entropy(self.score(values_PVET, padding), labels_PE)


@dataclass(frozen=True)
class Streaming(Aggregator):
    """An aggregator that can guard generation. Subclass it and define `start` and `scan`.

    It has a running score at each token, which looks only back. An exchange's score is the largest running score at
    the tokens that count: its last token, and those before it that `counts` picks.
    """

    streaming: ClassVar[bool] = True

    def start(self, like_PVET: Tensor) -> State:
        """The state before any token.

        Take only the dtype, the device, P and E from `like_PVET`: a live stream's has one value and no tokens.
        """
        raise NotImplementedError

    def scan(self, values_PVET: Tensor, places: Places, state: State) -> tuple[Tensor, State]:
        """The running scores [P, E, T] of these next tokens, and the state after them."""
        raise NotImplementedError

    def counts(self, places: Places, next_roles_ET: Tensor) -> Tensor:
        """Whether the running score at each token counts, given the role of the token that follows it.

        A token that counts when its own role follows must count whatever follows, so that a stream can settle it early.
        """
        return torch.ones_like(places.positions_ET, dtype=torch.bool)

    def running(self, values_PVET: Tensor, padding: Padding) -> Tensor:
        """The running scores [P, E, T] of whole exchanges."""
        running_PET, _ = self.scan(values_PVET, padding.places(self.needs_roles), self.start(values_PVET))
        return running_PET

    def counted(self, padding: Padding) -> Tensor:
        """The tokens [E, T] of whole exchanges that count."""
        places = padding.places(self.needs_roles)
        counts_ET = self.counts(places, next_roles_ET=places.roles_ET.roll(-1, 1))
        return (counts_ET & padding.mask()) | padding.last()

    def score(self, values_PVET: Tensor, padding: Padding) -> Tensor:
        return only(self.counted(padding), self.running(values_PVET, padding)).amax(-1)


def only(mask_ET: Tensor, scores_PET: Tensor) -> Tensor:
    """Scores that lose every maximum and softmax outside the mask."""
    return torch.where(mask_ET, scores_PET, -torch.inf)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.softplus(logits * (1 - 2 * labels))


def blend(targets: Tensor, rates: Tensor, before: Tensor) -> Tensor:
    """A moving average along the last axis: out[t] = out[t-1] + rates[t] * (targets[t] - out[t-1]).

    Each round doubles how far back `total` reaches, so T tokens take log2(T) rounds.
    """
    total = rates * targets
    keep = 1 - rates
    reach = 1
    while reach < targets.shape[-1]:
        total = total + keep * delayed(total, reach, fill=0.0)
        keep = keep * delayed(keep, reach, fill=1.0)
        reach *= 2
    return total + keep * before


def delayed(series: Tensor, steps: int, fill: float) -> Tensor:
    """out[t] = series[t - steps] along the last axis."""
    return functional.pad(series[..., :-steps], (steps, 0), value=fill)
