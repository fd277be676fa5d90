"""Sweeps: an aggregator for every combination of the values that a user lists for its settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import torch

from actcache import UserError
from actcache.settings import check_choice, pick
from probes.aggregators import AGGREGATORS, DEFAULT_AGGREGATORS, Aggregator, Token
from probes.training.recipes import Rates
from probes.training.settings import FitSettings

SEGVAR_SETTINGS = ("segvar_weight", "tau_s")
_KINDS_OF_VALUE = {int: "whole numbers", float: "numbers", str: "words"}


def _setting_types(owner: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(owner)}


RATE_NAMES = tuple(_setting_types(Rates))
SETTING_TYPES = {name: kind for owner in (Rates, *AGGREGATORS.values()) for name, kind in _setting_types(owner).items()}


@dataclass(frozen=True)
class Variant:
    """An aggregator with one value for each swept setting."""

    label: str  # such as "sc-topk k=4"
    aggregator: Aggregator
    rates: tuple[tuple[str, float], ...]  # the names and values of those that the user chose

    @property
    def trained_aggregator(self) -> Aggregator:
        """Without the settings that only affect scoring, so that variants which differ in those are trained once."""
        kind = type(self.aggregator)
        defaults = {name: getattr(kind, name) for name in kind.scoring_only}
        return replace(self.aggregator, **defaults)


def variants_of(settings: FitSettings) -> list[Variant]:
    """What the settings ask for. It needs no store, so it also serves to check them before any work.

    With no aggregator named, `token` is among them, and is dropped later if no tokens have labels.
    """
    if settings.aggregators:
        return sweep(pick("aggregator", settings.aggregators, AGGREGATORS), settings.settings)
    names = [*DEFAULT_AGGREGATORS, Token.name]
    if settings.multiplies_probes:
        names = [name for name in names if is_linear(AGGREGATORS[name]())]
    return sweep(pick("aggregator", names, AGGREGATORS), settings.settings)


def is_linear(aggregator: Aggregator) -> bool:
    """Whether it has no hidden layer. One that has costs about as much as a hundred that have none."""
    return aggregator.initial_head(torch.Generator()).numel() == 0


def sweep(aggregators: Sequence[str], settings: Mapping[str, Any]) -> list[Variant]:
    """Every combination of the values, for each aggregator that has those settings."""
    values = read_settings(settings)
    unused = set(values)
    variants = {}
    for name in aggregators:
        kind = AGGREGATORS[name]
        known = list(_setting_types(kind)) if kind.closed_form else [*_setting_types(kind), *RATE_NAMES]
        own = [setting for setting in values if setting in known]
        unused -= set(own)
        swept = [setting for setting in own if len(values[setting]) > 1]
        for combination in product(*(values[setting] for setting in own)):
            variant = _variant(kind, dict(zip(own, combination, strict=True)), swept)
            variants[variant.label] = variant
    if unused:
        raise UserError(f"None of the aggregators {','.join(aggregators)} has the setting {min(unused)}. Leave it out.")
    return list(variants.values())


def _variant(kind: type[Aggregator], chosen: dict[str, Any], swept: Sequence[str]) -> Variant:
    segvar = chosen.get("segvar", getattr(kind, "segvar", None))
    if segvar == "off":  # variants that differed only in SegVar's settings would be the same probe
        chosen = {name: value for name, value in chosen.items() if name not in SEGVAR_SETTINGS}
    shown = [f"{name}={value}" for name, value in chosen.items() if name in swept]
    own = {name: value for name, value in chosen.items() if name not in RATE_NAMES}
    rates = sorted((name, value) for name, value in chosen.items() if name in RATE_NAMES)
    return Variant(label=" ".join([kind.name, *shown]), aggregator=kind(**own), rates=tuple(rates))


def read_settings(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each setting that was given as one value, a list, or text with commas."""
    return {name: _read_values(name, given) for name, given in settings.items() if given is not None}


def _read_values(name: str, given: Any) -> list[Any]:
    check_choice("setting", name, SETTING_TYPES)
    kind = SETTING_TYPES[name]
    items = given.split(",") if isinstance(given, str) else given
    if not isinstance(items, Sequence):
        items = [items]

    unreadable = UserError(f"Cannot read {name} = {given!r}. Give one or more {_KINDS_OF_VALUE[kind]}, none negative.")
    try:
        values = [kind(str(item).strip()) for item in items]
    except ValueError:
        raise unreadable from None
    if not values or (kind is not str and not all(0 <= value < math.inf for value in values)):
        raise unreadable
    return list(dict.fromkeys(values))
