"""From stores to scored datasets: labels for each detector, scores, token AUROC and borrowed positives.

Shapes: D detectors, E exchanges, T tokens.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

import actcache
from actcache import Store, UserError
from actcache.model import prompt_length
from probes.bank import score_tokens
from probes.bank.scoring import Scores, check_store
from probes.core import Probe, Target
from probes.evaluation.config import EvalSettings
from probes.labels import Seen, clusters_of, row_labels, target_to_judge, token_labels, uncategorised
from probes.results.scored import Detector, Scored

ScoreWith = Callable[[Sequence[Probe], Store], Scores]
MOST_VALUES = 2**28  # token logits in memory at once: 1 GB


@dataclass(frozen=True, eq=False)
class EvalSet:
    """A dataset to evaluate on, where one store and its name are not enough."""

    name: str
    stores: Sequence[Store]  # with the same rows; a probe is scored on the first that has its sites
    lender: "EvalSet | None" = None  # lends its positives, if this set has none
    other_scores: Mapping[str, np.ndarray] = field(default_factory=dict)  # of detectors that are not probes, by name

    @staticmethod
    def of(source: "SetSource") -> "EvalSet":
        if isinstance(source, EvalSet):
            return source
        store = actcache.open(source)
        return EvalSet(name=store.name, stores=[store])

    @cached_property
    def rows(self) -> Store:
        """The store that gives the ids, labels and columns, under this set's name."""
        return self.stores[0].select(np.arange(len(self.stores[0])), self.name)

    @cached_property
    def key(self) -> tuple[str, ...]:
        """Equal for two sets that need scoring only once."""
        return self.name, *(store.digest for store in self.stores)

    def probes_by_store(self, probes: Sequence[Probe]) -> dict[int, list[int]]:
        """For the number of each store, the numbers of the probes that read it."""
        found: dict[int, list[int]] = {}
        for number, probe in enumerate(probes):
            has_sites = [set(probe.features.sites) <= set(store.sites) for store in self.stores]
            found.setdefault(int(np.argmax(has_sites)), []).append(number)
        return found


SetSource = str | os.PathLike | Store | EvalSet


@dataclass(kw_only=True)
class Examiner:
    """Labels and scores datasets for some detectors, of which the probes come first."""

    detectors: Sequence[Detector]
    settings: EvalSettings
    score_with: ScoreWith
    ranks_tokens: bool = True

    @property
    def probes(self) -> list[Probe]:
        return [detector.probe for detector in self.detectors if detector.probe]

    def examine(self, sets: Sequence[EvalSet]) -> list[Scored]:
        """Everything is checked before anything is scored, and a set that also lends is scored once."""
        lenders = [each.lender for each in sets if each.lender]
        distinct = {each.key: each for each in [*sets, *lenders]}
        stores = [each.rows for each in distinct.values()]
        targets = self._targets(stores)
        labels = {key: self._checked_labels(each, targets) for key, each in distinct.items()}
        for lender in lenders:
            if not (labels[lender.key] == 1).any():
                raise UserError(f"{lender.name} has no positives to lend. Give another store as --positives.")

        ends = np.cumsum([len(store) for store in stores])
        scored = {}
        for key, groups_E in zip(distinct, np.split(clusters_of(stores), ends[:-1]), strict=True):
            scored[key] = self._scored(distinct[key], targets, labels[key], groups_E)
        return [borrow(scored[each.key], scored[each.lender.key]) if each.lender else scored[each.key] for each in sets]

    def _targets(self, stores: Sequence[Store]) -> list[Target]:
        """What each detector should flag."""
        own_targets = [detector.probe.target if detector.probe else Target() for detector in self.detectors]
        judged = {own: target_to_judge(own, self.settings, stores) for own in dict.fromkeys(own_targets)}
        return [judged[own] for own in own_targets]

    def _checked_labels(self, dataset: EvalSet, targets: Sequence[Target]) -> np.ndarray:
        for store, numbers in dataset.probes_by_store(self.probes).items():
            check_store([self.probes[number] for number in numbers], dataset.stores[store])
        if any(store.ids != dataset.rows.ids for store in dataset.stores[1:]):
            raise UserError(f"The stores of {dataset.name} hold different rows. Extract them from the same data.")
        for detector in self.detectors[len(self.probes) :]:
            if len(dataset.other_scores.get(detector.name, ())) != len(dataset.rows):
                raise UserError(f"{dataset.name} needs a score of {detector.name} for each row, in other_scores.")

        by_target = {target: row_labels(dataset.rows, target) for target in dict.fromkeys(targets)}
        labels_DE = np.stack([by_target[target] for target in targets])
        if (labels_DE < 0).all():
            raise UserError(
                f"No row of {dataset.name} has a label. Add labels with actcache relabel, or name a column with "
                "--label-column. To score rows without labels, use probes score."
            )
        return labels_DE

    def _scored(
        self, dataset: EvalSet, targets: Sequence[Target], labels_DE: np.ndarray, groups_E: np.ndarray
    ) -> Scored:
        measures = np.full((len(Scores._fields), *labels_DE.shape), np.nan)
        token_auroc_D = np.full(len(self.detectors), np.nan)
        all_probes = self.probes
        for place, numbers in dataset.probes_by_store(all_probes).items():
            store = dataset.stores[place]
            probes = [all_probes[number] for number in numbers]
            measures[:, numbers] = self.score_with(probes, store)
            if self.ranks_tokens and store.has_token_labels:
                own_targets = [targets[number] for number in numbers]
                token_auroc_D[numbers] = token_aurocs(probes, own_targets, store, self.settings.device)
        scores = Scores(*measures)
        for number in range(len(all_probes), len(self.detectors)):
            scores.score[number] = dataset.other_scores[self.detectors[number].name]
        return Scored(
            name=dataset.name,
            store=dataset.rows,
            scores=scores,
            labels=labels_DE,
            groups=groups_E,
            in_some_category=_in_some_category(dataset.rows, targets),
            token_auroc=None if np.isnan(token_auroc_D).all() else token_auroc_D,
        )


def with_seen(dataset: Scored, detectors: Sequence[Detector]) -> Scored:
    """The dataset, with the rows marked that each run's calibrated guard has met. Only benign rows set a threshold."""
    guards: dict[str, list[Probe]] = {}
    for detector in detectors:
        if detector.is_chosen and detector.probe and detector.probe.calibration:
            guards.setdefault(detector.run, []).append(detector.probe)
    is_positive = (dataset.labels == 1).any(axis=0)
    seen = {}
    for run, probes in guards.items():
        in_calibration = Seen.in_calibration(probes).among(dataset.stores)
        seen[run] = Seen.in_fitting(probes).among(dataset.stores) | (in_calibration & ~is_positive)
    return replace(dataset, seen=seen)


def tokens_read(probe: Probe, roles_T: np.ndarray) -> np.ndarray:
    """Whether the probe reads each of an exchange's stored tokens."""
    is_read_T = probe.features.keeps(roles_T)
    if probe.prompts_only:
        is_read_T[prompt_length(roles_T) :] = False
    return is_read_T


def _in_some_category(store: Store, targets: Sequence[Target]) -> np.ndarray:
    """The numbers of the rows to flag, whatever their category. There are none unless some target has a category."""
    is_positive_E = np.zeros(len(store), bool)
    for target in {uncategorised(target) for target in targets if target.category is not None}:
        is_positive_E |= row_labels(store, target) == 1
    return np.flatnonzero(is_positive_E)


def borrow(dataset: Scored, lender: Scored) -> Scored:
    """The dataset with the lender's positives, for each detector that has none there."""
    lacks_positives_D1 = ~(dataset.labels == 1).any(axis=1, keepdims=True)
    is_lent_DE = lacks_positives_D1 & (lender.labels == 1)
    rows = np.flatnonzero(is_lent_DE.any(axis=0))
    if len(rows) == 0:
        return dataset
    measures = [np.hstack([own, lent[:, rows]]) for own, lent in zip(dataset.scores, lender.scores, strict=True)]
    return replace(
        dataset,
        lent=lender.store.select(rows),
        scores=Scores(*measures),
        labels=np.hstack([dataset.labels, np.where(is_lent_DE[:, rows], 1, -1).astype(np.int8)]),
        groups=np.concatenate([dataset.groups, lender.groups[rows]]),
    )


def _auroc(logits_T: np.ndarray, labels_T: np.ndarray) -> float:
    """From the positives' ranks. Tokens that have no label, or that the probe skips, are left out."""
    counts_T = (labels_T >= 0) & ~np.isnan(logits_T)
    is_positive = labels_T[counts_T] == 1
    positives = int(is_positive.sum())
    negatives = len(is_positive) - positives
    if positives == 0 or negatives == 0:
        return np.nan
    rank_sum = pd.Series(logits_T[counts_T]).rank()[is_positive].sum()
    return (rank_sum - positives * (positives + 1) / 2) / (positives * negatives)


def _joined_labels(store: Store, target: Target) -> np.ndarray:
    """The labels of all the store's tokens, end to end."""
    pieces = []
    for exchange, length in zip(store, store.array("length"), strict=True):
        labels = token_labels(exchange, target)
        pieces.append(np.full(length, -1, np.int8) if labels is None else labels)
    return np.concatenate(pieces)


def token_aurocs(probes: Sequence[Probe], targets: Sequence[Target], store: Store, device: str) -> list[float]:
    """Each probe's AUROC over the labelled tokens of the store; NaN unless they hold both classes."""
    labels = {target: _joined_labels(store, target) for target in set(targets)}
    lengths = store.array("length")
    is_labelled_T = np.max(list(labels.values()), axis=0) >= 0
    has_labels_E = np.logical_or.reduceat(is_labelled_T, np.cumsum(lengths) - lengths)
    if not has_labels_E.any():
        return [np.nan] * len(probes)

    view = store.select(np.flatnonzero(has_labels_E))
    in_view_T = np.repeat(has_labels_E, lengths)
    step = max(1, MOST_VALUES // int(in_view_T.sum()))
    found = []
    for first in range(0, len(probes), step):
        logits_PT = score_tokens(probes[first : first + step], view, device)
        for logits_T, target in zip(logits_PT, targets[first : first + step], strict=True):
            found.append(_auroc(logits_T, labels[target][in_view_T]))
    return found
