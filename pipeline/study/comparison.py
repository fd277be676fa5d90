"""An experiment's metrics across its models, as one DataFrame, and the tables and figures drawn from it."""

import pandas as pd

from probes.report import METRIC_NAMES, Section, grouped_bars
from probes.results import Results

COLUMNS = ["model", "variant", "site", "dataset", "metric", "is_domain", "mean", "deviation", "low", "high", "category"]
NO_VALUE = "-"


def comparison_of(model: str, results: Results) -> pd.DataFrame:
    """One model's rows of results.csv. They are those of its summary.csv, so the two always agree."""
    summary = results.frames.summary.rename(columns={"is_average": "is_domain"})
    return summary.assign(model=model)[COLUMNS]


def metric_section(comparison: pd.DataFrame, metric: str) -> Section:
    """A row for each model and probe, and a column for each dataset and average."""
    frame = _for_people(comparison, metric)
    frame["column"] = frame["dataset"].where(~frame["is_domain"], frame["dataset"] + " (mean)")
    frame["cell"] = [
        _percent(mean, deviation) for mean, deviation in zip(frame["mean"], frame["deviation"], strict=True)
    ]
    cells = _pivot(frame, rows=["model", "probe", "site"], columns="column", values="cell")
    cells = cells.fillna(NO_VALUE).reset_index()
    return Section(
        METRIC_NAMES[metric], "Percent; ± over seeds.", list(cells), cells.to_numpy().tolist(), name_columns=3
    )


def metric_figure(comparison: pd.DataFrame, metric: str) -> bytes:
    """Each probe on the averages, or on the datasets if there are none.

    The colours tell apart the sites, or else the models, or else the datasets: the first of those that varies.
    """
    frame = _for_people(comparison, metric)
    if frame["is_domain"].any():
        frame = frame[frame["is_domain"]].copy()
    varying = [name for name in ("site", "model", "dataset") if len(set(frame[name]) - {NO_VALUE}) > 1]
    colour, *in_label = varying or ["dataset"]
    frame["label"] = frame[[*in_label, "probe"]].agg(", ".join, axis="columns")
    means = 100 * _pivot(frame, rows=["label"], columns=colour, values="mean")
    deviations = 100 * _pivot(frame, rows=["label"], columns=colour, values="deviation")
    intervals = {}
    for name in means:
        ends = [means[name] - deviations[name], means[name] + deviations[name]]
        intervals[name] = pd.concat(ends, axis="columns").to_numpy()
    title = METRIC_NAMES[metric] if "dataset" in varying else f"{METRIC_NAMES[metric]}: {frame['dataset'].iloc[0]}"
    return grouped_bars(
        list(means.index),
        {name: means[name].to_numpy() for name in means},
        title=title,
        axis="percent, ± deviation over seeds",
        intervals=intervals,
    )


def _for_people(comparison: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The rows of one metric, with a `probe` column that includes any category."""
    frame = comparison[comparison["metric"] == metric].copy()
    frame["probe"] = frame["variant"].where(frame["category"] == "", frame["category"] + ": " + frame["variant"])
    return frame


def _pivot(frame: pd.DataFrame, *, rows: list[str], columns: str, values: str) -> pd.DataFrame:
    """As `DataFrame.pivot`, but rows and columns stay in the order in which they first occur."""
    pivoted = frame.pivot(index=rows, columns=columns, values=values)
    return pivoted.reindex(index=frame.set_index(rows).index.unique(), columns=frame[columns].unique())


def _percent(mean: float, deviation: float) -> str:
    if pd.isna(deviation):
        return f"{100 * mean:.1f}"
    return f"{100 * mean:.1f} ± {100 * deviation:.1f}"
