"""Paired differences for people: between runs, and between the chosen probe and the others."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from probes.report.listing import Listing
from probes.report.sections import Section
from probes.results import Results, Variant

MOST_PAIRS = 45  # rows of a table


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
    first: Variant
    second: Variant


def leads(results: Results, metric: str) -> dict[Pair, Lead]:
    """The first's lead over the second, for each compared pair in both orders."""
    differences = results.frames.differences
    overall = differences[(differences["dataset"] == results.overall) & (differences["metric"] == metric)]
    found = {}
    for row in overall.itertuples():
        first = Variant(name=row.first, site=row.first_site, category=row.category)
        second = Variant(name=row.second, site=row.second_site, category=row.category)
        found[Pair(first, second)] = Lead(points=100 * row.difference, low=100 * row.low, high=100 * row.high)
        found[Pair(second, first)] = Lead(points=-100 * row.difference, low=-100 * row.high, high=-100 * row.low)
    return found


def _section(listing: Listing, title: str, pairs: Sequence[Pair]) -> list[Section]:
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
        sections += _section(listing, "Run against run", list(dict.fromkeys(pairs)))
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
        sections += _section(listing, "Paired differences", pairs_with_chosen(listing))
    return sections
