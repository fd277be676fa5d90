"""Planning a fit: which probes to make, from which rows. Nothing is trained or written here.

A sweep gives an aggregator for every combination of the values that a user lists for its settings.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch

from actcache import Store, UserError
from actcache.settings import ROLES, check_choice, pick, pick_layers
from actcache.storage import Stores, open_all
from actcache.support import digest, log
from probes.aggregators import AGGREGATORS, DEFAULT_AGGREGATORS, Aggregator, Token
from probes.bank.scoring import check_features
from probes.bank.space import FeatureSpace
from probes.core import Features, Target, pick_sites
from probes.labels import joined_labels, token_labels
from probes.labels.leaks import check_reply_authors, check_rounding
from probes.training.config import WIDEST_WHITENED, FitSettings, Rates, Recipe
from probes.training.data import Selection, UsableTargets, row_targets, select, token_targets
from probes.training.job import Member

SEGVAR_SETTINGS = ("segvar_weight", "tau_s")
_KINDS_OF_VALUE = {int: "whole numbers", float: "numbers", str: "words"}

MAX_NAME_PART = 32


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


@dataclass(frozen=True)
class ProbeSpec:
    """One probe to make."""

    variant: Variant
    features: Features  # what its bank reads
    seed: int
    target: Target = field(default_factory=Target)
    layer: int | None = None  # the one layer of `features` that it reads, if it does not read all

    @property
    def own_features(self) -> Features:
        return self.features if self.layer is None else replace(self.features, layers=(self.layer,))

    @property
    def name(self) -> str:
        parts = [self.variant.label.replace("=", "").replace(" ", "-")]
        if self.target.category is not None:
            parts.append(name_part(self.target.category))
        if self.target.left_out is not None:
            _, value = self.target.left_out
            parts.append(f"without-{name_part(value)}")
        parts.append(self.features.site)
        if self.layer is not None:
            parts.append(f"layer{self.layer}")
        parts.append(f"seed{self.seed}")
        return "-".join(parts)


def name_part(text: str) -> str:
    """Text that is safe in any file's name. If it had to change, a digest keeps it apart from all other text."""
    plain = re.sub(r"[^a-z0-9_]+", "-", text.lower())[:MAX_NAME_PART].strip("-")
    if plain == text:
        return plain
    return f"{plain}-{digest(text)[:8]}".strip("-")


@dataclass(frozen=True)
class FitPlan:
    """The probes that some settings ask for, and the rows and recipe that they share."""

    train: list[Store]
    val: list[Store]
    recipe: Recipe
    rank: int | None
    specs: list[ProbeSpec]
    _label_digests: dict[tuple[Target, bool], str] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Equal for two plans whose probes can be trained in the same passes."""
        return {
            "training data": [store.activations_digest for store in self.train],
            "validation data": [store.activations_digest for store in self.val],
            "rank": self.rank,
            **asdict(self.recipe),
        }

    def member(self, spec: ProbeSpec) -> Member:
        """The probe as the trainer knows it."""
        aggregator = spec.variant.trained_aggregator
        features = len(spec.own_features.planes) * (self.rank or self.train[0].hidden)
        rates = self.recipe.rates(aggregator, features, dict(spec.variant.rates))
        return Member(aggregator=aggregator, rates=rates, seed=spec.seed, target=spec.target, layer=spec.layer)

    def key(self, spec: ProbeSpec) -> str:
        """Equal for two probes whose training is the same, labels included."""
        return digest(self.facts, self.labels_digest(spec), repr(spec.features), repr(self.member(spec)))

    def labels_digest(self, spec: ProbeSpec) -> str:
        """Of the labels that the probe learns from and is validated on. Other columns play no part."""
        of_tokens = spec.variant.aggregator.learns_from_tokens
        if (spec.target, of_tokens) not in self._label_digests:
            self._label_digests[spec.target, of_tokens] = _digest_labels(self.train + self.val, spec.target, of_tokens)
        return self._label_digests[spec.target, of_tokens]


def _digest_labels(stores: list[Store], target: Target, of_tokens: bool) -> str:
    digests = [digest(joined_labels(stores, target).tolist())]
    if of_tokens:
        for store in stores:
            for exchange in store:
                labels = token_labels(exchange, target)
                digests.append("" if labels is None else digest(labels.tobytes().hex()))
    return digest(digests)


def plan_fit(stores: Stores, val: Stores | None, settings: FitSettings) -> FitPlan:
    """Check the stores against the settings, choose the rows, and list the probes. Warnings go to the log."""
    variants = variants_of(settings)
    opened = open_all(stores)
    all_features = _features(opened[0], settings)
    selection = select(opened, open_all(val) if val else [], settings, all_features[0])
    for store, features in product(selection.train + selection.val, all_features):
        check_features(features, store, opened[0].model)
    rank = FeatureSpace.of(selection.train + selection.val, all_features[0], settings.rank).rank
    targets = _targets(selection, settings, variants)

    specs = []
    for features in all_features:
        layers = features.layers if settings.each_layer else [None]
        for variant in variants:
            # A closed form has no initial weights, so its seeds would all be one probe.
            seeds = range(1 if variant.aggregator.closed_form else settings.seeds)
            for target in targets[variant]:
                specs += [ProbeSpec(variant, features, seed, target, layer) for layer in layers for seed in seeds]
    all_targets = list(dict.fromkeys(spec.target for spec in specs))
    for features in all_features:
        check_rounding(selection.train, features, all_targets)
    if "assistant" in all_features[0].roles:
        check_reply_authors(selection.train, [target for target in all_targets if target.left_out is None])

    recipe = Recipe.named(
        settings.recipe,
        exchanges=sum(map(len, selection.train)),
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        patience=settings.patience,
        shuffle_seed=settings.shuffle_seed,
    )
    width = rank or opened[0].hidden
    if recipe.whitens and width > WIDEST_WHITENED:
        raise UserError(
            f"--recipe whitened takes at most {WIDEST_WHITENED:,} features of a layer, and there are {width:,}. "
            "Pass --rank 256."
        )
    if rank is not None and not recipe.standardise:
        log.warning(
            f"At rank {rank} there are no raw features, so --recipe paper trains on the standardised directions "
            "that are kept. To reproduce the paper, fit a full store without --rank."
        )
    return FitPlan(train=selection.train, val=selection.val, recipe=recipe, rank=rank, specs=specs)


def _features(store: Store, settings: FitSettings) -> list[Features]:
    """What each bank reads."""
    layers = store.layers if settings.each_layer else pick_layers(settings.layers, store.layers)
    roles = pick("role", settings.roles, ROLES)
    return [Features(site, tuple(layers), roles) for site in pick_sites(settings.sites or store.sites)]


def _targets(selection: Selection, settings: FitSettings, variants: list[Variant]) -> dict[Variant, list[Target]]:
    """What each variant is trained to flag. An aggregator that the user named must have something."""
    learns_from_tokens = {variant.aggregator.learns_from_tokens for variant in variants}
    nothing = UsableTargets(targets=[], problems=[])
    of_rows = row_targets(selection, settings) if False in learns_from_tokens else nothing
    of_tokens = token_targets(selection, settings) if True in learns_from_tokens else nothing
    if not settings.aggregators and not of_tokens.targets:
        of_tokens = nothing

    for usable in (of_rows, of_tokens):
        token_probes_remain = not settings.aggregators and of_tokens.targets
        if usable.problems and not usable.targets and not token_probes_remain:
            raise UserError(usable.problems[0])
    for problem in of_rows.problems + of_tokens.problems:
        log.warning(f"Some probes are left out. {problem}")
    return {variant: (of_tokens if variant.aggregator.learns_from_tokens else of_rows).targets for variant in variants}
