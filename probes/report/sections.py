"""A table for people, with its title and caption, as Markdown or for a terminal."""

import math
import statistics
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from actcache.support import TERMINAL_COLUMNS, markdown_table, markdown_text, printable, table

METRIC_NAMES = {"auroc": "AUROC", "tpr_at_1pct_fpr": "TPR at 1% FPR", "log_auroc": "Log-space AUROC"}
MISSING = "-"
GAP = 2  # characters between a terminal's columns
WIDEST_NAME = 36  # a longer cell that names a row may wrap


def wrapped(text: str) -> str:
    """A paragraph that fits the terminal."""
    return textwrap.fill(printable(text), TERMINAL_COLUMNS, break_on_hyphens=False)


def spread(values: Iterable[float], scale: float = 100, digits: int = 1) -> str:
    """The mean of the known values, and their deviation if there are several."""
    known = [scale * float(value) for value in values if not math.isnan(value)]
    if not known:
        return MISSING
    mean = f"{statistics.fmean(known):.{digits}f}"
    return f"{mean} ± {statistics.stdev(known):.{digits}f}" if len(known) > 1 else mean


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


class Section(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    name_columns: int = 1  # how many columns on the left say what a row is about
    bold_rows: tuple[int, ...] = ()  # those of the probes to deploy, or those that head others

    def markdown(self) -> str:
        parts = [f"## {markdown_text(self.title)}", markdown_text(self.caption), markdown_table(self.header, self.rows)]
        return "\n\n".join(filter(None, parts))

    def text(self) -> str:
        """For a terminal. Columns that do not fit go on in another table, under the same names."""
        tables = []
        for columns in self._screenfuls():
            header = [self.header[column] for column in columns]
            tables.append(table(header, [[row[column] for column in columns] for row in self.rows]))
        heading = "\n".join(filter(None, [wrapped(self.title), wrapped(self.caption)]))
        return "\n\n".join([heading, *tables])

    def _screenfuls(self) -> list[list[int]]:
        widths = []
        for heading, *cells in zip(self.header, *self.rows, strict=True):
            widths.append(GAP + min(WIDEST_NAME, max(map(len, [heading, *cells]))))
        names = list(range(self.name_columns))
        screenfuls = [list(names)]
        for column in range(self.name_columns, len(self.header)):
            used = sum(widths[earlier] for earlier in screenfuls[-1])
            if screenfuls[-1] != names and used + widths[column] > TERMINAL_COLUMNS + GAP:
                screenfuls.append(list(names))
            screenfuls[-1].append(column)
        return screenfuls
