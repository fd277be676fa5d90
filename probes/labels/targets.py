"""The labels that a `Target` gives to rows and tokens: 1 to flag, 0 not to, and -1 for unknown."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actcache import Exchange, Store, UserError
from actcache.data import labels_of
from actcache.storage import UNLABELLED, cell_text
from probes.core import Target
from probes.labels.categories import cell_categories, has_category
from probes.labels.views import check_column, joined_column


def row_labels(store: Store, target: Target) -> np.ndarray:
    """An int8 label for each row. A probe with this target neither learns from nor is judged on a row with -1."""
    labels = _plain_labels(store, target)
    if target.category_column is not None:
        labels = _category_labels(store, target, labels)
    elif target.category is not None:
        labels = _span_labels(store, target.category, labels)
    if target.left_out is not None:
        labels = np.where(rows_with([store], *target.left_out), UNLABELLED, labels)
    return labels.astype(np.int8)


def joined_labels(stores: Sequence[Store], target: Target) -> np.ndarray:
    """`row_labels` of all the stores."""
    return np.concatenate([row_labels(store, target) for store in stores])


def rows_with(stores: Sequence[Store], column: str, value: str) -> np.ndarray:
    """Whether each row has this value in the column."""
    return np.array([cell_text(cell) == value for cell in joined_column(stores, column)])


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


def check_target(stores: Sequence[Store], target: Target) -> None:
    """Refuse a column or a positive value that none of the stores has.

    `row_labels` cannot tell, since one store or one selection may rightly lack the class to flag.
    """
    if target.category_column is not None:
        check_column(stores, target.category_column)
    if target.column != "" and target.positive:
        values = [value for store in stores for value in _label_values(store, target.column)]
        labels_of(values, target.column or "label", target.positive)


def _plain_labels(store: Store, target: Target) -> np.ndarray:
    """The labels before categories and held-out rows are considered."""
    if target.column == "":
        return np.full(len(store), UNLABELLED)
    if not target.positive and (target.column is None or target.column == store.label_column):
        return store.array("label")
    # The positive values are added so that they are found, even if these rows hold only the other class.
    values = [*_label_values(store, target.column), *target.positive]
    labels = labels_of(values, target.column or "label", target.positive)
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
    cells = joined_column([store], target.category_column)
    labels = np.array([has_category(cell, target.category) for cell in cells], np.int8)

    # Where rows have no labels of their own, a blank cell means that no category applies. Otherwise only 0 says so.
    has_own_labels = store.has_labels if target.column is None else target.column != ""
    if has_own_labels or target.category_column not in store.column_names:
        blank = np.array([not cell_categories(cell) for cell in cells])
        labels[blank] = UNLABELLED
    labels[plain == 0] = 0
    return labels


def _span_labels(store: Store, category: str, plain: np.ndarray) -> np.ndarray:
    """1 with a span of the category, and 0 if all that is marked belongs to others."""
    labels = np.where(plain == 0, 0, UNLABELLED)
    for row in np.flatnonzero(plain != 0).tolist():
        marked = store[row].token_labels()
        own = store[row].token_labels(category)
        if marked is None or own is None:
            continue
        if (own == 1).any():
            labels[row] = 1
        elif (marked == 1).any() and (own[marked == 1] == 0).all():
            labels[row] = 0
    return labels
