"""Probes in training: each one's own state, and the bank and optimiser that those still learning share.

Shapes: C columns, L planes, F features of a plane, P probes, Q questions, E exchanges.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from actcache.storage import UNLABELLED
from probes.bank.bank import Bank, BankProbe, Batches
from probes.bank.gradient import BlockLoss, Gradient, Labels
from probes.bank.loader import LoadedBlock, Loader, to_device
from probes.bank.space import Conversion, FeatureSpace, Scaling
from probes.bank.weights import Weights
from probes.training.config import Recipe
from probes.training.job import Member, Replica


def initial_weights(member: Member, space: FeatureSpace, statistics: Scaling) -> Weights:
    """Drawn from the member's seed alone, with logits of the same small spread whether or not `space` is scaled."""
    aggregator = member.aggregator
    planes = space.planes_of(member.layer)
    generator = torch.Generator().manual_seed(member.seed)
    weight_CLF = torch.randn(aggregator.columns, len(planes), space.width, generator=generator)
    weight_CLF *= aggregator.initial_spread / weight_CLF[0].numel() ** 0.5
    if space.scaling is None:
        weight_CLF /= torch.hypot(statistics.mean[planes], statistics.deviation[planes])
    return Weights(weight_CLF, torch.zeros(aggregator.columns), aggregator.initial_head(generator))


@dataclass
class Learner:
    """A member and how far it has got. Its tensors are on the device."""

    member: Member
    weights: Weights
    first_moments: Weights
    second_moments: Weights
    best: Weights
    best_scores: Tensor  # of the validation rows
    curves: dict[str, list[float]] = field(default_factory=lambda: {"train": [], "val": []})

    @staticmethod
    def starting_at(weights: Weights, member: Member, val_rows: int, device: torch.device) -> "Learner":
        weights = weights.map(lambda tensor: tensor.to(device))
        return Learner(
            member=member,
            weights=weights,
            first_moments=weights.map(torch.zeros_like),
            second_moments=weights.map(torch.zeros_like),
            best=weights.map(torch.clone),
            best_scores=torch.zeros(val_rows, device=device),
        )

    @property
    def tensors(self) -> list[Tensor]:
        """With `curves`, all that a checkpoint must hold."""
        return [*self.weights, *self.first_moments, *self.second_moments, *self.best, self.best_scores]

    @property
    def epochs(self) -> int:
        return len(self.curves["val"])

    @property
    def best_epoch(self) -> int:
        return int(np.argmin(self.curves["val"])) + 1

    def has_stopped(self, recipe: Recipe) -> bool:
        return self.epochs >= recipe.epochs or (self.epochs > 0 and self.epochs - self.best_epoch >= recipe.patience)

    def finish_epoch(self, train_loss: float, val_loss: float, val_scores: Tensor) -> None:
        self.curves["train"].append(train_loss)
        self.curves["val"].append(val_loss)
        if self.best_epoch == self.epochs:
            self.best = self.weights.map(torch.clone)
            self.best_scores = val_scores.clone()


class _ParamGroup(NamedTuple):
    lr: float
    weight_decay: float


class _AdamTensors(NamedTuple):
    """Views of the same part of the four tensors that AdamW works on."""

    weights: Tensor
    gradient: Tensor
    first_moments: Tensor
    second_moments: Tensor


class BankOptimiser:
    """Learners whose tensors are views of one bank's. Either all read all layers, or each reads one."""

    def __init__(
        self,
        learners: Sequence[Learner],
        labels: Labels,
        space: FeatureSpace,
        loader: Loader,
        conversions: Mapping[str, Conversion],
    ) -> None:
        # Neighbours with one aggregator share its calls, and the sparse ones share a search for their tokens.
        self.learners = sorted(learners, key=lambda each: (each.member.aggregator.sparse, repr(each.member.aggregator)))
        entries = [BankProbe(each.member.aggregator, each.weights, each.member.layer) for each in self.learners]
        self.bank = Bank(entries, space, loader, conversions)
        self._labels = labels
        self._questions_P = np.array([labels.numbers[learner.member.question] for learner in self.learners])
        self._losses_P = torch.zeros(len(entries), device=loader.device)
        self._gradient = self.bank.weights.map(torch.zeros_like)
        first_moments = Weights.joined([learner.first_moments for learner in self.learners], loader.device)
        second_moments = Weights.joined([learner.second_moments for learner in self.learners], loader.device)
        for learner, extent in zip(self.learners, self.bank.extents(range(len(entries))), strict=True):
            learner.weights = extent.of(self.bank.weights)
            learner.first_moments = extent.of(first_moments)
            learner.second_moments = extent.of(second_moments)

        self._shares: dict[_ParamGroup, list[_AdamTensors]] = defaultdict(list)
        for extent in self.bank.extents([learner.member.rates for learner in self.learners]):
            rates = self.learners[extent.probes.start].member.rates
            settings = [
                _ParamGroup(rates.lr, rates.weight_decay),
                _ParamGroup(rates.bias_lr, 0),
                _ParamGroup(rates.head_lr, 0),
            ]
            views = [extent.of(whole) for whole in (self.bank.weights, self._gradient, first_moments, second_moments)]
            for setting, share in zip(settings, map(_AdamTensors, *views), strict=True):
                if share.weights.numel():
                    self._shares[setting].append(share)

    def gradient_of(self, rows: np.ndarray) -> Gradient:
        """An empty gradient of each probe's mean loss over those of these rows that have a label for it."""
        return Gradient(self.bank, factors_P=to_device(self._reciprocal_counts(rows), self.bank.loader.device))

    def add_block(self, gradient: Gradient, loaded: LoadedBlock, batches: Batches) -> None:
        self._losses_P += gradient.add(loaded, BlockLoss(self.bank, self._labels, self._questions_P, loaded, batches))

    def take_mean_losses(self, replica: Replica) -> list[float]:
        """Each probe's training loss in the epoch that has just ended."""
        replica.add_up(self._losses_P)
        means_P = self._losses_P.cpu().numpy() * self._reciprocal_counts(slice(None))
        self._losses_P = torch.zeros_like(self._losses_P)
        return means_P.tolist()

    def _reciprocal_counts(self, rows: np.ndarray | slice) -> np.ndarray:
        counts_Q = (self._labels.rows_QE[:, rows] != UNLABELLED).sum(1)
        return (1 / np.maximum(counts_Q, 1))[self._questions_P].astype(np.float32)

    def step(self, gradient: Gradient, replica: Replica, steps_done: int) -> None:
        """One AdamW step, in one fused call for all tensors with the same setting."""
        gradient.write_to(self._gradient)
        for tensor in self._gradient:
            replica.add_up(tensor)
        for setting, shares in self._shares.items():
            counts = torch.full((len(shares),), float(steps_done), device=self.bank.loader.device)
            adamw(
                params=[share.weights for share in shares],
                grads=[share.gradient for share in shares],
                exp_avgs=[share.first_moments for share in shares],
                exp_avg_sqs=[share.second_moments for share in shares],
                max_exp_avg_sqs=[],
                state_steps=list(counts),
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                lr=setting.lr,
                weight_decay=setting.weight_decay,
            )
