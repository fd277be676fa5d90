"""Results as tables for people: in percent, as a mean and deviation over seeds, one category at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from probes.report.listing import Listing
from probes.report.sections import METRIC_NAMES, MISSING, Section, spread
from probes.results import Results, Variant


class Measure(NamedTuple):
    heading: str
    column: str  # of `Results.metrics`
    scale: float = 100
    digits: int = 1


def _summary(listing: Listing) -> pd.DataFrame:
    """The listed rows of the summary, with their `estimate` and `interval` as text."""
    summary = listing.rows_of(listing.results.frames.summary)
    estimates = []
    intervals = []
    for row in summary.itertuples():
        deviation = f" ± {100 * row.deviation:.1f}" if row.seeds > 1 else ""
        estimates.append(f"{100 * row.mean:.1f}{deviation}")
        intervals.append(f"{100 * row.low:.1f} to {100 * row.high:.1f}")
    return summary.assign(estimate=pd.Series(estimates, dtype=str), interval=pd.Series(intervals, dtype=str))


def _across(rows: pd.DataFrame, columns: str, values: str) -> pd.DataFrame:
    """A row for each listed name, and a column for each value of `columns`, in the order in which they come."""
    return rows.pivot(index="listed_name", columns=columns, values=values)[rows[columns].unique()]


def _size(listing: Listing, dataset: str) -> str:
    metrics = listing.rows_of(listing.results.frames.metrics)
    counts = metrics.loc[metrics["dataset"] == dataset, ["n_pos", "n_neg"]]
    if counts.empty:
        return f"The mean over {', '.join(listing.results.frames.averages[dataset])}."
    return f"{counts['n_pos'].max():,} positives, {counts['n_neg'].max():,} negatives."


def headline_sections(results: Results) -> list[Section]:
    """All three metrics on the data as a whole, narrow enough for a terminal."""
    sections = []
    for listing in Listing.each(results):
        summary = _summary(listing)
        overall = summary[summary["dataset"] == results.overall]
        if overall.empty:
            continue
        cells = _across(overall, "metric", "estimate")
        cells.columns = ["AUROC", "TPR at 1%", "Log AUROC"]
        cells["95% interval"] = _across(overall, "metric", "interval")["log_auroc"]
        caption = f"{_size(listing, str(results.overall))} {listing.percent} The interval is of log-space AUROC."
        sections += listing.section(f"Results on {results.overall}", caption, cells)
    return sections


def dataset_sections(listing: Listing) -> list[Section]:
    """All three metrics with their intervals: a table for each dataset and average, the overall one first."""
    summary = _summary(listing)
    summary["cell"] = summary["estimate"] + " (" + summary["interval"] + ")"
    sections = []
    for dataset in sorted(summary["dataset"].unique(), key=lambda name: name != listing.results.overall):
        cells = _across(summary[summary["dataset"] == dataset], "metric", "cell").rename(columns=METRIC_NAMES)
        caption = f"{_size(listing, dataset)} {listing.percent} 95% interval in brackets."
        sections += listing.section(f"Results on {dataset}", caption, cells)
    return sections


def metric_sections(results: Results, metric: str) -> list[Section]:
    """One metric, with a column for each dataset. A lone dataset needs no such table."""
    if len(results.ranked) < 2:
        return []
    sections = []
    for listing in Listing.each(results):
        summary = _summary(listing)
        cells = _across(summary[summary["metric"] == metric], "dataset", "estimate")
        sections += listing.section(f"{METRIC_NAMES[metric]} by dataset", listing.percent, cells)
    return sections


def _measure_sections(
    results: Results, measures: list[Measure], title: str, caption: str, order: Sequence[Variant] = ()
) -> list[Section]:
    """For one dataset, a table with the measures across. For several, a table for each measure."""
    sections = []
    for listing in Listing.each(results, order):
        seeds = listing.rows_of(results.frames.metrics).groupby(["listed_name", "dataset"], sort=False)
        cells = pd.DataFrame(
            {each.heading: seeds[each.column].agg(spread, scale=each.scale, digits=each.digits) for each in measures}
        )
        if len(results.datasets) == 1:
            sections += listing.section(f"{title} on {results.datasets[0].name}", caption, cells.droplevel("dataset"))
            continue
        for heading in cells:
            by_dataset = _across(cells.reset_index(), "dataset", heading)
            sections += listing.section(title if heading == title else f"{title}: {heading}", caption, by_dataset)
    return sections


def threshold_sections(results: Results) -> list[Section]:
    measures = [
        Measure("FPR", "fpr"),
        Measure("TPR", "tpr"),
        Measure("tokens until the flag", "median_tokens_to_flag", scale=1, digits=0),
    ]
    caption = "Rates are in percent. Tokens are a median over the caught positives."
    return _measure_sections(results, measures, "At the calibrated threshold", caption)


def token_sections(results: Results) -> list[Section]:
    if "token_auroc" not in results.frames.metrics:
        return []
    caption = "Percent. How well the token logits tell the labelled spans and turns from the other tokens."
    means = results.frames.metrics.groupby(["variant", "site", "category"])["token_auroc"].mean()
    order = [Variant(*key) for key in means.sort_values(ascending=False).index]
    return _measure_sections(results, [Measure("Token AUROC", "token_auroc")], "Token AUROC", caption, order)


def variance_sections(results: Results) -> list[Section]:
    measures = [
        Measure("logit, positives", "logit_variance_pos", scale=1, digits=2),
        Measure("logit, negatives", "logit_variance_neg", scale=1, digits=2),
        Measure("probability, positives", "probability_variance_pos", scale=1, digits=4),
        Measure("probability, negatives", "probability_variance_neg", scale=1, digits=4),
    ]
    return _measure_sections(results, measures, "Window variance", "Within an exchange, on average.")


def threshold_origin(results: Results) -> str:
    origins = {
        "set for 1% FPR on each dataset" if detector.threshold is None else "calibrated"
        for detector in results.detectors
    }
    return f"Thresholds are {', or else '.join(sorted(origins))}."


def _slice_section(listing: Listing, rows: pd.DataFrame, measure: Measure) -> list[Section]:
    """One measure for each value of one column of one dataset."""
    column = rows["column"].iloc[0]
    values = rows.groupby("value", sort=False)
    cells = rows.groupby(["value", "listed_name"], sort=False)[measure.column].agg(spread).reset_index()
    cells = _across(cells, "value", measure.column).reindex(map(listing.name, listing.variants)).T
    cells = cells[(cells != MISSING).any(axis=1)]
    if cells.empty:
        return []
    counts = values[["n_pos", "n_neg"]].max().map("{:,}".format).set_axis(["positives", "negatives"], axis=1)
    cells = pd.concat([counts.loc[cells.index], cells], axis=1).rename(index={"": "(blank)"})
    if len(listing.variants) > max(len(cells), 3):  # the longer side goes down the page
        cells = cells.T
    origin = f" {threshold_origin(listing.results)}" if measure.column in ("fpr", "tpr") else ""
    section = Section(
        title=listing.titled(f"{measure.heading} by {column} on {rows['dataset'].iloc[0]}"),
        caption=listing.percent + origin,
        header=[column, *cells.columns],
        rows=[list(row) for row in cells.itertuples(name=None)],
    )
    return [section]


def _slice_sections(results: Results, frame: pd.DataFrame, measures: list[Measure]) -> list[Section]:
    borrowers = {dataset.name for dataset in results.datasets if dataset.lent is not None}
    sections = []
    for listing in Listing.each(results):
        for (dataset, _), rows in listing.rows_of(frame).groupby(["dataset", "column"], sort=False):
            for measure in measures:
                if measure.column != "tpr" or dataset not in borrowers:  # lent positives are the same in every row
                    sections += _slice_section(listing, rows, measure)
    return sections


def breakdown_sections(results: Results) -> list[Section]:
    measures = [
        Measure("AUROC", "auroc"),
        Measure("Log-space AUROC", "log_auroc"),
        Measure("FPR", "fpr"),
        Measure("TPR", "tpr"),
    ]
    return _slice_sections(results, results.frames.breakdowns, measures)


def length_sections(results: Results) -> list[Section]:
    return _slice_sections(results, results.frames.by_length, [Measure("FPR", "fpr")])
