"""A sheet to label: one row for each exchange, with the most useful first. Shapes: P probes, E exchanges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from actcache.data import SheetRow, is_placed_copy, sheet_of
from probes.core import Probe


def _priorities_for_one_target(leads_PE: np.ndarray) -> np.ndarray:
    """From 0 to 1, given each score's lead over its threshold. Ranks make probes of any scale count alike."""
    nearness_E = pd.DataFrame(-np.abs(leads_PE).T).rank().to_numpy().mean(axis=1) / leads_PE.shape[1]
    if len(leads_PE) == 1:
        return nearness_E
    flagging_E = (leads_PE > 0).mean(axis=0)
    disagreement_E = 2 * np.minimum(flagging_E, 1 - flagging_E)
    return (nearness_E + disagreement_E) / 2


def priorities(probes: Sequence[Probe], scores_PE: np.ndarray) -> np.ndarray:
    """High where scores are near their thresholds, or probes disagree. Probes for other targets may rightly differ."""
    leads_PE = scores_PE - np.array([[probe.threshold or 0.0] for probe in probes])
    by_target = []
    for target in {probe.target for probe in probes}:
        by_target.append(_priorities_for_one_target(leads_PE[[probe.target == target for probe in probes]]))
    return np.max(by_target, axis=0)


def _flags(probes: Sequence[Probe], scores_PE: np.ndarray) -> list[bool | None]:
    """Whether any calibrated probe flags each exchange; None if there is no such probe."""
    flags = [scores_E > probe.threshold for probe, scores_E in zip(probes, scores_PE, strict=True) if probe.calibration]
    return np.any(flags, axis=0).tolist() if flags else [None] * scores_PE.shape[1]


def labelling_rows(
    probes: Sequence[Probe], rows: Sequence[SheetRow], scores_PE: np.ndarray, label_column: str | None
) -> list[dict[str, Any]]:
    """A row that was placed in contexts is listed once, since `relabel` corrects its copies with it."""
    own = [number for number, row in enumerate(rows) if not is_placed_copy(row.columns)] or list(range(len(rows)))
    scores_PE = scores_PE[:, own]
    return sheet_of(
        [rows[number] for number in own],
        label_column,
        priorities=priorities(probes, scores_PE).tolist(),
        flags=_flags(probes, scores_PE),
        scores={probe.name: scores_E for probe, scores_E in zip(probes, scores_PE.tolist(), strict=True)},
    )
