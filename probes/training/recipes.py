"""What to train: recipes, and sweeps over their settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

from actcache import UserError
from actcache.settings import check_choice, check_positive
from probes.aggregators import AGGREGATORS, Aggregator

REFERENCE_FEATURES = 17_280  # where the default rates were tuned


@dataclass(frozen=True)
class Rates:
    """One probe's AdamW."""

    lr: float  # of the weights on the features
    bias_lr: float  # of the columns' biases
    head_lr: float  # of any other weights
    weight_decay: float  # on the weights on the features


@dataclass(frozen=True)
class Recipe:
    """What the probes of a pass have in common."""

    name: str
    standardise: bool
    epochs: int
    batch_size: int  # exchanges in a step
    patience: int  # epochs without a better validation loss before a probe stops
    shuffle_seed: int = 0

    def __post_init__(self) -> None:
        check_positive(epochs=self.epochs, batch_size=self.batch_size, patience=self.patience)
        if self.shuffle_seed < 0:
            raise UserError(f"shuffle_seed must be 0 or more, not {self.shuffle_seed}.")

    @staticmethod
    def named(name: str, exchanges: int, **chosen: int | None) -> "Recipe":
        check_choice("recipe", name, ("default", "paper"))
        if name == "paper":
            recipe = Recipe(name, standardise=False, epochs=10, batch_size=128, patience=3)
        else:
            # A small dataset would otherwise get a step or two an epoch.
            recipe = Recipe(name, standardise=True, epochs=16, batch_size=min(128, max(8, exchanges // 12)), patience=5)
        return replace(recipe, **{key: value for key, value in chosen.items() if value is not None})  # type: ignore[arg-type]

    def rates(self, aggregator: Aggregator, features: int, chosen: Mapping[str, float]) -> Rates:
        if self.name == "paper":
            lr = chosen.get("lr", 5e-5)
            return replace(Rates(lr, lr, lr, 0.01), **chosen)
        lr = aggregator.tuned_lr * math.sqrt(REFERENCE_FEATURES / features)
        return replace(Rates(lr, aggregator.tuned_bias_lr, 1e-3, 0.01), **chosen)


@dataclass(frozen=True)
class Variant:
    """An aggregator with one value for each swept setting."""

    label: str
    aggregator: Aggregator
    rates: tuple[tuple[str, float], ...]  # those that the user chose

    @property
    def as_trained(self) -> "Variant":
        """Variants that differ only in how they score are one training."""
        defaults = {name: getattr(type(self.aggregator), name) for name in self.aggregator.scoring_only}
        return Variant("", replace(self.aggregator, **defaults), self.rates)


def _setting_types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(kind)}


SETTINGS = {name: kind for owner in (Rates, *AGGREGATORS.values()) for name, kind in _setting_types(owner).items()}


def _read_values(name: str, given: Any) -> list[Any]:
    check_choice("setting", name, SETTINGS)
    items = given.split(",") if isinstance(given, str) else given if isinstance(given, Sequence) else [given]
    try:
        values = list(dict.fromkeys(SETTINGS[name](str(item).strip()) for item in items))
    except ValueError:
        values = []
    if not values or any(not isinstance(value, str) and not 0 <= value < math.inf for value in values):
        kind = {int: "whole numbers", float: "numbers", str: "words"}[SETTINGS[name]]
        raise UserError(f"Cannot read {name} = {given!r}. Give one or more {kind}, none negative.")
    return values


def read_settings(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each setting that was given: one, a list, or text with commas."""
    return {name: _read_values(name, given) for name, given in settings.items() if given is not None}


def sweep(aggregators: Sequence[str], settings: Mapping[str, Any]) -> list[Variant]:
    """Every combination of the values, for each aggregator that has those settings."""
    values = read_settings(settings)
    rate_names, variants, used = _setting_types(Rates), {}, set()
    for name in aggregators:
        own = [key for key in values if key in rate_names or key in _setting_types(AGGREGATORS[name])]
        used.update(own)
        for combination in product(*(values[key] for key in own)):
            chosen = dict(zip(own, combination, strict=True))
            if chosen.get("segvar", getattr(AGGREGATORS[name], "segvar", None)) == "off":  # these would be twins
                chosen = {key: value for key, value in chosen.items() if key not in ("segvar_weight", "tau_s")}
            label = " ".join([name, *(f"{key}={value}" for key, value in chosen.items() if len(values[key]) > 1)])
            aggregator = AGGREGATORS[name](**{key: value for key, value in chosen.items() if key not in rate_names})
            rates = tuple(sorted((key, value) for key, value in chosen.items() if key in rate_names))
            variants[label] = Variant(label, aggregator, rates)
    if unused := sorted(values.keys() - used):
        raise UserError(f"None of the aggregators {','.join(aggregators)} has the setting {unused[0]}. Leave it out.")
    return list(variants.values())
