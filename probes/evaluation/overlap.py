"""Warnings for test exchanges that a probe has already met."""

from collections.abc import Sequence

import numpy as np

from actcache import Store
from probes.core import Probe
from probes.labels import overlap_warning

# The data that shaped a probe, and the field of `Probe` that holds its fingerprints.
_FIELDS = {"training": "trained_on", "validation": "validated_on", "calibration": "calibrated_on"}
_PROMPT_FIELDS = {"training or validation": "seen_prompts", "calibration": "calibrated_prompts"}


def _fingerprints(probes: Sequence[Probe], field: str) -> np.ndarray:
    """The probes of a run, which may be thousands, all hold the same ones."""
    distinct = {getattr(probe, field).numpy().tobytes() for probe in probes}
    return np.unique(np.frombuffer(b"".join(distinct), np.int64))


def _prompt_warning(store: Store, is_new: np.ndarray, prompts: np.ndarray, data: str) -> str | None:
    """Of exchanges that are new only in their reply, as after `extract --reply`."""
    shared = np.flatnonzero(is_new & np.isin(store.array("prompt_fingerprint"), prompts))
    if len(shared) == 0:
        return None
    return (
        f"Overlap: {len(shared)} of the {len(store)} exchanges of {store.name}, such as '{store[shared[0]].id}', "
        f"differ only in their reply from some in the {data} data, so its figures may look better than they are."
    )


def overlap_warnings(probes: Sequence[Probe], stores: Sequence[Store]) -> list[str]:
    """A sentence for each store and each kind of data that it shares exchanges with."""
    met = {data: _fingerprints(probes, field) for data, field in _FIELDS.items()}
    met_exchanges = np.concatenate(list(met.values()))
    met_prompts = {data: _fingerprints(probes, field) for data, field in _PROMPT_FIELDS.items()}
    found = []
    for store in stores:
        found += [overlap_warning(store, fingerprints, data) for data, fingerprints in met.items()]
        is_new = ~np.isin(store.array("fingerprint"), met_exchanges)
        found += [_prompt_warning(store, is_new, prompts, data) for data, prompts in met_prompts.items()]
    return list(dict.fromkeys(filter(None, found)))
