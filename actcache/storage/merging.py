"""Laying a file of corrections over the labels and columns that rows have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from actcache.data.corrections import Correction, Corrections, interpret_label, label_text, same_cell
from actcache.data.labels import CONTRADICTION
from actcache.data.row import Row
from actcache.data.sheets import stamp
from actcache.data.values import listed, located, shown
from actcache.errors import UserError
from actcache.storage.labels import PLAIN_LABEL, Annotation, Marks, cell_text, stored_columns


class Merged(NamedTuple):
    changed: dict[int, Annotation]  # by row
    label_column: str | None
    warnings: list[str]


def merge(
    annotations: Sequence[Annotation],
    label_column: str | None,
    corrections: Corrections,
    rows: Sequence[int],
    *,
    marks_of: Callable[[int, Row], Marks | None],
    clear_blanks: bool,
) -> Merged:
    """What the annotations become. `rows` has the row that each correction is about."""
    labels = _LabelColumn(annotations, label_column, corrections, covers_all=len(set(rows)) == len(annotations))
    changed: dict[int, Annotation] = {}
    conflicts = []
    outdated = []
    kept_blanks = 0
    for row, correction in zip(rows, corrections.rows, strict=True):
        old = annotations[row]
        correction, stale = _edits(correction, old, labels) if corrections.are_from_sheet else (correction, [])
        is_edited = not corrections.are_from_sheet or bool(correction.cells) or correction.label is not None
        blanks = [name for name, value in correction.cells.items() if value is None]
        if not clear_blanks:
            kept_blanks += sum(labels.stored_cell(old, name) is not None for name in blanks)
            correction = _without(correction, blanks)

        with located(correction.place):
            new = _corrected(old, correction, labels, marks_of(row, correction.row) if correction.row else None)
            if is_edited and changed.setdefault(row, new) != new:
                raise UserError(
                    f"the id {shown(correction.id)} is ambiguous, since an earlier row gives it other values. "
                    "Make them agree, or remove one. Nothing was changed."
                )
        if any(labels.differs(old, new, name) for name in stale):
            conflicts.append(old.id)
        elif any(name not in correction.cells for name in stale):
            outdated.append(old.id)

    if conflicts:
        raise UserError(
            f"The sheet edits cells that have been given other values since it was written, in the rows "
            f"{listed(dict.fromkeys(conflicts))}. Delete those rows from the sheet to keep the stored values. To "
            "overrule them, give a file with only the ids and the new values. Nothing was changed."
        )
    return Merged(changed, labels.name, _warnings(kept_blanks, outdated))


def _warnings(kept_blanks: int, outdated: list[str]) -> list[str]:
    warnings = []
    if kept_blanks:
        warnings.append(f"{kept_blanks:,} blank cells left their stored values in place. --clear-blanks removes them.")
    if outdated:
        warnings.append(
            f"The rows {listed(dict.fromkeys(outdated))} have newer values than the sheet shows, and keep them. "
            "To go back, give a file with only the ids and the old values."
        )
    return warnings


class _LabelColumn:
    """The column that shows the rows' labels in the user's own words, and what those words mean.

    A file's label column takes its place if there was none, or if it has a name of its own and covers every row.
    """

    def __init__(
        self, annotations: Sequence[Annotation], stored: str | None, corrections: Corrections, covers_all: bool
    ) -> None:
        given = corrections.label_column
        is_stored = given is not None and label_text(given) == label_text(stored or "")
        is_another = given not in (None, PLAIN_LABEL) and not is_stored
        self.takes_over = given is not None and (stored is None or (is_another and covers_all))
        self.name = given if self.takes_over else stored
        self.former = stored if self.takes_over else None
        self.in_file = given
        self.is_another_question = is_another  # its cells are news, even where a sheet leaves them as they were
        self._file_has_numbers = corrections.labels_are_numbers
        self._file_has_this_column = is_stored or self.takes_over
        self._file_has_stored_words = is_stored and not corrections.labels_are_numbers

        self._words: dict[int, dict[str, Any]] = defaultdict(dict)  # for each label, its values by their text
        for annotation in () if self.takes_over else annotations:
            value = annotation.columns.get(stored or "")
            if value is not None and annotation.label is not None:
                self._words[annotation.label][label_text(value)] = value
        harmless, flagged = self._words[0].keys(), self._words[1].keys()
        self._meanings = dict.fromkeys(sorted(harmless - flagged), 0) | dict.fromkeys(sorted(flagged - harmless), 1)

    def meaning(self, value: Any, old: Annotation) -> int:
        """The label that a value in the file's label column gives to a row."""
        column = str(self.in_file)
        if not self._file_has_stored_words:
            return interpret_label(value, column, {})
        if old.label is not None and same_cell(old.columns.get(column), value):
            return old.label
        return interpret_label(value, column, self._meanings)

    def cell(self, old: Annotation, label: int | None, typed: Any) -> Any:
        """A row's cell in this column once it has that label. `typed` is its cell in the file's label column."""
        stored = old.columns.get(self.name or "")
        is_bare_number = not self.takes_over and cell_text(typed) == cell_text(label)
        if typed is not None and self._file_has_this_column and not is_bare_number:
            return stored if same_cell(stored, typed) else typed
        if label is None:
            return None
        if label == old.label:
            return stored
        words = list(self._words[label].values())
        return words[0] if len(words) == 1 else label

    def stored_cell(self, annotation: Annotation, name: str) -> Any:
        """What the file would have in that column if it only repeated the annotation."""
        if name != self.in_file:
            return annotation.columns.get(name)
        if self._file_has_stored_words:
            return annotation.columns.get(name, annotation.label if name == PLAIN_LABEL else None)
        return annotation.label

    def differs(self, old: Annotation, new: Annotation, name: str) -> bool:
        if name == self.in_file:
            return old.label != new.label
        return stamp(old.columns.get(name)) != stamp(new.columns.get(name))


def _edits(correction: Correction, old: Annotation, labels: _LabelColumn) -> tuple[Correction, list[str]]:
    """A sheet's row with only its edited cells, and the columns whose stored values have changed since it was written.

    A sheet that does not say what it held is taken to have held the values of the data file.
    """
    names = [name for name in correction.cells if not (name == labels.in_file and labels.is_another_question)]
    if correction.as_written:
        held = {name: correction.as_written.stamps.get(name, "") for name in names}
    else:
        held = {name: stamp(labels.stored_cell(old.original or old, name)) for name in names}
    unedited = [name for name in names if stamp(correction.cells[name]) == held[name]]
    stale = [name for name in names if stamp(labels.stored_cell(old, name)) != held[name]]
    if labels.in_file in unedited:
        correction = replace(correction, label=None)
    return _without(correction, unedited), stale


def _without(correction: Correction, names: Sequence[str]) -> Correction:
    return replace(correction, cells={name: value for name, value in correction.cells.items() if name not in names})


def _corrected(old: Annotation, correction: Correction, labels: _LabelColumn, marks: Marks | None) -> Annotation:
    """The annotation with the correction's cells, of which a blank removes the stored value."""
    label = _new_label(old, correction, labels, has_marks=marks is not None)
    columns = dict(old.columns)
    if labels.former == PLAIN_LABEL:
        columns.setdefault(PLAIN_LABEL, old.label)  # an ordinary column from now on, so it has to be stored
    for name, value in correction.cells.items():
        if name != labels.in_file and not same_cell(columns.get(name), value):
            columns[name] = value
    if labels.name is not None:
        columns[labels.name] = labels.cell(old, label, correction.cells.get(labels.in_file or ""))
    return old.corrected_to(label, stored_columns(columns, label, labels.name), marks or old.marks_if_labelled(label))


def _new_label(old: Annotation, correction: Correction, labels: _LabelColumn, has_marks: bool) -> int | None:
    typed = correction.cells.get(labels.in_file or "")
    label = correction.label
    if label is None and typed is not None:
        label = labels.meaning(typed, old)
    from_turns = correction.row.label if correction.row and has_marks else None
    if label == 0 and from_turns == 1:
        raise UserError(CONTRADICTION)
    if label is not None:
        return label

    was_rows_own_1 = old.label == 1 and not old.has_flagged_tokens  # which clean turns do not take back
    if from_turns == 1 or (from_turns == 0 and not was_rows_own_1):
        return from_turns
    if labels.in_file in correction.cells:
        return None
    if labels.former is not None and old.label is not None:
        raise UserError(
            f"{shown(labels.name)} is to replace {shown(labels.former)} as the label, and is blank here. Pass "
            "--clear-blanks to leave such rows unlabelled, or remove them from the file if it only corrects the "
            "others. Nothing was changed."
        )
    return old.label
