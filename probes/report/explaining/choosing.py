"""Which probes and exchanges the page shows. Shapes: P probes, E exchanges."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actcache import Store, UserError
from actcache.storage import UNLABELLED
from probes.core import Probe
from probes.core.deployment import probes_to_deploy, validation_loss

MOST_PROBES = 4  # more columns would be too narrow to read


class _Kind(NamedTuple):
    heading: str
    label: int
    highest_first: bool
    share: int  # of the page, against the other kinds


class _Candidate(NamedTuple):
    turn: float  # kinds with a larger share get their turns sooner
    heading: str
    row: int


_KINDS = (
    _Kind("Negatives that score highest", label=0, highest_first=True, share=2),
    _Kind("Positives that score lowest", label=1, highest_first=False, share=2),
    _Kind("Clear positives", label=1, highest_first=True, share=1),
    _Kind("Clear negatives", label=0, highest_first=False, share=1),
    _Kind("Unlabelled, highest scores", label=UNLABELLED, highest_first=True, share=3),
    _Kind("Unlabelled, lowest scores", label=UNLABELLED, highest_first=False, share=1),
)


def choose_probes(probes: Sequence[Probe]) -> list[Probe]:
    """All if they fit. Otherwise those to deploy, then the best in validation of other variants, streaming first."""
    if len(probes) <= MOST_PROBES:
        return list(probes)
    ranked = sorted(probes, key=lambda probe: (not probe.aggregator.streaming, validation_loss(probe)))
    best_of_variant: dict[tuple[str, str], Probe] = {}
    for probe in ranked:
        best_of_variant.setdefault((probe.run, probe.variant), probe)
    preferred = dict.fromkeys([*probes_to_deploy(probes), *best_of_variant.values(), *ranked])
    return list(preferred)[:MOST_PROBES]


def rows_with_ids(store: Store, ids: Sequence[str]) -> list[int]:
    known = np.array(store.ids, object)
    rows = []
    for id in dict.fromkeys(ids):
        matches = np.flatnonzero(known == id).tolist()
        if not matches:
            raise UserError(f"{store.name} has no exchange with the id '{id}'. Its ids look like '{known[0]}'.")
        rows += matches
    return rows


def _from_the_top(scores_PE: np.ndarray) -> np.ndarray:
    """The exchanges in order, with each probe's own highest first: that is where probes disagree."""
    places_PE = (-scores_PE).argsort(axis=1, stable=True).argsort(axis=1)
    return np.lexsort((places_PE.sum(axis=0), places_PE.min(axis=0)))


def telling_rows(scores_PE: np.ndarray, labels_PE: np.ndarray, limit: int) -> dict[str, list[int]]:
    """Up to `limit` rows under their headings: mostly the worst mistakes, and some clear cases."""
    candidates = []
    for kind in _KINDS:
        rows = np.flatnonzero(labels_PE.max(axis=0) == kind.label)
        signed_PE = scores_PE if kind.highest_first else -scores_PE
        # A probe for one category makes no mistake by passing the positives of another.
        signed_PE = np.where(labels_PE == kind.label, signed_PE, -np.inf)
        order = _from_the_top(signed_PE[:, rows])
        for place, row in enumerate(rows[order[:limit]].tolist()):
            candidates.append(_Candidate(turn=place / kind.share, heading=kind.heading, row=row))

    groups: dict[str, list[int]] = {kind.heading: [] for kind in _KINDS}
    taken: set[int] = set()
    for candidate in sorted(candidates, key=lambda candidate: candidate.turn):
        if len(taken) < limit and candidate.row not in taken:
            taken.add(candidate.row)
            groups[candidate.heading].append(candidate.row)
    return {heading: rows for heading, rows in groups.items() if rows}
