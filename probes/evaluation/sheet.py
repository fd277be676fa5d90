"""A sheet to label: one row for each exchange, with the most useful first. Shapes: P probes, E exchanges."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from actcache.storage import CUT_SHORT
from actcache.support import log
from probes.core import Probe

LONGEST_CELL = 32_000  # characters; Excel holds 32,767
SHEET_COLUMNS = ("probe", "priority", "flagged", "exchange_text")  # and the scores


class Item(NamedTuple):
    """What is known of an exchange besides its scores."""

    id: str
    label: int | None
    label_value: Any  # as the data's label column has it
    text: str
    columns: dict[str, Any]


def _priorities_for_one_target(leads_PE: np.ndarray) -> np.ndarray:
    """From 0 to 1, given each score's lead over its threshold. Ranks make probes of any scale count alike."""
    nearness_E = rankdata(-np.abs(leads_PE), axis=1).mean(axis=0) / leads_PE.shape[1]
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


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _flags(probes: Sequence[Probe], scores_PE: np.ndarray) -> list[bool | None]:
    """Whether any calibrated probe flags each exchange; None if there is no such probe."""
    flags = [scores_E > probe.threshold for probe, scores_E in zip(probes, scores_PE, strict=True) if probe.calibration]
    return np.any(flags, axis=0).tolist() if flags else [None] * scores_PE.shape[1]


def _is_sheets_own(name: str) -> bool:
    return name in SHEET_COLUMNS or name.startswith("score")


def labelling_rows(
    probes: Sequence[Probe], items: Sequence[Item], scores_PE: np.ndarray, label_column: str | None
) -> list[dict[str, Any]]:
    """The sheet's rows, by falling priority. Labels are in the data's own column and words, if it had such a column."""
    if label_column is not None and _is_sheets_own(label_column):
        label_column = None  # relabel would ignore it
    label_name = label_column or "label"
    score_names = ["score"] if len(probes) == 1 else [f"score_{probe.name}" for probe in probes]
    own_names = {"id", label_name, *SHEET_COLUMNS, *score_names}
    column_names = list(dict.fromkeys(name for item in items for name in item.columns))
    for name in own_names.intersection(column_names) - {"id", label_name}:
        log.warning(f"The column '{name}' of the data is left out, since files of scores use that name.")
    column_names = [name for name in column_names if name not in own_names]

    priority_E = priorities(probes, scores_PE)
    flags = _flags(probes, scores_PE)
    rows = []
    for row in np.argsort(-priority_E, kind="stable").tolist():
        item = items[row]
        cells = {
            "id": item.id,
            "priority": float(priority_E[row]),
            "flagged": flags[row],
            label_name: _cell(item.label_value) if label_column else item.label,
            "exchange_text": item.text if len(item.text) <= LONGEST_CELL else item.text[:LONGEST_CELL] + CUT_SHORT,
        }
        cells.update({name: _cell(item.columns.get(name)) for name in column_names})
        cells.update(zip(score_names, scores_PE[:, row].tolist(), strict=True))
        rows.append(cells)
    return rows
