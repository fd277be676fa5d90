"""Which probes and exchanges the explanation shows."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from actcache import Store, UserError
from actcache.storage import UNLABELLED
from probes.core.probe import Probe

MOST_PROBES = 4  # more columns would be too narrow to read

# A heading, a label, 1 for the highest scores or -1 for the lowest, and a share of the page.
_KINDS = (
    ("Negatives that score highest", 0, 1, 2),
    ("Positives that score lowest", 1, -1, 2),
    ("Clear positives", 1, 1, 1),
    ("Clear negatives", 0, -1, 1),
    ("Unlabelled, highest scores", UNLABELLED, 1, 3),
    ("Unlabelled, lowest scores", UNLABELLED, -1, 1),
)


def choose_probes(probes: Sequence[Probe]) -> list[Probe]:
    """All if they fit. Otherwise of the first seed: different variants, streaming ones, and the best in validation."""
    if len(probes) <= MOST_PROBES:
        return list(probes)
    seed = min(probe.seed for probe in probes)
    ranked = sorted(
        (probe for probe in probes if probe.seed == seed),
        key=lambda probe: (not probe.aggregator.streaming, min(probe.training.get("curves", {}).get("val", [np.inf]))),
    )
    best_of_variant = {probe.variant: probe for probe in reversed(ranked)}
    return sorted(ranked, key=lambda probe: probe is not best_of_variant[probe.variant])[:MOST_PROBES]


def rows_with_ids(store: Store, ids: Sequence[str]) -> list[int]:
    known = np.array(store.ids, object)
    rows = {id: np.flatnonzero(known == id).tolist() for id in ids}
    if missing := [id for id, found in rows.items() if not found]:
        raise UserError(f"{store.name} has no exchange with the id '{missing[0]}'. Its ids look like '{known[0]}'.")
    return list(chain(*rows.values()))


def _extremes(scores_PE: np.ndarray) -> np.ndarray:
    """The exchanges from the top, with each probe's own highest first: that is where probes disagree."""
    places_PE = (-scores_PE).argsort(1, stable=True).argsort(1)
    return np.lexsort((places_PE.sum(0), places_PE.min(0)))


def telling_rows(scores_PE: np.ndarray, labels_E: np.ndarray, limit: int) -> dict[str, list[int]]:
    """Up to `limit` rows under their headings: mostly the worst mistakes, and some clear cases."""
    candidates = []
    for heading, label, sign, share in _KINDS:
        rows = np.flatnonzero(labels_E == label)
        best = rows[_extremes(sign * scores_PE[:, rows])[:limit]].tolist()
        candidates += [(place / share, heading, row) for place, row in enumerate(best)]
    headings: dict[int, str] = {}
    for _, heading, row in sorted(candidates, key=lambda candidate: candidate[0]):
        if len(headings) < limit:
            headings.setdefault(row, heading)
    groups = {heading: [row for row in headings if headings[row] == heading] for heading, *_ in _KINDS}
    return {heading: rows for heading, rows in groups.items() if rows}
