"""The inside of `probes fit`, in pieces that can be timed."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from actcache import Store
from probes.bank.loader import Budget
from probes.training import FitSettings, plan_fit
from probes.training.job import Job
from probes.training.trainer import Trainer

EPOCHS = 16
STUDY = {"aggregators": "mean,softmax,attention,swim,sc-topk", "seeds": 5, "epochs": EPOCHS, "patience": EPOCHS}
LARGE_STEPS = {"batch_size": 128}  # the default from 1,536 exchanges on
UNLIMITED = 1 << 50
STREAMING = Budget()
ON_HOST = Budget(host=UNLIMITED)
ON_DEVICE = Budget(device=UNLIMITED)


class Epochs:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._numbers = itertools.count()

    def train(self) -> None:
        """One pass over the training rows, with the optimiser."""
        self._trainer.train_epoch(next(self._numbers))

    def train_and_validate(self) -> None:
        self._trainer.validate(self._trainer.train_epoch(next(self._numbers)))


@contextmanager
def warm_epochs(
    store: Store, device: str, budget: Budget | None, hold_out: bool = False, **settings: Any
) -> Iterator[Epochs]:
    """The 25 linear probes of `STUDY`, or what `settings` make of them, after a first epoch.

    They train on all of the store, unless `hold_out` sets a fifth aside as `probes fit` does.
    """
    plan = plan_fit(store, None if hold_out else store, FitSettings(sites="attn", **STUDY | settings))
    members = [plan.member(wanted) for wanted in plan.specs]
    job = Job(plan.train, plan.val, plan.specs[0].features, members, plan.recipe, device=device)
    with Trainer(job, budget=budget) as trainer:
        trainer.regroup()
        epochs = Epochs(trainer)
        if hold_out:
            epochs.train_and_validate()
        else:
            epochs.train()
        yield epochs
