"""Reading a guard's files: the labelled data, and any extra benign or test files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from actcache import DataOptions, UserError, read_rows
from actcache.data import Row, labels_of, prompt_of
from actcache.support import log
from pipeline.guarding.splits import unrelated

Files = str | os.PathLike | Sequence[str | os.PathLike]


@dataclass(frozen=True)
class Inputs:
    rows: list[Row]
    benign: list[Row]  # of all the extra benign files
    tests: dict[str, list[Row]]  # by the name that the report gives each

    @staticmethod
    def read(data: Any, benign: Files, test: Files, options: DataOptions) -> "Inputs":
        rows = read_rows(data, options)
        unlabelled = sum(row.label is None for row in rows)
        if unlabelled == len(rows):
            raise UserError("The data has no labels. Name their column with --label-column.")
        for label, kind in ((1, "to flag"), (0, "that is benign")):
            if not any(row.label == label for row in rows):
                raise UserError(f"The data has no row {kind} (label {label}). A guard needs examples of both classes.")
        if unlabelled:
            log.warning(f"Left out {unlabelled:,} rows that have no label.")
        tests: dict[str, list[Row]] = {}
        for file in _listed(test):
            name = Path(file).name.partition(".")[0]
            while name in tests or name == "held-out":
                name += "+"
            tests[name] = read_rows(file, options)
            if all(row.label is None for row in tests[name]):
                raise UserError(f"{file} has no labels, so it cannot test a guard. Give it a label column.")
        labelled = [row for row in rows if row.label is not None]
        extra = [row for file in _listed(benign) for row in _read_benign(file, labelled[0].label_column, options)]
        return Inputs(rows=labelled, benign=unrelated(extra, labelled), tests=tests)

    def prompts(self) -> "Inputs":
        """The same rows without their replies."""
        return Inputs(
            rows=[prompt_of(row) for row in self.rows],
            benign=[prompt_of(row) for row in self.benign],
            tests={name: [prompt_of(row) for row in rows] for name, rows in self.tests.items()},
        )

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, *self.benign, *(row for rows in self.tests.values() for row in rows)]


def _listed(files: Files) -> list[str | os.PathLike]:
    return [files] if isinstance(files, str | os.PathLike) else list(files)


def _read_benign(file: str | os.PathLike, label_column: str | None, options: DataOptions) -> list[Row]:
    """The file needs no labels, but any that it has must agree."""
    rows = read_rows(file, replace(options, label=0, label_column=None, positive=()))
    if label_column:
        positive = [options.positive] if isinstance(options.positive, str) else options.positive
        flagged = labels_of([row.columns.get(label_column) for row in rows], label_column, positive).count(1)
        if flagged:
            raise UserError(f"{file} is given as benign, but its '{label_column}' flags {flagged} rows. Remove them.")
    return rows
