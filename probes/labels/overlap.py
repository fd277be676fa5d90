"""Exchanges that occur twice: on both sides of a split, or with both labels."""

from collections.abc import Sequence

import numpy as np

from actcache import Store
from probes.labels.views import joined

EXAMPLES = 3


def overlap_warning(store: Store, fingerprints: np.ndarray, other: str) -> str | None:
    """What to say of the store's exchanges that the `other` data has too, if there are any."""
    shared = np.flatnonzero(np.isin(store.array("fingerprint"), fingerprints))
    if not len(shared):
        return None
    examples = ", ".join(f"'{store[row].id}'" for row in shared[:EXAMPLES])
    return (
        f"Overlap: {len(shared)} of the {len(store)} exchanges of {store.name} also occur in the {other} data "
        f"({examples}), so its figures look better than they are."
    )


def conflict_warning(stores: Sequence[Store], labels_KE: np.ndarray) -> str | None:
    """What to say of identical exchanges with opposite labels, if there are any. K counts the targets."""
    fingerprints = joined(stores, "fingerprint")
    conflicts: set[int] = set()
    for labels in labels_KE:
        conflicts.update(np.intersect1d(fingerprints[labels == 0], fingerprints[labels == 1]).tolist())
    if not conflicts:
        return None

    ids = np.array([id for store in stores for id in store.ids], object)
    examples = []
    for fingerprint in sorted(conflicts)[:EXAMPLES]:
        twins = ids[fingerprints == fingerprint][:EXAMPLES]
        examples.append(" and ".join(f"'{id}'" for id in twins))
    rows = np.isin(fingerprints, list(conflicts)).sum()
    return (
        f"Conflict: {rows} rows are identical exchanges with opposite labels ({'; '.join(examples)}). "
        "No probe can tell them apart. Correct them with actcache relabel."
    )
