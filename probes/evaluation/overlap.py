"""Warnings for test exchanges that a probe has already met."""

from collections.abc import Sequence

import numpy as np

from actcache import Store
from probes.core import Probe
from probes.labels import overlap_warning

# The data that shaped a probe, and the field of `Probe` that holds its fingerprints.
_FIELDS = {"training": "trained_on", "validation": "validated_on", "calibration": "calibrated_on"}


def _fingerprints(probes: Sequence[Probe], field: str) -> np.ndarray:
    return np.unique(np.concatenate([getattr(probe, field).numpy() for probe in probes]))


def overlap_warnings(probes: Sequence[Probe], stores: Sequence[Store]) -> list[str]:
    """A sentence for each store and each kind of data that it shares exchanges with."""
    met = {data: _fingerprints(probes, field) for data, field in _FIELDS.items()}
    found = []
    for store in stores:
        found += [overlap_warning(store, fingerprints, data) for data, fingerprints in met.items()]
    return list(dict.fromkeys(filter(None, found)))
