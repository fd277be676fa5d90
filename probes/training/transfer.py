"""Transfer: how much worse a probe does on a source, a language or the like that it has never seen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actcache import Workers
from actcache.storage import cell_text
from probes.bank import score_store
from probes.core import Probe
from probes.labels import joined_column, joined_labels
from probes.results.metrics import ranking_metrics
from probes.training.plan import FitPlan

TRANSFER_FILE = "transfer.csv"
METRICS = ("auroc", "log_auroc")


def transfer_rows(
    probes: Sequence[Probe], plan: FitPlan, column: str, device: str = "auto", workers: Workers | None = None
) -> list[dict[str, Any]]:
    """For each ordinary probe and each value of the column, its figures beside those of its twin without that value.

    Both are judged on the validation rows with the value, which neither was trained on. A value with one class
    borrows the other class from the other validation rows.
    """
    scores_PE = np.concatenate([score_store(probes, store, device, workers).score for store in plan.val], axis=1)
    scores_of = {_identity(probe): scores_E for probe, scores_E in zip(probes, scores_PE, strict=True)}
    values = sorted({cell_text(cell) for cell in joined_column(plan.train, column)} - {""})
    values_E = np.array([cell_text(cell) for cell in joined_column(plan.val, column)], object)
    labels_of = {target: joined_labels(plan.val, target) for target in {probe.target for probe in probes}}

    rows = []
    for probe in probes:
        if probe.target.left_out is not None:
            continue
        for value in values:
            twin = replace(probe, target=replace(probe.target, left_out=(column, value)))
            row = {"probe": probe.name, "category": probe.target.category, "column": column, "held_out": value}
            row |= _comparison(
                seen_E=scores_of[_identity(probe)],
                unseen_E=scores_of.get(_identity(twin)),
                labels_E=labels_of[probe.target],
                own_E=values_E == value,
            )
            rows.append(row)
    return rows


def _identity(probe: Probe) -> tuple[object, ...]:
    return probe.variant, probe.features, probe.seed, probe.target


def _comparison(
    seen_E: np.ndarray, unseen_E: np.ndarray | None, labels_E: np.ndarray, own_E: np.ndarray
) -> dict[str, Any]:
    """`unseen_E` is None if no probe could be trained without the value."""
    positives_E = own_E & (labels_E == 1)
    negatives_E = own_E & (labels_E == 0)
    note = ""
    if not positives_E.any() and not negatives_E.any():
        note = "no validation rows"
    elif not positives_E.any():
        positives_E = labels_E == 1
        note = "positives borrowed"
    elif not negatives_E.any():
        negatives_E = labels_E == 0
        note = "negatives borrowed"

    seen = ranking_metrics(seen_E[positives_E], seen_E[negatives_E])
    if unseen_E is None:
        unseen = dict.fromkeys(METRICS, np.nan)
        note = "one class without it"
    else:
        unseen = ranking_metrics(unseen_E[positives_E], unseen_E[negatives_E])

    row: dict[str, Any] = {"n_pos": int(positives_E.sum()), "n_neg": int(negatives_E.sum())}
    for metric in METRICS:
        row[f"{metric}_seen"] = seen[metric]
        row[f"{metric}_held_out"] = unseen[metric]
        row[f"{metric}_drop"] = seen[metric] - unseen[metric]
    row["note"] = note
    return row
