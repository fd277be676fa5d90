"""Labels, validation splits, and exchanges that occur on both sides of one."""

from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from actcache import Store, UserError
from actcache.storage import UNLABELLED, cell_text
from actcache.support import log

HOLD_OUT_FOLDS = 5


def joined(stores: Sequence[Store], name: str) -> np.ndarray:
    return np.concatenate([store.array(name) for store in stores])


def check_labelled(stores: Sequence[Store]) -> None:
    for store in stores:
        if unlabelled := int((store.array("label") == UNLABELLED).sum()):
            raise UserError(
                f"{unlabelled} of the {len(store)} rows of {store.name} have no label. "
                "Extract the data with a label column, or with --label 0 or --label 1 for a whole file."
            )


def check_both_classes(stores: Sequence[Store], purpose: str) -> None:
    check_labelled(stores)
    if len(classes := np.unique(joined(stores, "label"))) < 2:
        raise UserError(
            f"The {purpose} data ({', '.join(store.name for store in stores)}) has one class only: "
            f"every label is {classes[0]}. Add rows, or a store, with the label {1 - classes[0]}."
        )


def _clusters(stores: Sequence[Store]) -> np.ndarray:
    """Rows that must stay together: those of one `group`, and those with the same tokens."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    groups = [cell_text(value) for store in stores for value in store.column("group")]
    firsts: dict[object, int] = {}
    links = [
        (row, firsts.setdefault(key, row))
        for row, keys in enumerate(zip(joined(stores, "fingerprint").tolist(), groups, strict=True))
        for key in keys
        if key != ""
    ]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(len(groups), len(groups)))
    return connected_components(graph, directed=False)[1]


def hold_out(stores: Sequence[Store], seed: int) -> tuple[list[Store], list[Store]]:
    """Training and validation views: a fifth held out, stratified by label, with each group whole."""
    labels, clusters = joined(stores, "label"), _clusters(stores)
    folds = min(HOLD_OUT_FOLDS, *(len(np.unique(clusters[labels == label])) for label in (0, 1)))
    splits = (
        StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(labels, labels, clusters)
        if folds > 1
        else ()
    )
    for sides in splits:
        if all(len(np.unique(labels[side])) == 2 for side in sides):
            log.info(f"Holding out {len(sides[1])} of {len(labels)} exchanges for validation.")
            return _views(stores, sides[0]), _views(stores, sides[1])
    raise UserError("There are too few rows or groups of each class to hold some out. Add more, or give --val.")


def _views(stores: Sequence[Store], rows: np.ndarray) -> list[Store]:
    ends = np.cumsum([len(store) for store in stores])
    shares = np.split(rows, np.searchsorted(rows, ends[:-1]))
    return [
        store.select(share - (end - len(store)))
        for store, share, end in zip(stores, shares, ends, strict=True)
        if len(share)
    ]


def subsample(stores: Sequence[Store], count: int, seed: int) -> list[Store]:
    total = sum(map(len, stores))
    if count > total:
        raise UserError(f"The limit is {count} exchanges, and there are only {total}. Lower it.")
    return _views(stores, np.sort(np.random.default_rng(seed).permutation(total)[:count]))


def overlap_warning(store: Store, fingerprints: np.ndarray, other: str) -> str | None:
    """What to say of the store's exchanges that the other side has too, if there are any."""
    if not len(both := np.flatnonzero(np.isin(store.array("fingerprint"), fingerprints))):
        return None
    examples = ", ".join(f"'{store[index].id}'" for index in both[:3])
    return (
        f"Overlap: {len(both)} of the {len(store)} exchanges of {store.name} also occur in the {other} data "
        f"({examples}), so its figures look better than they are."
    )
