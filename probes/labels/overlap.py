"""Recognising the rows that a probe has already met, and those related to them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actcache import Store
from actcache.data import CONTEXT
from actcache.storage import digest_number
from probes.core import Probe
from probes.labels.clusters import clusters_from, group_hash, keys_of
from probes.labels.views import RowsOrStores, joined_column

EXAMPLES = 3


@dataclass(frozen=True)
class Seen:
    """The hashes by which some rows, and any that are related to them, are recognised in other data.

    Those of a probe or a store are of tokens, so they recognise the rows of stores. Those of `Row`s recognise `Row`s.
    """

    prompts: set[int]  # and whole exchanges
    earlier_prompts: set[int]
    groups: set[int]  # with those of the contexts that rows were placed in

    @staticmethod
    def of(data: RowsOrStores) -> "Seen":
        keys = keys_of(data)
        return Seen(
            prompts={each for row in keys for each in row.own} | conversations_in_contexts(data),
            earlier_prompts={each for row in keys for each in row.earlier_prompts},
            groups={group_hash(group) for row in keys for group in (row.group, *row.contexts) if group},
        )

    @staticmethod
    def in_fitting(probes: Sequence[Probe]) -> "Seen":
        """What trained any of the probes, or chose it or its epoch."""
        return Seen(
            prompts=_recorded(probes, "trained_on", "validated_on", "seen_prompts"),
            earlier_prompts=_recorded(probes, "seen_earlier_prompts"),
            groups=_recorded(probes, "seen_groups"),
        )

    @staticmethod
    def in_calibration(probes: Sequence[Probe]) -> "Seen":
        """What set the threshold of any of the probes."""
        return Seen(
            prompts=_recorded(probes, "calibrated_on", "calibrated_prompts"),
            earlier_prompts=set(),
            groups=_recorded(probes, "calibrated_groups"),
        )

    def among(self, data: RowsOrStores) -> np.ndarray:
        """Whether each row would be in one cluster with a seen row, or was placed in a context that was seen."""
        keys = keys_of(data)
        is_linked = [
            row.prompt in self.earlier_prompts
            or not self.prompts.isdisjoint([*row.own, *row.earlier_prompts])
            or self._has_group(row.group)
            for row in keys
        ]
        has_seen_context = np.array([any(map(self._has_group, row.contexts)) for row in keys], bool)
        clusters = clusters_from(keys)
        return np.isin(clusters, clusters[np.array(is_linked, bool)]) | has_seen_context

    def _has_group(self, group: str) -> bool:
        return bool(group) and group_hash(group) in self.groups

    def warning(self, store: Store, data: str) -> str | None:
        """What to say of the store's seen rows, if it has any. `data` says what they were used for."""
        seen = np.flatnonzero(self.among([store]))
        if not len(seen):
            return None
        examples = ", ".join(f"'{store[row].id}'" for row in seen[:EXAMPLES])
        return (
            f"Overlap: {len(seen)} of the {len(store)} exchanges of {store.name} ({examples}) also occur in the {data} "
            "data, or share a prompt, a group or a context with it, so its figures look better than they are."
        )


def conversations_in_contexts(data: RowsOrStores) -> set[int]:
    """The hashes of the conversations that the contexts among these rows were made of."""
    rows = zip(joined_column(data, "placement"), joined_column(data, "made_of"), strict=True)
    return {digest_number(digest) for placement, made_of in rows if placement == CONTEXT for digest in made_of or ()}


def _recorded(probes: Sequence[Probe], *fields: str) -> set[int]:
    """The probes of a run, which may be thousands, all hold the same hashes."""
    distinct = {getattr(probe, field).numpy().tobytes() for probe in probes for field in fields}
    return set(np.frombuffer(b"".join(distinct), np.int64).tolist())


def overlap_warnings(probes: Sequence[Probe], stores: Sequence[Store]) -> list[str]:
    """A sentence for each store and each kind of data that shaped the probes and is related to its rows."""
    uses = {"training or validation": Seen.in_fitting(probes), "calibration": Seen.in_calibration(probes)}
    warnings = [seen.warning(store, data) for store in stores for data, seen in uses.items()]
    return list(dict.fromkeys(filter(None, warnings)))
