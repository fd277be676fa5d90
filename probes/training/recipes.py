"""Recipes: the learning rates and the schedule that probes are trained with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from probes.aggregators import Aggregator

REFERENCE_FEATURES = 17_280  # where the default rates were tuned
PAPER_LR = 5e-5
WEIGHT_DECAY = 0.01


@dataclass(frozen=True)
class Rates:
    """One probe's AdamW."""

    lr: float  # of the weights on the features
    bias_lr: float  # of the columns' biases
    head_lr: float  # of any other weights
    weight_decay: float  # on the weights on the features


@dataclass(frozen=True)
class Recipe:
    """What the probes that share passes over the data have in common."""

    name: str
    standardise: bool
    epochs: int
    batch_size: int  # exchanges in a step
    patience: int  # epochs without a better validation loss before a probe stops
    shuffle_seed: int = 0

    @staticmethod
    def named(name: str, exchanges: int, **chosen: int | None) -> "Recipe":
        """The recipe `paper` or `default` for this many training exchanges, with the fields that the user chose."""
        if name == "paper":
            recipe = Recipe(name, standardise=False, epochs=10, batch_size=128, patience=3)
        else:
            # With 128 exchanges a step, a small dataset would get only a step or two an epoch.
            batch_size = min(128, max(8, exchanges // 12))
            recipe = Recipe(name, standardise=True, epochs=16, batch_size=batch_size, patience=5)
        given = {field: value for field, value in chosen.items() if value is not None}
        return replace(recipe, **given)  # type: ignore[arg-type]

    def rates(self, aggregator: Aggregator, features: int, chosen: Mapping[str, float]) -> Rates:
        """The rates for a probe on this many features, with those that the user chose in place of the recipe's."""
        if self.name == "paper":
            lr = chosen.get("lr", PAPER_LR)
            rates = Rates(lr=lr, bias_lr=lr, head_lr=lr, weight_decay=WEIGHT_DECAY)
        else:
            lr = aggregator.tuned_lr * math.sqrt(REFERENCE_FEATURES / features)
            rates = Rates(lr=lr, bias_lr=aggregator.tuned_bias_lr, head_lr=1e-3, weight_decay=WEIGHT_DECAY)
        return replace(rates, **chosen)
