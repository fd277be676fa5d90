"""Which variants a table lists, in which order, and under which names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from probes.report.sections import MISSING, Section
from probes.results import Results, Variant

MOST_ROWS = 30
MOST_LAYER_ROWS = 8  # a plot shows the other layers
MOST_LINES = 10
CHOSEN = "*"
NOT_STREAMING = "†"


@dataclass(frozen=True)
class Listing:
    """The variants of one category, highest first. Of very many, the leading ones and those chosen to deploy."""

    results: Results
    category: str
    order: Sequence[Variant]  # of all categories

    @staticmethod
    def each(results: Results, order: Sequence[Variant] = ()) -> list["Listing"]:
        """A listing for each category, by default in the order of the standings."""
        return [Listing(results, category, order or results.standings) for category in results.categories]

    @cached_property
    def all_variants(self) -> list[Variant]:
        return [variant for variant in self.order if variant.category == self.category]

    @cached_property
    def chosen(self) -> list[Variant]:
        """One for each run that has a streaming probe, in the order of the runs."""
        return [each.key for each in self.results.detectors if each.is_chosen and each.category == self.category]

    @cached_property
    def variants(self) -> list[Variant]:
        single_layers = [each for each in self.all_variants if self.results.first_seed(each).layer is not None]
        dropped = set(single_layers[MOST_LAYER_ROWS:])
        leading = [variant for variant in self.all_variants if variant not in dropped][:MOST_ROWS]
        return [variant for variant in self.all_variants if variant in leading or variant in self.chosen]

    def name(self, variant: Variant) -> str:
        if variant in self.chosen:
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
        chosen = [self.name(variant) for variant in self.chosen]
        if len(self.variants) < len(self.all_variants):
            caption = (
                f"Showing {len(self.variants)} of {len(self.all_variants)} rows; the CSV files have all. {caption}"
            )
        section = Section(
            title=self.titled(title),
            caption=caption,
            header=["probe", *cells.columns],
            rows=[list(row) for row in cells.itertuples(name=None)],
            chosen_rows=tuple(number for number, name in enumerate(cells.index) if name in chosen),
        )
        return [section]


def legend(results: Results) -> str:
    """What the marks after the names mean."""
    meanings = []
    if results.guard:
        meanings.append(f"{CHOSEN} is the choice to deploy, made without looking at these scores.")
    if not all(detector.streaming for detector in results.detectors):
        meanings.append(f"{NOT_STREAMING} does not stream, so it cannot guard generation.")
    return " ".join(meanings)


def leaders(results: Results) -> list[Variant]:
    """The variants that get a line in a plot: the chosen, then the highest of each kind, if not all fit."""
    chosen = [detector.key for detector in results.detectors if detector.is_chosen]
    ranked = list(dict.fromkeys([*chosen, *results.standings]))
    if len(ranked) <= MOST_LINES:
        return ranked
    first_of_kind: dict[tuple[str, str, str], Variant] = {}
    for variant in ranked:
        detector = results.first_seed(variant)
        first_of_kind.setdefault((detector.run, detector.family or variant.name, variant.category), variant)
    return list(first_of_kind.values())[:MOST_LINES]
