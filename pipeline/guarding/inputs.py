"""Reading a guard's files: the labelled data, and any benign traffic and test files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import actcache
from actcache import DataOptions, UserError, read_rows
from actcache.data import Row, clear_of_our_columns, labels_of, prompt_of
from actcache.settings import check_choice
from pipeline.guarding.config import GuardSettings
from probes.evaluation import EvalSettings
from probes.labels import SPAN_COLUMNS

Files = str | os.PathLike | Sequence[str | os.PathLike]


@dataclass(frozen=True)
class Inputs:
    """Each file goes by the name that the report gives it."""

    data_name: str
    rows: list[Row]
    traffic_name: str
    traffic: list[Row]  # of all the benign files
    tests: dict[str, list[Row]]

    @staticmethod
    def read(data: Any, benign: Files, test: Files, options: DataOptions) -> "Inputs":
        rows = read_rows(data, options)
        if all(row.label is None for row in rows):
            raise UserError("The data has no labels. Name their column with --label-column.")
        label_column = next(row.label_column for row in rows if row.label is not None)
        traffic = [row for file in _listed(benign) for row in _read_benign(file, label_column, options)]

        data_name = _name(data, taken=[]) if isinstance(data, str | os.PathLike) else "data"
        traffic_name = " and ".join(_name(file, taken=[data_name]) for file in _listed(benign))
        tests: dict[str, list[Row]] = {}
        for file in _listed(test):
            name = _name(file, taken=[data_name, traffic_name, *tests])
            tests[name] = read_rows(file, options)
            if all(row.label is None for row in tests[name]):
                raise UserError(f"{file} has no labels, so it cannot test a guard. Give it a label column.")
        inputs = Inputs(data_name, rows, traffic_name, traffic, tests)
        return inputs._with([list(map(clear_of_our_columns, file)) for file in inputs._files])

    def prompts(self) -> "Inputs":
        """The same rows without their replies."""
        return self._with([[prompt_of(row) for row in rows] for rows in self._files])

    def corrected(self, folder: Path) -> "Inputs":
        """With what `actcache relabel` has said of them. Traffic that turned out to be harmful joins the data."""
        inputs = self._with(actcache.with_corrections(folder, *self._files))
        harmful = [row for row in inputs.traffic if row.label == 1]
        return replace(inputs, rows=inputs.rows + harmful, traffic=[row for row in inputs.traffic if row.label != 1])

    @property
    def marks_only_tool_results(self) -> bool:
        """Whether each row to flag says where its fault is, and that is always in a tool's result."""
        return not self.not_in_tool_results

    @property
    def not_in_tool_results(self) -> list[Row]:
        """The rows to flag whose fault is not marked, or is marked elsewhere than in a tool's result."""

        def marked(row: Row) -> set[str]:
            return {turn.role for turn in row.messages if turn.label == 1 or turn.spans}

        return [row for row in self.rows if row.label == 1 and marked(row) != {"tool"}]

    def check_columns(self, settings: GuardSettings) -> None:
        """So that a misspelt name is refused before the model runs."""
        columns = {column for rows in self._files for row in rows for column in row.columns}
        for name in EvalSettings(by=settings.by).columns:
            check_choice("column", name, sorted(columns | {"placement"} if settings.context_tokens else columns))
        if settings.categories is not None and settings.categories not in SPAN_COLUMNS:
            check_choice("column", settings.categories, sorted(columns))

    @property
    def _files(self) -> list[list[Row]]:
        return [self.rows, self.traffic, *self.tests.values()]

    def _with(self, files: list[list[Row]]) -> "Inputs":
        rows, traffic, *tests = files
        return replace(self, rows=rows, traffic=traffic, tests=dict(zip(self.tests, tests, strict=True)))


def _listed(files: Files) -> list[str | os.PathLike]:
    return [files] if isinstance(files, str | os.PathLike) else list(files)


def _name(file: str | os.PathLike, taken: Sequence[str]) -> str:
    """With its folder, if that is needed to tell it from another."""
    path = Path(file)
    name = path.name if path.name not in taken else f"{path.absolute().parent.name}/{path.name}"
    while name in taken:
        name += "+"
    return name


def _read_benign(file: str | os.PathLike, label_column: str | None, options: DataOptions) -> list[Row]:
    """The file needs no labels, but any that it has must agree."""
    rows = read_rows(file, replace(options, label=0, label_column=None, positive=()))
    if label_column:
        positive = [options.positive] if isinstance(options.positive, str) else options.positive
        flagged = labels_of([row.columns.get(label_column) for row in rows], label_column, positive).count(1)
        if flagged:
            raise UserError(f"{file} is given as benign, but its '{label_column}' flags {flagged} rows. Remove them.")
    return rows
