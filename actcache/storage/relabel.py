"""`actcache relabel`: new labels and columns for a store's rows, with no model."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actcache.data.corrections import (
    Correction,
    Corrections,
    KnownColumns,
    interpret_label,
    label_text,
    read_corrections,
    same_cell,
)
from actcache.data.labels import read_labels
from actcache.data.options import DataOptions
from actcache.data.reading import Data
from actcache.data.row import Row
from actcache.data.values import Record, listed, located, shown
from actcache.errors import UserError
from actcache.storage.files import Files
from actcache.storage.labels import (
    PLAIN_LABEL,
    Annotation,
    LabelTable,
    cell_text,
    replace_labels,
    settle_labels,
    without_plain_label,
)
from actcache.storage.manifest import Manifest
from actcache.storage.matching import find_rows, marks_of
from actcache.storage.snapshot import Snapshot
from actcache.storage.store import Exchange, Store
from actcache.support.terminal import log


def relabel(
    store: str | os.PathLike | Store, data: Data, *, clear_blanks: bool = False, data_options: DataOptions | None = None
) -> Store:
    """Give the store's rows the labels and columns that `data` has for their ids, and return the store as it is then.

    Other rows and columns stay as they are. So does the value behind a blank cell, unless `clear_blanks` is set.
    """
    opened = Store(store.files.location if isinstance(store, Store) else store)  # before the lock leaves a file there
    files = opened.files
    with files.lock():
        settle_labels(files, Store(files.location).manifest)
        _relabel(Store(files.location), data, data_options or DataOptions(), clear_blanks)
        return Store(files.location)


def _relabel(store: Store, data: Data, options: DataOptions, clear_blanks: bool) -> None:
    column_options = {name: value for source in store.manifest.sources for name, value in source.options.items()}
    known = KnownColumns(names=store.column_names, label_column=store.label_column, options=column_options)
    corrections = read_corrections(data, options, known)
    rows = find_rows(store, corrections.rows)
    merger = _Merger(store, corrections, clear_blanks, covers_all=len(set(rows)) == len(store))
    given_labels = _labels_by_options(corrections, options)

    changed: dict[int, Annotation] = {}
    for row, correction, label in zip(rows, corrections.rows, given_labels, strict=True):
        with located(correction.place):
            new = merger.merge(store[row], correction, label)
            if changed.setdefault(row, new) != new:
                raise UserError(
                    f"the id {shown(correction.id)} is ambiguous, since an earlier row gives it other values. "
                    "Make them agree, or remove one. Nothing was changed."
                )

    manifest = store.manifest
    if merger.label_column != store.label_column:
        for number in range(len(manifest.sources)):
            manifest = manifest.with_source(number, label_column=merger.label_column)
    save_changes(store.snapshot, manifest, changed)
    if merger.kept_blanks:
        log.warning(
            f"{merger.kept_blanks:,} blank cells left their stored values in place. --clear-blanks removes them."
        )


def _labels_by_options(corrections: Corrections, options: DataOptions) -> list[int | None]:
    """The labels that `--label` or `--positive` dictates. Without those, what a value means depends on the store."""
    if options.label is None and (not options.positive or corrections.labels_are_numbers):
        return [None] * len(corrections.rows)
    records = [Record(correction.place, correction.cells) for correction in corrections.rows]
    return list(read_labels(records, corrections.label_column, options))


def _label_with_turns(given: int | None, row: Row, old: Annotation) -> int | None:
    """The label of a row whose turns or spans are labelled too. None leaves the stored one."""
    if given == 0 and row.label == 1:
        raise UserError("the row's label is 0, but one of its turns or spans is marked. Correct one of the two.")
    if given is not None:
        return given
    if row.label == 0 and old.label == 1 and not old.has_flagged_tokens:
        return None  # that 1 is the row's own, and did not follow from turns
    return row.label


class _Merger:
    """Lays corrections over what the store has, and keeps the label's own column in step with the label."""

    def __init__(self, store: Store, corrections: Corrections, clear_blanks: bool, covers_all: bool) -> None:
        self.corrections = corrections
        self.clear_blanks = clear_blanks
        self.kept_blanks = 0

        given = corrections.label_column
        is_own = given is not None and label_text(given) == label_text(store.label_column or "")
        takes_over = store.label_column is None or (covers_all and given != PLAIN_LABEL and not is_own)
        self.label_column = given if given and takes_over else store.label_column
        self.keeps_label_column = self.label_column == store.label_column
        self.former_label_column = None if self.keeps_label_column else store.label_column
        self.file_has_label_column = given is not None and (is_own or takes_over)

        labels_by_text: dict[str, set[int]] = defaultdict(set)
        self.spellings: dict[int, dict[str, Any]] = {0: {}, 1: {}}
        for annotation in store.snapshot.annotations if self.keeps_label_column else ():
            value = annotation.columns.get(self.label_column or "")
            if value is not None and annotation.label is not None:
                labels_by_text[label_text(value)].add(annotation.label)
                self.spellings[annotation.label][label_text(value)] = value
        self.speaks_store_words = is_own and not corrections.labels_are_numbers
        unanimous = {text: min(labels) for text, labels in labels_by_text.items() if len(labels) == 1}
        self.meanings = unanimous if self.speaks_store_words else {}

    def merge(self, exchange: Exchange, correction: Correction, label: int | None) -> Annotation:
        old = exchange.annotation
        marks = marks_of(exchange, correction.row) if correction.row else None
        if label is None:
            label = self._label_in_cell(old, correction)
        if marks is not None and correction.row is not None:
            label = _label_with_turns(label, correction.row, old)
        if label is None and not self._clears(self.corrections.label_column, old.label):
            label = self._label_behind_blank(old)

        columns = self._columns(old, correction)
        self._write_label_column(columns, old, correction, label)
        if self.label_column == PLAIN_LABEL:
            columns = without_plain_label(columns, label)
        return replace(old, label=label, columns=columns, marks=marks or old.marks_if_labelled(label), corrected=True)

    def _label_in_cell(self, old: Annotation, correction: Correction) -> int | None:
        column = self.corrections.label_column
        if column is None or column not in correction.cells:
            return None
        value = correction.cells[column]
        if self.speaks_store_words and old.label is not None and same_cell(old.columns.get(column), value):
            return old.label
        return interpret_label(value, column, self.meanings)

    def _label_behind_blank(self, old: Annotation) -> int | None:
        """The stored label, unless keeping it would mix the labels of two columns."""
        if self.former_label_column is None or old.label is None:
            return old.label
        raise UserError(
            f"{shown(self.label_column)} is to replace {shown(self.former_label_column)} as the label, and is blank "
            "here. Pass --clear-blanks to leave such rows unlabelled, or remove them from the file if it only "
            "corrects the others. Nothing was changed."
        )

    def _clears(self, name: str | None, stored: Any) -> bool:
        """Whether a blank in this column of the file removes the stored value."""
        if name not in self.corrections.names or stored is None:
            return False
        if not self.clear_blanks:
            self.kept_blanks += 1
        return self.clear_blanks

    def _columns(self, old: Annotation, correction: Correction) -> dict[str, Any]:
        columns = dict(old.columns)
        if self.former_label_column == PLAIN_LABEL and old.label is not None:
            columns.setdefault(PLAIN_LABEL, old.label)  # an ordinary column from now on, so it has to be stored
        for name in self.corrections.names:
            if name == self.corrections.label_column:
                continue
            if name not in correction.cells:
                if self._clears(name, columns.get(name)):
                    del columns[name]
            elif not same_cell(columns.get(name), correction.cells[name]):
                columns[name] = correction.cells[name]
        return columns

    def _write_label_column(
        self, columns: dict[str, Any], old: Annotation, correction: Correction, label: int | None
    ) -> None:
        name = self.label_column
        if name is None:
            return
        value = correction.cells.get(self.corrections.label_column or "") if self.file_has_label_column else None
        is_bare_number = self.keeps_label_column and cell_text(value) == cell_text(label)
        if value is not None and not is_bare_number:
            if not same_cell(columns.get(name), value):
                columns[name] = value
        elif label is None:
            columns.pop(name, None)
        elif label != old.label:
            spellings = list(self.spellings[label].values())
            columns[name] = spellings[0] if len(spellings) == 1 else label


def save_changes(snapshot: Snapshot, manifest: Manifest, changed: Mapping[int, Annotation]) -> None:
    """Give these rows of the store new annotations, in the same step as any changes that `manifest` has."""
    old = snapshot.annotations
    changed = {row: new for row, new in changed.items() if new != old[row]}
    tables = {}
    for number, source in enumerate(manifest.sources):
        rows = range(snapshot.first_rows[number], snapshot.first_rows[number + 1])
        if source != snapshot.manifest.sources[number] or any(row in changed for row in rows):
            tables[number] = LabelTable.build([changed.get(row, old[row]) for row in rows])
            if source.conversations is None:
                manifest = manifest.with_source(number, unlabelled_table=snapshot.tables[number].digest())
    if tables:
        manifest = replace_labels(snapshot.files, manifest, tables)
    _describe([old[row] for row in changed], list(changed.values()))
    report_opposite_labels(snapshot.files, manifest)


def _describe(old: Sequence[Annotation], new: Sequence[Annotation]) -> None:
    labels: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for before, after in zip(old, new, strict=True):
        if before.label != after.label:
            labels[f"from {_label_word(before.label)} to {_label_word(after.label)}"] += 1
        if before.id != after.id:
            others["The id"] += 1
        if before.marks != after.marks:
            others["The labels of turns or spans"] += 1
        for name in sorted(before.columns.keys() | after.columns.keys()):
            if _column_changed(name, before, after):
                others[f"The column {shown(name)}"] += 1
    if labels:
        ways = ", ".join(f"{count:,} {way}" for way, count in sorted(labels.items()))
        log.info(f"The label changed in {_rows(labels.total())}: {ways}.")
    for what, count in others.items():
        log.info(f"{what} changed in {_rows(count)}.")
    if not new:
        log.info("No label or column changed.")


def _column_changed(name: str, before: Annotation, after: Annotation) -> bool:
    """A column `label` may only repeat the label, whose change is told apart."""
    if name != PLAIN_LABEL:
        return before.columns.get(name) != after.columns.get(name)
    differs = before.columns.get(name, before.label) != after.columns.get(name, after.label)
    return differs and before.label == after.label


def _label_word(label: int | None) -> str:
    return "none" if label is None else str(label)


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def report_opposite_labels(files: Files, manifest: Manifest) -> None:
    """No probe can be right about both of two identical exchanges with opposite labels."""
    snapshot = Snapshot(files, manifest)
    # Sampled replies would tell apart rows that were the same in the file.
    keys = snapshot.array("conversation" if manifest.contents.reply else "fingerprint")
    labels = snapshot.array("label")
    disputed = np.intersect1d(keys[labels == 0], keys[labels == 1])
    if len(disputed) == 0:
        return
    rows = np.flatnonzero(np.isin(keys, disputed) & (labels >= 0))
    together = rows[np.argsort(keys[rows], kind="stable")]
    log.warning(
        f"{len(rows):,} rows are identical to another with the opposite label: "
        f"{listed(snapshot.annotations[row].id for row in together)}. Correct them with actcache relabel."
    )
