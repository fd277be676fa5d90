"""The figures of single detectors: on whole datasets, on slices of them, and exchange by exchange."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from actcache.storage import cell_text
from probes.results.detector import Detector
from probes.results.intervals import Draws
from probes.results.metrics import METRICS, ranking_metrics, threshold_at_1pct_fpr
from probes.results.scored import Scored, Sides

LENGTH_EDGES = (32, 128, 512, 2048)  # tokens
SLICE_COLUMNS = [
    *("probe", "variant", "site", "dataset", "column", "value", "n_pos", "n_neg"),
    *METRICS,
    *("fpr", "tpr", "threshold_from", "category"),
]


class Slice(NamedTuple):
    column: str
    value: str
    rows: np.ndarray


def _flagged_share(scores: np.ndarray, threshold: float | None) -> float:
    if threshold is None or len(scores) == 0:
        return np.nan
    return float(np.mean(scores > threshold))


def _known(values: np.ndarray) -> pd.Series:
    return pd.Series(values, dtype=float).dropna()


def metrics_row(dataset: Scored, number: int, detector: Detector, draws: Draws | None) -> dict[str, Any]:
    """One row of `metrics.csv`. `number` is the detector's place in the dataset's arrays."""
    labels = dataset.labels[number]
    sides = dataset.sides(number)
    row = {
        "probe": detector.name,
        "aggregator": detector.aggregator,
        "streaming": detector.streaming,
        "site": detector.site,
        "seed": detector.seed,
        "dataset": dataset.name,
        "n_pos": len(sides.positives),
        "n_neg": len(sides.negatives),
        **ranking_metrics(sides.positives, sides.negatives),
    }
    interval = draws.interval() if draws else None
    for place, metric in enumerate(METRICS):
        row[f"{metric}_low"] = interval.low[place] if interval else np.nan
        row[f"{metric}_high"] = interval.high[place] if interval else np.nan
    row["variant"] = detector.variant
    row["parameters"] = detector.parameters
    row["threshold"] = detector.threshold
    row["fpr"] = _flagged_share(sides.negatives, detector.threshold)
    row["tpr"] = _flagged_share(sides.positives, detector.threshold)
    row["median_tokens_to_flag"] = _known(dataset.scores.flagged_at[number, labels == 1]).median()
    for measure in ("logit_variance", "probability_variance"):
        variances = Sides.of(getattr(dataset.scores, measure)[number], labels)
        row[f"{measure}_pos"] = _known(variances.positives).mean()
        row[f"{measure}_neg"] = _known(variances.negatives).mean()
    row["category"] = detector.category
    row["run"] = detector.run
    row["layer"] = detector.layer
    row["n_unlabelled"] = int(np.sum(labels[: len(dataset.store)] < 0))
    if dataset.token_auroc is not None:
        row["token_auroc"] = dataset.token_auroc[number]
    return row


def scores_frame(dataset: Scored, number: int, detector: Detector) -> pd.DataFrame:
    """One detector's rows of `scores.csv`: all of the store's own, and the borrowed ones that count for it."""
    labels = pd.Series(dataset.labels[number], dtype="Int64")
    frame = pd.DataFrame(
        {
            "probe": detector.name,
            "dataset": dataset.name,
            "id": dataset.ids,
            "label": labels.mask(labels < 0),
            "score": dataset.scores.score[number],
        }
    )
    is_own = frame.index < len(dataset.store)
    return frame[is_own | (dataset.labels[number] == 1)]


def column_slices(dataset: Scored, columns: Sequence[str]) -> Iterator[Slice]:
    """The rows with each value of each column. Borrowed positives belong to every value."""
    borrowed = np.arange(len(dataset.store), len(dataset.groups))
    for column in columns:
        if column not in dataset.store.column_names:
            continue
        values = pd.Series([cell_text(value) for value in dataset.store.column(column)])
        for value, members in values.groupby(values):
            yield Slice(column=column, value=value, rows=np.concatenate([members.index, borrowed]))


def length_slices(dataset: Scored) -> Iterator[Slice]:
    """The rows in each range of lengths that has negatives."""
    is_negative = (dataset.labels == 0).any(axis=0)
    for low, high in zip((1, *LENGTH_EDGES), (*LENGTH_EDGES, np.inf), strict=True):
        rows = np.flatnonzero((dataset.lengths >= low) & (dataset.lengths < high))
        if is_negative[rows].any():
            value = f"{low} or more" if high == np.inf else f"{low} to {high - 1}"
            yield Slice(column="tokens", value=value, rows=rows)


def _slice_threshold(detector: Detector, negatives: np.ndarray) -> float | None:
    if detector.threshold is None and len(negatives):
        return threshold_at_1pct_fpr(negatives)
    return detector.threshold


def slice_rows(dataset: Scored, detectors: Sequence[Detector], slices: Iterator[Slice]) -> Iterator[dict[str, Any]]:
    """Rows of `breakdowns.csv` or `by_length.csv`. A detector without a threshold gets the one for 1% FPR."""
    thresholds = [_slice_threshold(each, dataset.sides(number).negatives) for number, each in enumerate(detectors)]
    for part in slices:
        for number, detector in enumerate(detectors):
            sides = Sides.of(dataset.scores.score[number, part.rows], dataset.labels[number, part.rows])
            yield {
                "probe": detector.name,
                "variant": detector.variant,
                "site": detector.site,
                "dataset": dataset.name,
                "column": part.column,
                "value": part.value,
                "n_pos": len(sides.positives),
                "n_neg": len(sides.negatives),
                **ranking_metrics(sides.positives, sides.negatives),
                "fpr": _flagged_share(sides.negatives, thresholds[number]),
                "tpr": _flagged_share(sides.positives, thresholds[number]),
                "threshold_from": "1% FPR on this dataset" if detector.threshold is None else "calibration",
                "category": detector.category,
            }
