"""Results as tables for people: in percent, as a mean and deviation over seeds, one category at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from probes.report.sections import METRIC_NAMES, MISSING, Section, spread
from probes.results import Results, VariantKey

MOST_ROWS = 30
MOST_LAYER_ROWS = 8  # a plot shows the other layers
MOST_LINES = 10
CHOSEN = "*"
NOT_STREAMING = "†"
MOST_PAIRS = 45  # rows of a table


@dataclass(frozen=True)
class Listing:
    """The variants of one category, highest first. Of very many, the leading ones and those chosen to deploy."""

    results: Results
    category: str
    order: Sequence[VariantKey]  # of all categories

    @staticmethod
    def each(results: Results, order: Sequence[VariantKey] = ()) -> list["Listing"]:
        """A listing for each category, by default in the order of the standings."""
        return [Listing(results, category, order or results.standings) for category in results.categories]

    @cached_property
    def all_variants(self) -> list[VariantKey]:
        return [variant for variant in self.order if variant.category == self.category]

    @cached_property
    def chosen(self) -> list[VariantKey]:
        """One for each run that has a streaming probe, in the order of the runs."""
        return [each.key for each in self.results.detectors if each.is_chosen and each.category == self.category]

    @cached_property
    def variants(self) -> list[VariantKey]:
        single_layers = [each for each in self.all_variants if self.results.first_seed(each).layer is not None]
        dropped = set(single_layers[MOST_LAYER_ROWS:])
        leading = [variant for variant in self.all_variants if variant not in dropped][:MOST_ROWS]
        return [variant for variant in self.all_variants if variant in leading or variant in self.chosen]

    def name(self, variant: VariantKey) -> str:
        if variant in self.results.starred:
            return f"{variant.label} {CHOSEN}"
        return variant.label if self.results.first_seed(variant).streaming else f"{variant.label} {NOT_STREAMING}"

    def titled(self, title: str) -> str:
        return f"{title}, category {self.category}" if self.category else title

    @property
    def percent(self) -> str:
        seeds = max(len(self.results.variants[variant]) for variant in self.variants)
        return f"Percent, ± the deviation over {seeds} seeds." if seeds > 1 else "Percent."

    def rows_of(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The rows of a table of results that are about the listed variants, with each one's `listed_name`."""
        names = pd.DataFrame(self.variants, columns=["variant", "site", "category"])
        names["listed_name"] = [self.name(variant) for variant in self.variants]
        return frame.merge(names, on=["variant", "site", "category"])

    def section(self, title: str, caption: str, cells: pd.DataFrame) -> list[Section]:
        """A table of `cells`, which are indexed by listed name. Empty rows and columns go, and an empty table too."""
        cells = cells.reindex([self.name(variant) for variant in self.variants])
        cells = cells.mask(cells == MISSING).dropna(how="all").dropna(how="all", axis=1).fillna(MISSING)
        if cells.empty:
            return []
        starred = [self.name(variant) for variant in self.chosen if variant in self.results.starred]
        if len(self.variants) < len(self.all_variants):
            caption = (
                f"Showing {len(self.variants)} of {len(self.all_variants)} rows; the CSV files have all. {caption}"
            )
        section = Section(
            title=self.titled(title),
            caption=caption,
            header=["probe", *cells.columns],
            rows=[list(row) for row in cells.itertuples(name=None)],
            bold_rows=tuple(number for number, name in enumerate(cells.index) if name in starred),
        )
        return [section]


def legend(results: Results) -> str:
    """What the marks after the names mean."""
    meanings = []
    if results.review and results.review.earlier:
        meanings.append(f"{CHOSEN} marks a guard only if it is clearly the best at its threshold.")
    elif results.guard:
        meanings.append(f"{CHOSEN} is the choice to deploy, made without looking at these scores.")
    if not all(detector.streaming for detector in results.detectors):
        meanings.append(f"{NOT_STREAMING} does not stream, so it cannot guard generation.")
    return " ".join(meanings)


def leaders(results: Results) -> list[VariantKey]:
    """The variants that get a line in a plot: the chosen, then the highest of each kind, if not all fit."""
    chosen = [detector.key for detector in results.detectors if detector.is_chosen]
    ranked = list(dict.fromkeys([*chosen, *results.standings]))
    if len(ranked) <= MOST_LINES:
        return ranked
    first_of_kind: dict[tuple[str, str, str], VariantKey] = {}
    for variant in ranked:
        detector = results.first_seed(variant)
        first_of_kind.setdefault((detector.run, detector.family or variant.name, variant.category), variant)
    return list(first_of_kind.values())[:MOST_LINES]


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
        is_unknown = row.high - row.low > 0.999
        intervals.append("too few rows" if is_unknown else f"{100 * row.low:.1f} to {100 * row.high:.1f}")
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
    results: Results, measures: list[Measure], title: str, caption: str, order: Sequence[VariantKey] = ()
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
    order = [VariantKey(*key) for key in means.sort_values(ascending=False).index]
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


class Lead(NamedTuple):
    """How far one variant is ahead of another on the data as a whole, in percentage points."""

    points: float
    low: float
    high: float

    @property
    def text(self) -> str:
        # Adding zero turns a negative zero into a plain one.
        return f"{self.points + 0:+.1f} ({self.low + 0:+.1f} to {self.high + 0:+.1f})"

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def verdict(self) -> str:
        if not self.is_clear:
            return "unclear"
        return "better" if self.low > 0 else "worse"


class Pair(NamedTuple):
    first: VariantKey
    second: VariantKey


def leads(results: Results, metric: str) -> dict[Pair, Lead]:
    """The first's lead over the second, for each compared pair in both orders."""
    differences = results.frames.differences
    overall = differences[(differences["dataset"] == results.overall) & (differences["metric"] == metric)]
    found = {}
    for row in overall.itertuples():
        first = VariantKey(name=row.first, site=row.first_site, category=row.category)
        second = VariantKey(name=row.second, site=row.second_site, category=row.category)
        found[Pair(first, second)] = Lead(points=100 * row.difference, low=100 * row.low, high=100 * row.high)
        found[Pair(second, first)] = Lead(points=-100 * row.difference, low=-100 * row.high, high=-100 * row.low)
    return found


def _pair_section(listing: Listing, title: str, pairs: Sequence[Pair]) -> list[Section]:
    results = listing.results
    by_metric = [leads(results, "auroc"), leads(results, "log_auroc")]
    rows = []
    for pair in pairs:
        if pair in by_metric[0]:
            cells = [f"{found[pair].text} {found[pair].verdict}" for found in by_metric]
            rows.append([listing.name(pair.first), listing.name(pair.second), *cells])
    if not rows:
        return []
    section = Section(
        title=listing.titled(f"{title} on {results.overall}"),
        caption="The lead in percentage points, with its paired 95% interval. differences.csv has more.",
        header=["probe", "against", "AUROC", "Log-space AUROC"],
        rows=rows[:MOST_PAIRS],
        name_columns=2,
    )
    return [section]


def run_sections(results: Results) -> list[Section]:
    """Each later run against each earlier one: first their chosen probes, then like against like."""
    order = {variant: number for number, variant in enumerate(results.variants)}
    sections = []
    for listing in Listing.each(results):
        pairs = [Pair(first=later, second=earlier) for earlier, later in combinations(listing.chosen, 2)]
        for two in combinations(listing.all_variants, 2):
            if results.frames.differ_in_run(*two):
                pairs.append(Pair(*sorted(two, key=order.__getitem__, reverse=True)))
        sections += _pair_section(listing, "Run against run", list(dict.fromkeys(pairs)))
    return sections


def pairs_with_chosen(listing: Listing) -> list[Pair]:
    """The probe to deploy against each of the others; without one, every pair."""
    if not listing.chosen:
        return [Pair(*two) for two in combinations(listing.variants, 2)]
    chosen = listing.chosen[-1]
    return [Pair(first=chosen, second=other) for other in listing.variants if other != chosen]


def difference_sections(results: Results) -> list[Section]:
    sections = []
    for listing in Listing.each(results):
        sections += _pair_section(listing, "Paired differences", pairs_with_chosen(listing))
    return sections
