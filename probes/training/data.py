"""Choosing the rows that a fit trains and validates on, and the targets that those rows can teach.

Shapes: K targets or classes, E exchanges.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from actcache import Store, UserError
from actcache.settings import ROLES, pick
from actcache.storage import UNLABELLED, cell_text, opposite_labels_warning
from actcache.support import log, uniform
from probes.bank.sampler import Corpus
from probes.core import Features, Target
from probes.labels import (
    Seen,
    category_targets,
    check_target,
    joined,
    joined_column,
    joined_labels,
    select_rows,
    token_labels,
)
from probes.labels.categories import rows_in_category, span_targets
from probes.labels.split import sides_of
from probes.labels.views import check_column, store_names
from probes.training.config import FitSettings

SHARES = (4, 1)  # of training and validation
VALIDATION_WITH_LIMIT = 500  # rows

MAX_HELD_OUT_VALUES = 50

# The labels that a target gives in some stores.
Classes = Callable[[Sequence[Store], Target], set[int]]


@dataclass(frozen=True)
class Selection:
    """Views of the rows to use. Some target labels each of them."""

    train: list[Store]
    val: list[Store]
    targets: list[Target]


def select(stores: list[Store], val_stores: list[Store], settings: FitSettings, features: Features) -> Selection:
    """Apply `where`, leave out rows with no label or no token to read, hold some out if need be, and apply `limit`."""
    base = settings.applied_to(Target())
    check_target(stores + val_stores, base)
    train_E = _matching(stores, settings.where, "training")
    targets = [base]
    if settings.categories is not None:
        targets = category_targets(select_rows(stores, train_E), settings.categories, base)

    labels_KE = _labels(stores, targets)
    train_E = _labelled(stores, train_E, labels_KE, "training")
    train_E = _readable(stores, train_E, features, "training")
    classes_KE = np.concatenate([labels_KE == 1, labels_KE == 0])
    if settings.limit is not None and settings.limit > train_E.sum():
        raise UserError(
            f"The limit is {settings.limit} exchanges, and there are only {train_E.sum()} with labels. Lower it."
        )

    if val_stores:
        val_E = _matching(val_stores, settings.where, "validation")
        val_E = _labelled(val_stores, val_E, _labels(val_stores, targets), "validation")
        val = select_rows(val_stores, _readable(val_stores, val_E, features, "validation"))
    else:
        train_E, held_E = _hold_out(stores, train_E, classes_KE, settings.shuffle_seed)
        val = select_rows(stores, _limited_validation(stores, held_E, classes_KE, settings))

    if settings.limit is not None:
        if settings.limit > train_E.sum():
            log.warning(f"Training on {train_E.sum():,} rows, not {settings.limit:,}: the others validate.")
        train_E = _sample(stores, train_E, classes_KE, settings.limit, settings.shuffle_seed)

    selection = Selection(train=select_rows(stores, train_E), val=val, targets=targets)
    _warn_of_repeats(selection)
    return selection


def _labels(stores: Sequence[Store], targets: Sequence[Target]) -> np.ndarray:
    return np.stack([joined_labels(stores, target) for target in targets])


def _matching(stores: Sequence[Store], where: Mapping[str, Any] | None, side: str) -> np.ndarray:
    """The rows that meet the conditions. One store may have none, as long as another has some."""
    if not where:
        return np.ones(sum(map(len, stores)), bool)
    for key in where:
        check_column(stores, key.removesuffix("!"))
    matching_E = np.concatenate([store.matching(where) for store in stores])
    if not matching_E.any():
        raise UserError(
            f"No row of the {side} data ({store_names(stores)}) matches {dict(where)}. "
            "Check the values' spelling and case."
        )
    return matching_E


def _labelled(stores: Sequence[Store], rows_E: np.ndarray, labels_KE: np.ndarray, side: str) -> np.ndarray:
    """Those of the rows that some target labels."""
    labelled_E = rows_E & (labels_KE != UNLABELLED).any(0)
    if not labelled_E.any():
        raise UserError(
            f"The {side} rows of {store_names(stores)} have no label. "
            "Name a column with --label-column, or add labels with actcache relabel."
        )
    unlabelled = rows_E.sum() - labelled_E.sum()
    if unlabelled:
        log.warning(f"Leaving out {unlabelled:,} unlabelled rows of the {rows_E.sum():,} in the {side} data.")
    return labelled_E


def _readable(stores: Sequence[Store], rows_E: np.ndarray, features: Features, side: str) -> np.ndarray:
    """Those of the rows that have a token with one of the roles."""
    readable_E = rows_E & (Corpus(stores, features).lengths > 0)
    lack = f"no token with the role {' or '.join(features.roles)}"
    if not readable_E.any():
        raise UserError(f"The {side} rows of {store_names(stores)} have {lack}. Fit with more --roles.")
    unread = rows_E.sum() - readable_E.sum()
    if unread:
        log.warning(f"Leaving out {unread:,} of the {rows_E.sum():,} {side} rows, which have {lack}.")
    return readable_E


def _hold_out(
    stores: Sequence[Store], rows_E: np.ndarray, classes_KE: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that train, and those that validate."""
    sides_E = sides_of(stores, rows_E, SHARES, classes_KE, seed)
    train_E = sides_E == 0
    held_E = sides_E == 1
    if not (train_E.any() and held_E.any()):
        raise UserError("There are too few rows or groups of each class to hold some out. Add more, or give --val.")
    log.info(f"Holding out {held_E.sum():,} of {rows_E.sum():,} exchanges for validation.")
    astride = (rows_E & ~train_E & ~held_E).sum()
    if astride:
        log.info(f"Leaving out {astride:,} placed rows whose context is on the other side. With --val, none is lost.")
    return train_E, held_E


def _limited_validation(
    stores: Sequence[Store], held_E: np.ndarray, classes_KE: np.ndarray, settings: FitSettings
) -> np.ndarray:
    """A small sample should not wait for a fifth of a large store in every epoch."""
    if settings.limit is None:
        return held_E
    count = max(VALIDATION_WITH_LIMIT, settings.limit // SHARES[0])
    return _sample(stores, held_E, classes_KE, count, settings.shuffle_seed)


def _sample(stores: Sequence[Store], rows_E: np.ndarray, classes_KE: np.ndarray, count: int, seed: int) -> np.ndarray:
    """At most `count` of the rows, with one of each class first. A smaller sample is part of a larger one."""
    rows = np.flatnonzero(rows_E)
    draws = [uniform(seed, ["sample", fingerprint]) for fingerprint in joined(stores, "fingerprint")[rows].tolist()]
    shuffled = rows[np.argsort(draws, kind="stable")]
    firsts = [row for class_E in classes_KE for row in shuffled[class_E[shuffled]][:1].tolist()]
    ordered = list(dict.fromkeys([*firsts, *shuffled.tolist()]))
    sample_E = np.zeros_like(rows_E)
    sample_E[ordered[:count]] = True
    return sample_E


def _warn_of_repeats(selection: Selection) -> None:
    everything = selection.train + selection.val
    trained_on = Seen.of(selection.train)
    warnings = [trained_on.warning(store, "training") for store in selection.val]
    warnings.append(opposite_labels_warning(everything, _labels(everything, selection.targets)))
    for warning in filter(None, warnings):
        log.warning(warning)


@dataclass(frozen=True)
class UsableTargets:
    """The targets to train for, and why any others were dropped."""

    targets: list[Target]
    problems: list[str]


def row_targets(selection: Selection, settings: FitSettings) -> UsableTargets:
    """For aggregators that learn from a label on each row."""
    targets = [target for target in selection.targets if _is_policy(selection, target)]
    if not targets:
        raise UserError(
            f"Every row with a category in '{settings.categories}' is labelled 0, so there is nothing to flag. "
            "To go by the categories alone, pass --label-column ''."
        )
    return _usable(selection, targets, settings.hold_out, _row_classes)


def token_targets(selection: Selection, settings: FitSettings) -> UsableTargets:
    """For aggregators that learn from a label on each token. Their categories are the spans', if those have any."""
    if not any(store.has_token_labels for store in selection.train):
        return UsableTargets([], ["No token has a label. Give some messages a label or spans with actcache relabel."])
    if settings.label_column or settings.positive:
        return UsableTargets(
            [], ["Turns and spans belong to the stores' own label. Leave out --label-column and --positive."]
        )
    targets = selection.targets
    if settings.categories is not None and span_targets(selection.train):
        by_category = {target.category: target for target in selection.targets}
        targets = [by_category.get(target.category, target) for target in span_targets(selection.train)]
    roles = pick("role", settings.roles, ROLES)
    return _usable(selection, targets, settings.hold_out, partial(_token_classes, roles=roles))


def _is_policy(selection: Selection, target: Target) -> bool:
    """A category such as "none", which only rows labelled 0 have, is nothing to flag."""
    if target.category_column is None or target.category is None:
        return True
    stores = selection.train + selection.val
    named_E = np.concatenate([rows_in_category(store, target.category_column, target.category) for store in stores])
    benign = (named_E & (joined_labels(stores, target) == 0)).sum()
    if benign and benign == named_E.sum():
        log.info(f"No probe is trained for '{target.category}', as all its rows are labelled 0.")
        return False
    if benign:
        log.warning(
            f"{benign:,} of the {named_E.sum():,} rows of '{target.category}' are labelled 0, and count as benign. "
            "To go by the categories alone, pass --label-column ''."
        )
    return True


def _usable(
    selection: Selection, targets: Sequence[Target], hold_out: str | None, classes_of: Classes
) -> UsableTargets:
    """Each target that has both classes, followed by its copies with one value of `hold_out` left out."""
    left_outs = [] if hold_out is None else [(hold_out, value) for value in _values(selection.train, hold_out)]
    found = []
    problems = []
    for target in targets:
        problem = _problem(selection, target, classes_of)
        if problem:
            problems.append(problem)
            continue
        found.append(target)
        for left_out in left_outs:
            without = replace(target, left_out=left_out)
            problem = _problem(selection, without, classes_of)
            if problem:
                problems.append(problem)
            else:
                found.append(without)
    return UsableTargets(found, problems)


def _values(stores: Sequence[Store], column: str) -> list[str]:
    check_column(stores, column)
    values = sorted({cell_text(cell) for cell in joined_column(stores, column)} - {""})
    if not 2 <= len(values) <= MAX_HELD_OUT_VALUES:
        raise UserError(
            f"--hold-out needs a column with 2 to {MAX_HELD_OUT_VALUES} values in the training data, "
            f"and '{column}' has {len(values):,}. Name another, such as the rows' source."
        )
    return values


def _problem(selection: Selection, target: Target, classes_of: Classes) -> str | None:
    for side, stores in {"training": selection.train, "validation": selection.val}.items():
        missing = {0, 1} - classes_of(stores, target)
        if not missing:
            continue
        scope = "" if target.category is None else f" for '{target.category}'"
        if target.left_out is not None:
            scope += " without {}={}".format(*target.left_out)
        unit = "row" if classes_of is _row_classes else "token"
        return (
            f"The {side} data ({', '.join(store.name for store in stores)}) has one class only{scope}: "
            f"no {unit} has the label {max(missing)}. Add such rows, from more than one group."
        )
    return None


def _row_classes(stores: Sequence[Store], target: Target) -> set[int]:
    return set(np.unique(joined_labels(stores, target)).tolist())


def _token_classes(stores: Sequence[Store], target: Target, roles: Sequence[str]) -> set[int]:
    classes: set[int] = set()
    for store in stores:
        for exchange in store:
            labels = token_labels(exchange, target)
            if labels is not None:
                classes.update(labels[np.isin(exchange.roles, roles)].tolist())
            if classes >= {0, 1}:
                return classes
    return classes
