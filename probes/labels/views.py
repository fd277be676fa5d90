"""Several stores as one list of rows: the first store's, then the second's, and so on.

A rule that must also run before any model is loaded takes `RowsOrStores`: such stores, or the rows of a data file.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from actcache import Store
from actcache.data import Row
from actcache.settings import check_choice
from actcache.storage import UNLABELLED

Found = TypeVar("Found")
RowsOrStores = Sequence[Row] | Sequence[Store]


def once_per_store(read: Callable[..., Found]) -> Callable[..., Found]:
    """Keep what `read(store, ...)` finds for as long as that store or view is in use. Callers must not change it.

    An open store never changes, and hundreds of targets ask it about the same column.
    """
    kept: WeakKeyDictionary[Store, dict[tuple, Found]] = WeakKeyDictionary()

    @wraps(read)
    def remembering(store: Store, *arguments: Any) -> Found:
        found = kept.setdefault(store, {})
        if arguments not in found:
            found[arguments] = read(store, *arguments)
        return found[arguments]

    return remembering


def joined(stores: Sequence[Store], name: str) -> np.ndarray:
    """`store.array(name)` of all the stores."""
    return np.concatenate([store.array(name) for store in stores])


def joined_column(data: RowsOrStores, name: str) -> list[Any]:
    """A column's value in each row, or None where a row or a store lacks it."""
    values: list[Any] = []
    for each in data:
        if isinstance(each, Row):
            values.append(each.columns.get(name))
        else:
            values += each.column(name) if name in each.column_names else [None] * len(each)
    return values


def own_labels(data: RowsOrStores) -> np.ndarray:
    """Each row's own label: 1, 0, or -1 for none."""
    labels: list[int] = []
    for each in data:
        if isinstance(each, Row):
            labels.append(UNLABELLED if each.label is None else each.label)
        else:
            labels += each.labels.tolist()
    return np.array(labels, int)


def store_names(stores: Sequence[Store]) -> str:
    return ", ".join(store.name for store in stores)


def check_column(stores: Sequence[Store], name: str) -> None:
    """Refuse a column that none of the stores has."""
    names = {name for store in stores for name in store.column_names}
    check_choice("column", name, sorted(names))


def select_rows(stores: Sequence[Store], keep: np.ndarray) -> list[Store]:
    """Views of the rows where `keep` is true. A store with no such row is dropped."""
    views = []
    start = 0
    for store in stores:
        rows = np.flatnonzero(keep[start : start + len(store)])
        if len(rows):
            views.append(store.select(rows))
        start += len(store)
    return views
