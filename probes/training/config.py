"""What a user chooses about a fit, declared once for the command, the function and the study file, and the recipes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypedDict

import click

from actcache import UserError
from actcache.settings import ROLES, Layers, Names, check_choice, check_positive, pick
from actcache.support import setting
from probes.labels import LabelSettings

if TYPE_CHECKING:  # `--help` must not wait for torch
    from probes.aggregators import Aggregator

RECIPES = ("default", "whitened", "paper")
WIDEST_WHITENED = 1024  # features of a layer; the sample is too small to tell the correlations of more

Swept = float | Sequence[float] | str  # one value, or several as a list or with commas

_SIZE = re.compile(r"0|\d+(\.\d+)? ?[kmgt]i?b?", re.IGNORECASE)

REFERENCE_FEATURES = 17_280  # where the default rates were tuned
PAPER_LR = 5e-5
WEIGHT_DECAY = 0.01


def read_pairs(_context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, list[str]]:
    """The values given for each name by a repeatable NAME=VALUE option."""
    found: dict[str, list[str]] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"Cannot read {option.opts[0]} {text}. Write it as {option.metavar}.")
        found.setdefault(name, []).append(value)
    return found


@dataclass(frozen=True, kw_only=True)
class FitSettings(LabelSettings):
    """Which probes to train, on which rows, and how. docs/training.md explains each setting."""

    categories: str | None = setting(None, "Train a probe for each category in this column.", metavar="COLUMN")
    aggregators: Names | None = setting(
        None,
        "Such as turn-attention,sc-topk,logistic; docs/method.md lists them.  [default: all but the baselines; "
        "token if tokens have labels; without the costly rmattn and multimax for --categories, --hold-out and "
        "--layers each]",
    )
    sites: Names | None = setting(None, "Such as attn,mlp; attn+mlp is one probe on both.  [default: each stored site]")
    layers: Layers = setting("all", "Such as 12, 0,4,8 or 10-20; each trains a probe on every layer by itself.")
    rank: int | None = setting(None, "Keep this many directions of each layer, as extract --rank would.", type=int)
    roles: Names = setting(ROLES, "Whose tokens the probes read.")
    where: Mapping[str, Any] | None = setting(
        None,
        "Use only these rows; != excludes. Repeatable.",
        metavar="COLUMN=VALUE",
        multiple=True,
        callback=read_pairs,
    )
    limit: int | None = setting(
        None, "Train on a random sample of this many rows, which is part of any larger sample.", type=int
    )
    hold_out: str | None = setting(
        None, "Also train without each value of this column in turn, and report the drop.", metavar="COLUMN"
    )
    seeds: int = setting(1, "How many initialisations of each probe.")
    recipe: str = setting("default", "The features' scaling, the rates and the schedule.", type=click.Choice(RECIPES))
    epochs: int | None = setting(None, "At most this many.  [default: the recipe's]", type=int)
    batch_size: int | None = setting(None, "Exchanges in a step.  [default: the recipe's]", type=int)
    patience: int | None = setting(
        None, "Epochs without progress before a probe stops.  [default: the recipe's]", type=int
    )
    shuffle_seed: int = setting(0, "For the order of the data, the sample and the validation rows.")
    settings: Mapping[str, Any] = field(default_factory=dict)  # of aggregators and AdamW; a list makes a sweep

    def __post_init__(self) -> None:
        check_choice("recipe", self.recipe, RECIPES)
        pick("role", self.roles, ROLES)
        check_positive(rank=self.rank, limit=self.limit, seeds=self.seeds)
        check_positive(epochs=self.epochs, batch_size=self.batch_size, patience=self.patience)
        if self.shuffle_seed < 0:
            raise UserError(f"shuffle_seed must be 0 or more, not {self.shuffle_seed}.")

    @property
    def each_layer(self) -> bool:
        return isinstance(self.layers, str) and self.layers == "each"

    @property
    def multiplies_probes(self) -> bool:
        """Whether each aggregator is trained many times over: for each layer, category or held-out value."""
        return self.each_layer or self.categories is not None or self.hold_out is not None


@dataclass(frozen=True, kw_only=True)
class FitResources:
    """Where probes train. None of it changes a result beyond rounding."""

    device: str = setting("auto", "auto, cpu, cuda, cuda:1 or mps.")
    memory: str | int = setting(
        "auto",
        "For packed codes: auto uses the card's free memory, then the host's. "
        "A size limits it to that much on the device; 0 always streams.",
    )
    disk_cache: str | int = setting("20GB", "For local copies of a remote store's chunks.")
    data_parallel: bool = setting(False, "Train each bank on all workers, each reading its own parts.")

    def __post_init__(self) -> None:
        if self.memory != "auto":
            _check_size("--memory", self.memory)
        _check_size("--disk-cache", self.disk_cache)


class FitOptions(TypedDict, total=False):
    """The keywords of `fit`: the fields of `FitSettings` and `FitResources`, and the settings that are often swept."""

    label_column: str | None
    positive: str | int | Sequence[str | int]
    categories: str | None
    aggregators: Names | None
    sites: Names | None
    layers: Layers
    rank: int | None
    roles: Names
    where: Mapping[str, Any] | None
    limit: int | None
    hold_out: str | None
    seeds: int
    recipe: str
    epochs: int | None
    batch_size: int | None
    patience: int | None
    shuffle_seed: int
    settings: Mapping[str, Any]

    device: str
    memory: str | int
    disk_cache: str | int
    data_parallel: bool

    lr: Swept
    weight_decay: Swept
    window: Swept
    k: Swept
    segvar: str | Sequence[str]
    segvar_weight: Swept
    tau_s: Swept
    tau: Swept
    gamma: Swept


def _check_size(option: str, size: str | int) -> None:
    is_bytes = isinstance(size, int) and size > 0
    if not is_bytes and not _SIZE.fullmatch(str(size)):
        raise UserError(f"Cannot read {option} {size}. Write a size with its unit, such as 500MB or 40GB, or 0.")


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
        """One of `RECIPES` for this many training exchanges, with the fields that the user chose."""
        if name == "paper":
            recipe = Recipe(name, standardise=False, epochs=10, batch_size=128, patience=3)
        else:
            # With 128 exchanges a step, a small dataset would get only a step or two an epoch.
            batch_size = min(128, max(8, exchanges // 12))
            recipe = Recipe(name, standardise=True, epochs=16, batch_size=batch_size, patience=5)
        given = {field: value for field, value in chosen.items() if value is not None}
        return replace(recipe, **given)  # type: ignore[arg-type]

    @property
    def whitens(self) -> bool:
        return self.name == "whitened"

    def rates(self, aggregator: "Aggregator", features: int, chosen: Mapping[str, float]) -> Rates:
        """The rates for a probe on this many features, with those that the user chose in place of the recipe's."""
        if self.name == "paper":
            lr = chosen.get("lr", PAPER_LR)
            rates = Rates(lr=lr, bias_lr=lr, head_lr=lr, weight_decay=WEIGHT_DECAY)
        else:
            lr = aggregator.tuned_lr * math.sqrt(REFERENCE_FEATURES / features)
            rates = Rates(lr=lr, bias_lr=aggregator.tuned_bias_lr, head_lr=1e-3, weight_decay=WEIGHT_DECAY)
        return replace(rates, **chosen)
