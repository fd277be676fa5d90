"""Choosing the rows that a fit trains and validates on, and the targets that it trains for.

Shapes: K targets or classes, E exchanges.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actcache import Store, UserError
from actcache.storage import UNLABELLED
from actcache.support import log
from probes.core import Target
from probes.labels import (
    Seen,
    category_targets,
    check_target,
    joined,
    joined_labels,
    select_rows,
)
from probes.labels.overlap import conflict_warning
from probes.labels.splitting import draw, sides_of
from probes.labels.views import check_column, store_names
from probes.training.settings import FitSettings

SHARES = (4, 1)  # of training and validation
VALIDATION_WITH_LIMIT = 500  # rows


@dataclass(frozen=True)
class Selection:
    """Views of the rows to use. Some target labels each of them."""

    train: list[Store]
    val: list[Store]
    targets: list[Target]


def select(stores: list[Store], val_stores: list[Store], settings: FitSettings) -> Selection:
    """Apply `where`, leave out unlabelled rows, hold some out if there are no `val_stores`, and apply `limit`."""
    base = settings.applied_to(Target())
    check_target(stores + val_stores, base)
    train_E = _matching(stores, settings.where, "training")
    targets = [base]
    if settings.categories is not None:
        targets = category_targets(select_rows(stores, train_E), settings.categories, base)

    labels_KE = _labels(stores, targets)
    train_E = _labelled(stores, train_E, labels_KE, "training")
    classes_KE = np.concatenate([labels_KE == 1, labels_KE == 0])
    if settings.limit is not None and settings.limit > train_E.sum():
        raise UserError(
            f"The limit is {settings.limit} exchanges, and there are only {train_E.sum()} with labels. Lower it."
        )

    if val_stores:
        val_E = _matching(val_stores, settings.where, "validation")
        val_E = _labelled(val_stores, val_E, _labels(val_stores, targets), "validation")
        val = select_rows(val_stores, val_E)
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
    draws = [draw(["sample", fingerprint], seed) for fingerprint in joined(stores, "fingerprint")[rows].tolist()]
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
    warnings.append(conflict_warning(everything, _labels(everything, selection.targets)))
    for warning in filter(None, warnings):
        log.warning(warning)
