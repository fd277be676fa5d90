"""Planning a fit: which probes to make, from which rows. Nothing is trained or written here."""

import re
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from actcache import Store, UserError
from actcache.settings import ROLES, pick, pick_layers
from actcache.storage import Stores, open_all
from actcache.support import digest, log
from probes.bank.checks import check_features, token_counts
from probes.bank.space import Space
from probes.core import Features, Target, pick_sites
from probes.labels import joined_labels, token_labels
from probes.labels.leaks import check_reply_authors, check_rounding
from probes.training.job import Member
from probes.training.learnable import Learnable, row_targets, token_targets
from probes.training.recipes import Recipe
from probes.training.selection import Selection, select
from probes.training.settings import FitSettings
from probes.training.sweeps import Variant, variants_of

MAX_NAME_PART = 32


@dataclass(frozen=True)
class Wanted:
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
    wanted: list[Wanted]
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

    def member(self, wanted: Wanted) -> Member:
        """The probe as the trainer knows it."""
        aggregator = wanted.variant.trained_aggregator
        features = len(wanted.own_features.planes) * (self.rank or self.train[0].hidden)
        rates = self.recipe.rates(aggregator, features, dict(wanted.variant.rates))
        return Member(aggregator=aggregator, rates=rates, seed=wanted.seed, target=wanted.target, layer=wanted.layer)

    def key(self, wanted: Wanted) -> str:
        """Equal for two probes whose training is the same, labels included."""
        return digest(self.facts, self.labels_digest(wanted), repr(wanted.features), repr(self.member(wanted)))

    def labels_digest(self, wanted: Wanted) -> str:
        """Of the labels that the probe learns from and is validated on. Other columns play no part."""
        of_tokens = wanted.variant.aggregator.learns_from_tokens
        if (wanted.target, of_tokens) not in self._label_digests:
            self._label_digests[wanted.target, of_tokens] = _digest_labels(
                self.train + self.val, wanted.target, of_tokens
            )
        return self._label_digests[wanted.target, of_tokens]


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
    selection = select(open_all(stores), open_all(val) if val else [], settings)
    all_features = _features(selection, settings)
    rank = Space.of(selection.train + selection.val, all_features[0], settings.rank).rank
    targets = _targets(selection, settings, variants)

    wanted = []
    for features in all_features:
        layers = features.layers if settings.each_layer else [None]
        for variant in variants:
            # A closed form has no initial weights, so its seeds would all be one probe.
            seeds = range(1 if variant.aggregator.closed_form else settings.seeds)
            for target in targets[variant]:
                wanted += [Wanted(variant, features, seed, target, layer) for layer in layers for seed in seeds]
    all_targets = list(dict.fromkeys(each.target for each in wanted))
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
    if rank is not None and not recipe.standardise:
        log.warning(
            f"At rank {rank} there are no raw features, so --recipe paper trains on the standardised directions "
            "that are kept. To reproduce the paper, fit a full store without --rank."
        )
    return FitPlan(train=selection.train, val=selection.val, recipe=recipe, rank=rank, wanted=wanted)


def _features(selection: Selection, settings: FitSettings) -> list[Features]:
    """What each bank reads. Every store must have it."""
    first = selection.train[0]
    layers = first.layers if settings.each_layer else pick_layers(settings.layers, first.layers)
    roles = pick("role", settings.roles, ROLES)
    all_features = [Features(site, tuple(layers), roles) for site in pick_sites(settings.sites or first.sites)]
    for store in selection.train + selection.val:
        for features in all_features:
            check_features(features, store, first.model)
        token_counts(all_features[0], store)  # refuses an exchange that has none of the roles
    return all_features


def _targets(selection: Selection, settings: FitSettings, variants: list[Variant]) -> dict[Variant, list[Target]]:
    """What each variant is trained to flag. An aggregator that the user named must have something."""
    learns_from_tokens = {variant.aggregator.learns_from_tokens for variant in variants}
    nothing = Learnable(targets=[], problems=[])
    of_rows = row_targets(selection, settings) if False in learns_from_tokens else nothing
    of_tokens = token_targets(selection, settings) if True in learns_from_tokens else nothing
    if not settings.aggregators and not of_tokens.targets:
        of_tokens = nothing

    for learnable in (of_rows, of_tokens):
        token_probes_remain = not settings.aggregators and of_tokens.targets
        if learnable.problems and not learnable.targets and not token_probes_remain:
            raise UserError(learnable.problems[0])
    for problem in of_rows.problems + of_tokens.problems:
        log.warning(f"Some probes are left out. {problem}")
    return {variant: (of_tokens if variant.aggregator.learns_from_tokens else of_rows).targets for variant in variants}
