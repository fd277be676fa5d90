"""Training one bank: a pass an epoch, each probe with its own AdamW and early stopping."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed
from torch.optim.adamw import adamw

from actcache import Store, UserError
from actcache.encodings import Statistics
from actcache.support import log, pick_device, progress, replace_file
from probes.aggregators import Aggregator
from probes.bank.bank import Bank, Weights
from probes.bank.feed import Feed
from probes.bank.schedule import Dataset
from probes.core.features import Features
from probes.core.probe import dump_tensors, read_tensors
from probes.results.metrics import ranking_loss
from probes.training.recipes import Rates, Recipe

_STATES = ("weights", "first_moments", "second_moments", "best")


@dataclass(frozen=True)
class Member:
    """One probe to train."""

    aggregator: Aggregator
    rates: Rates
    seed: int


@dataclass
class Learner:
    """A member and how far it has got."""

    member: Member
    weights: Weights
    first_moments: Weights
    second_moments: Weights
    best: Weights
    curves: dict[str, list[float]] = field(default_factory=lambda: {"train": [], "val": []})

    @property
    def best_epoch(self) -> int:
        return int(np.argmin(self.curves["val"])) + 1

    def has_stopped(self, recipe: Recipe) -> bool:
        epochs = len(self.curves["val"])
        return epochs >= recipe.epochs or (epochs > 0 and epochs - self.best_epoch >= recipe.patience)


@dataclass(frozen=True)
class Trained:
    weights: Weights  # of the best epoch, on raw activations
    best_epoch: int
    curves: dict[str, list[float]]
    bank_size: int
    bank_seconds: float  # since the last resume


@dataclass(frozen=True)
class Job:
    """All that a worker needs to train one bank."""

    train: Sequence[Store]
    val: Sequence[Store]
    features: Features
    members: Sequence[Member]
    recipe: Recipe
    device: str = "auto"
    memory: int = 0
    disk_cache: int = 0
    checkpoint: Path | None = None


def initial_weights(member: Member, statistics: Statistics, standardised: bool) -> Weights:
    """Drawn from the member's seed alone, with logits of the same small spread under either recipe."""
    aggregator, generator = member.aggregator, torch.Generator().manual_seed(member.seed)
    weight_CLH = torch.randn(aggregator.columns, *statistics.mean.shape, generator=generator)
    weight_CLH *= aggregator.initial_spread / statistics.mean.numel() ** 0.5
    if not standardised:
        weight_CLH /= torch.hypot(*statistics)
    return Weights(weight_CLH, torch.zeros(aggregator.columns), aggregator.initial_head(generator))


class Trainer:
    def __init__(self, job: Job, rank: int = 0, ranks: int = 1) -> None:
        self.job, self.recipe, self.rank, self.ranks = job, job.recipe, rank, ranks
        self.train, self.val = Dataset(job.train, job.features), Dataset(job.val, job.features)
        device, statistics = pick_device(job.device), job.features.statistics(job.train[0])
        self.feed = Feed([self.train, self.val], device, job.memory, job.disk_cache, rank, ranks)
        self.scaling = statistics if job.recipe.standardise else None
        self.learners = []
        for member in job.members:
            weights = initial_weights(member, statistics, job.recipe.standardise)
            zeros = (Weights(*(torch.zeros_like(tensor, device=device) for tensor in weights)) for _ in range(2))
            self.learners.append(Learner(member, weights, next(zeros), next(zeros), weights))
        # Neighbours with one aggregator share its calls, and the sparse ones share a search for their tokens.
        self.order = sorted(
            self.learners, key=lambda learner: (learner.member.aggregator.sparse, repr(learner.member.aggregator))
        )

    def run(self) -> list[Trained]:
        with self.feed:
            first, start = self._restore(), time.perf_counter()
            tokens = int(self.train.lengths.sum() + self.val.lengths.sum())
            with progress(f"Fitting {self.job.features.site}", tokens * (self.recipe.epochs - first)) as bar:
                for epoch in range(first, self.recipe.epochs):
                    if not (active := [learner for learner in self.order if not learner.has_stopped(self.recipe)]):
                        break
                    bar.set_postfix(epoch=epoch + 1, probes=len(active))
                    bank = self.bank_of(active)
                    losses = self.train_epoch(bank, active, epoch, bar.update)
                    self._validate(bank, active, losses, bar.update)
                    self._save()
        cost = len(self.learners), round(time.perf_counter() - start, 1)
        return [Trained(self._raw(each.best), each.best_epoch, each.curves, *cost) for each in self.learners]

    def bank_of(self, active: Sequence[Learner]) -> Bank:
        aggregators = [learner.member.aggregator for learner in active]
        bank = Bank(aggregators, [learner.weights for learner in active], self.feed, self.scaling)
        for learner, weights in zip(active, bank.views(bank.weights), strict=True):
            learner.weights = weights
        return bank

    def train_epoch(
        self, bank: Bank, active: Sequence[Learner], epoch: int, advance: Callable[[int], object] = int
    ) -> list[float]:
        """Returns each probe's mean loss."""
        random = np.random.default_rng([self.recipe.shuffle_seed, epoch])
        steps = self.feed.begin(self.train, self.recipe.batch_size, random, reads=2)
        total_P = torch.zeros(len(active), device=bank.device)
        for number, step in enumerate(steps, epoch * len(steps)):
            gradients, losses_P = bank.gradients(self.train, step.blocks, number)
            for tensor in gradients:
                self._sum_over_ranks(tensor).div_(step.size)
            _update(active, bank.views(gradients), number)
            total_P += losses_P
            advance(sum(int(self.train.lengths[block.rows].sum()) for block in step.blocks))
        return (self._sum_over_ranks(total_P) / len(self.train)).tolist()

    def _sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.ranks > 1 and tensor.numel():
            distributed.all_reduce(tensor)
        return tensor

    def _validate(
        self, bank: Bank, active: Sequence[Learner], losses: list[float], advance: Callable[[int], object]
    ) -> None:
        scores_PE = bank.table(self.val, lambda group, *padded: group.aggregator.score(*padded), advance=advance)
        for learner, loss, scores in zip(active, losses, self._sum_over_ranks(scores_PE).cpu().numpy(), strict=True):
            if not (np.isfinite(scores).all() and np.isfinite(loss)):
                raise UserError(f"Training diverged for {learner.member.aggregator.name}. Lower its --lr.")
            learner.curves["train"].append(loss)
            learner.curves["val"].append(ranking_loss(scores[self.val.labels == 1], scores[self.val.labels == 0]))
            if learner.best_epoch == len(learner.curves["val"]):
                learner.best = Weights(*(tensor.to("cpu", copy=True) for tensor in learner.weights))

    def _raw(self, weights: Weights) -> Weights:
        if self.scaling is None:
            return weights
        weight_CLH = weights.weight / self.scaling.deviation
        shift_C = (weight_CLH.double() * self.scaling.mean).sum((1, 2)).float()
        return Weights(weight_CLH, weights.bias - shift_C, weights.head)

    def _save(self) -> None:
        if self.job.checkpoint and self.rank == 0:
            tensors = {
                f"{number}.{state}.{name}": tensor
                for number, learner in enumerate(self.learners)
                for state in _STATES
                for name, tensor in getattr(learner, state)._asdict().items()
            }
            replace_file(
                self.job.checkpoint, dump_tensors(tensors, {"curves": [each.curves for each in self.learners]})
            )

    def _restore(self) -> int:
        """Take up the checkpoint, if there is one, and return the epochs done."""
        path = self.job.checkpoint
        saved = [read_tensors(path) if path and self.rank == 0 and path.exists() else None]
        if self.ranks > 1:
            distributed.broadcast_object_list(saved)
        if saved[0] is None:
            return 0
        tensors, described = saved[0]
        for number, learner in enumerate(self.learners):
            learner.curves = described["curves"][number]
            for state in _STATES:
                device = "cpu" if state == "best" else self.feed.device
                setattr(
                    learner,
                    state,
                    Weights(*(tensors[f"{number}.{state}.{name}"].to(device) for name in Weights._fields)),
                )
        epochs = max(len(learner.curves["val"]) for learner in self.learners)
        log.info(f"Resuming {self.job.features.site} after epoch {epochs}.")
        return epochs


def _update(learners: Sequence[Learner], gradients: Sequence[Weights], steps_done: int) -> None:
    """One AdamW step, in one fused call for all tensors with the same rate."""
    entries = []
    for learner, gradient in zip(learners, gradients, strict=True):
        rates = learner.member.rates
        settings = (rates.lr, rates.weight_decay), (rates.bias_lr, 0.0), (rates.head_lr, 0.0)
        tensors = zip(learner.weights, gradient, learner.first_moments, learner.second_moments, strict=True)
        entries += [(setting, four) for setting, four in zip(settings, tensors, strict=True) if four[0].numel()]
    for (lr, decay), run in groupby(sorted(entries, key=lambda entry: entry[0]), lambda entry: entry[0]):
        weights, slopes, firsts, seconds = map(list, zip(*(four for _, four in run), strict=True))
        counts = list(torch.full((len(weights),), float(steps_done), device=weights[0].device))
        adamw(
            weights, slopes, firsts, seconds, [], counts,
            fused=True, amsgrad=False, maximize=False, beta1=0.9, beta2=0.999, eps=1e-8, lr=lr, weight_decay=decay,
        )  # fmt: skip


def train(job: Job, rank: int = 0, ranks: int = 1) -> list[Trained]:
    try:
        return Trainer(job, rank, ranks).run()
    except torch.OutOfMemoryError as error:
        raise UserError("Out of GPU memory. Lower --memory and run the command again; it resumes.") from error
