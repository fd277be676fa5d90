"""The labels that a `Target` gives to rows and tokens: 1 to flag, 0 not to, and -1 for unknown."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from actcache import Exchange, Store, UserError
from actcache.data import labels_of
from actcache.storage import UNLABELLED, cell_text
from probes.core import Target
from probes.labels.categories import cell_categories, has_category, rows_in_category, rows_without_category
from probes.labels.config import LabelSettings
from probes.labels.views import check_column, joined_column, once_per_store


def row_labels(store: Store, target: Target) -> np.ndarray:
    """An int8 label for each row. A probe with this target neither learns from nor is judged on a row with -1."""
    labels = _plain_labels(store, target.column, target.positive)
    if target.category_column is not None:
        labels = _category_labels(store, target, labels)
    elif target.category is not None:
        labels = _span_labels(store, target.category, labels)
    if target.left_out is not None:
        column, value = target.left_out
        labels = np.where(_cell_texts(store, column) == value, UNLABELLED, labels)
    return labels.astype(np.int8)


def joined_labels(stores: Sequence[Store], target: Target) -> np.ndarray:
    """`row_labels` of all the stores."""
    return np.concatenate([row_labels(store, target) for store in stores])


def token_labels(exchange: Exchange, target: Target) -> np.ndarray | None:
    """An int8 label for each stored token, or None if no turn or span of the exchange speaks of this target."""
    if target.column or target.positive:  # turns and spans belong to the store's own label
        return None
    if target.left_out is not None:
        column, value = target.left_out
        if cell_text(exchange.columns.get(column)) == value:
            return None
    if target.category is None or target.category_column is None or target.category in exchange.store.span_categories:
        return exchange.token_labels(target.category)

    # The marked turns and spans name no category, so they take the row's.
    labels = exchange.token_labels()
    cell = exchange.columns.get(target.category_column)
    if labels is None or has_category(cell, target.category):
        return labels
    return np.where(labels == 1, 0 if cell_categories(cell) else UNLABELLED, labels).astype(np.int8)


def target_to_judge(own: Target, settings: LabelSettings, stores: Sequence[Store]) -> Target:
    """What a probe with the target `own` should flag in these stores. Rows held out of its training count too.

    Only values that the user has just typed must occur in the stores, since benign data has none to flag.
    """
    target = replace(settings.applied_to(own), left_out=None)
    if settings.applied_to(Target()).positive:
        check_target(stores, target)
    if target.category_column is not None and not _are_benign(stores, target):
        check_column(stores, target.category_column)
    return target


def _are_benign(stores: Sequence[Store], target: Target) -> bool:
    """Such rows need no categories."""
    labels = joined_labels(stores, uncategorised(target))
    return bool(labels.max() == 0)


def uncategorised(target: Target) -> Target:
    """The target that flags a row of any category."""
    return replace(target, category=None, category_column=None)


def check_target(stores: Sequence[Store], target: Target) -> None:
    """Refuse positive values that none of the stores has.

    `row_labels` cannot tell, since one store or one selection may rightly lack the class to flag.
    """
    if target.column != "" and target.positive:
        values = [value for store in stores for value in _label_values(store, target.column)]
        labels_of(values, target.column or "label", target.positive)


@once_per_store
def _cell_texts(store: Store, column: str) -> np.ndarray:
    return np.array([cell_text(cell) for cell in joined_column([store], column)], object)


@once_per_store
def _plain_labels(store: Store, column: str | None, positive: tuple[str, ...]) -> np.ndarray:
    """The labels before categories and held-out rows are considered."""
    if column == "":
        return np.full(len(store), UNLABELLED)
    if not positive and column in (None, store.label_column):
        return store.labels
    # The positive values are added so that they are found, even if these rows hold only the other class.
    labels = labels_of([*_label_values(store, column), *positive], column or "label", positive)
    return np.array([UNLABELLED if label is None else label for label in labels[: len(store)]])


def _label_values(store: Store, column: str | None) -> list[Any]:
    """The labels as they were written. A store that did not keep them has its own 0 and 1 under the name `label`."""
    column = column or store.label_column or "label"
    if column in store.column_names:
        return store.column(column)
    if column == "label":
        return [None if label == UNLABELLED else label for label in store.array("label").tolist()]
    raise UserError(
        f"The store {store.name} has no column '{column}' to take labels from. "
        f"Its columns are: {', '.join(store.column_names) or 'none'}. "
        "Name another with --label-column, or add it with actcache relabel."
    )


def _category_labels(store: Store, target: Target, plain: np.ndarray) -> np.ndarray:
    """One category against the rest. A row labelled 0 is never flagged, whatever its topic."""
    assert target.category_column is not None and target.category is not None
    labels = rows_in_category(store, target.category_column, target.category).astype(np.int8)

    # Where rows have no labels of their own, a blank cell means that no category applies. Otherwise only 0 says so.
    has_own_labels = store.has_labels if target.column is None else target.column != ""
    if has_own_labels or target.category_column not in store.column_names:
        labels[rows_without_category(store, target.category_column)] = UNLABELLED
    labels[plain == 0] = 0
    return labels


class _Spans(NamedTuple):
    rows_with: dict[str, list[int]]  # by category
    all_have_categories: np.ndarray  # whether a row has marked tokens, and each of them is in some category


@once_per_store
def _spans(store: Store) -> _Spans:
    rows_with: dict[str, list[int]] = {}
    all_have_categories = np.zeros(len(store), bool)
    for row, exchange in enumerate(store):
        marks = exchange.annotation.marks
        categories = {run.category for run in marks.flagged} if marks else set()
        all_have_categories[row] = bool(categories) and None not in categories
        for category in filter(None, categories):
            rows_with.setdefault(category, []).append(row)
    return _Spans(rows_with=rows_with, all_have_categories=all_have_categories)


def _span_labels(store: Store, category: str, plain: np.ndarray) -> np.ndarray:
    """1 with a span of the category, and 0 if all that is marked belongs to others. A row labelled 0 stays so."""
    spans = _spans(store)
    labels = np.where(spans.all_have_categories, 0, UNLABELLED)
    labels[spans.rows_with.get(category, [])] = 1
    labels[plain == 0] = 0
    return labels
