"""The ids, labels and columns of rows, and the labels of their tokens: a table beside the activations."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from actcache.data.row import Message, Row
from actcache.storage import markers
from actcache.storage.arrays import chunk_key, dump_array, dump_text, load_array, load_text
from actcache.storage.files import Files
from actcache.storage.manifest import Manifest
from actcache.support.seals import digest

UNLABELLED = -1

PLAIN_LABEL = "label"  # if the label's own column has this name, a cell that only repeats the 0 or 1 is not stored


class Run(NamedTuple):
    """Consecutive stored tokens of a row."""

    start: int
    stop: int
    category: str | None = None


class Alignment(NamedTuple):
    """Where each of a row's T stored tokens comes from."""

    messages: np.ndarray  # [T], the index of its message
    offsets: np.ndarray  # [T, 2], the characters of that message's content that it covers


def has_marks(row: Row) -> bool:
    return any(message.label is not None or message.spans is not None for message in row.messages)


@dataclass(frozen=True)
class Marks:
    """What a row's turns and spans say about its tokens."""

    searched: tuple[Run, ...]  # these are negative, unless they are also flagged
    flagged: tuple[Run, ...]

    @staticmethod
    def locate(messages: Sequence[Message], alignment: Alignment) -> "Marks":
        starts, stops = alignment.offsets.T
        searched: list[Run] = []
        flagged: list[Run] = []
        for index, message in enumerate(messages):
            turn = alignment.messages == index
            content = turn & (stops > starts)
            if message.spans is not None or message.label == 0:
                searched += _runs(turn)
            elif message.label == 1:
                # A header says nothing of what follows it. Reasoning and tool calls have no offsets to be told by.
                flagged += _runs(turn if message.reasoning or message.tool_calls else content)
            for span in message.spans or ():
                flagged += _runs(content & (starts < span.end) & (stops > span.start), span.category)
        return Marks(tuple(searched), tuple(flagged))

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Marks":
        return Marks(**{name: tuple(Run(*run) for run in runs) for name, runs in fields.items()})

    def token_labels(self, length: int, category: str | None) -> np.ndarray:
        labels = np.full(length, UNLABELLED, np.int8)
        for run in self.searched:
            labels[run.start : run.stop] = 0
        for run in self.flagged:
            if run.category is None:  # it may or may not be of the wanted category
                labels[run.start : run.stop] = UNLABELLED
        for run in self.flagged:
            if category in (None, run.category):
                labels[run.start : run.stop] = 1
        return labels


def _runs(chosen: np.ndarray, category: str | None = None) -> list[Run]:
    bounds = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return [Run(start, stop, category) for start, stop in bounds.reshape(-1, 2).tolist()]


def cell_text(value: Any) -> str:
    """A column's value as a user would type it."""
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True, kw_only=True)
class Annotation:
    """All that is known of a row besides its tokens."""

    id: str
    label: int | None
    columns: dict[str, Any]
    marks: Marks | None = None
    corrected: bool = False  # `relabel` has changed it
    original: "Annotation | None" = None  # what its file said, if it is corrected; release 0.2 did not keep this

    @staticmethod
    def of(row: Row, marks: Marks | None) -> "Annotation":
        columns = dict(row.columns)
        if row.label_column and row.label_value is not None:
            columns[row.label_column] = row.label_value
        columns = stored_columns(columns, row.label, row.label_column)
        return Annotation(id=row.id, label=row.label, columns=columns, marks=marks)

    @property
    def has_flagged_tokens(self) -> bool:
        return self.marks is not None and bool(self.marks.flagged)

    def marks_if_labelled(self, label: int | None) -> Marks | None:
        """Turns that were searched in vain say nothing reliable once the row is found to be positive after all."""
        if self.label == 0 and label == 1 and not self.has_flagged_tokens:
            return None
        return self.marks

    def corrected_to(self, label: int | None, columns: dict[str, Any], marks: Marks | None) -> "Annotation":
        """With these values, and with what the file said wherever that differs."""
        new = Annotation(id=self.id, label=label, columns=columns, marks=marks)
        original = self.original if self.corrected else self
        return new if new == original else replace(new, corrected=True, original=original)

    def given_again(self, given: "Annotation", label_column: str | None) -> "Annotation":
        """What a file now says of this row, but for the corrections to values that the file has not changed."""
        if not self.corrected:
            return given
        original = self.original or Annotation(id=self.id, label=None, columns={})
        label = _latest(original.label, self.label, given.label)
        columns = {}
        for name in given.columns | self.columns:
            columns[name] = _latest(original.columns.get(name), self.columns.get(name), given.columns.get(name))
        if label_column is not None and self.label != given.label:  # its cell goes with the label
            cell = (given if label == given.label else self).columns.get(label_column)
            is_out_of_step = label != given.label and cell == given.columns.get(label_column)
            columns[label_column] = label if is_out_of_step else cell
        marks = _latest(original.marks, self.marks_if_labelled(label), given.marks)
        return given.corrected_to(label, stored_columns(columns, label, label_column), marks)

    def record(self) -> dict[str, Any]:
        """As it is stored in `records`."""
        record: dict[str, Any] = {"id": self.id, "columns": self.columns}
        if self.marks is not None:
            record["marks"] = asdict(self.marks)
        if self.corrected:
            record["corrected"] = True
        if self.original is not None:
            record["original"] = [self.original.record(), self.original.label]
        return record

    @staticmethod
    def from_record(record: dict[str, Any], label: int | None) -> "Annotation":
        return Annotation(
            id=record["id"],
            label=label,
            columns=record["columns"],
            marks=Marks.from_json(record["marks"]) if "marks" in record else None,
            corrected=record.get("corrected", False),
            original=Annotation.from_record(*record["original"]) if "original" in record else None,
        )


def _latest(original: Any, corrected: Any, given: Any) -> Any:
    """A correction holds while the file says what it said before, or nothing."""
    return corrected if corrected != original and given in (original, None) else given


def stored_columns(columns: dict[str, Any], label: int | None, label_column: str | None) -> dict[str, Any]:
    """Without blanks, and without a cell of `label` that only repeats the label."""
    filled = {name: value for name, value in columns.items() if value is not None}
    if label_column == PLAIN_LABEL and cell_text(filled.get(PLAIN_LABEL)) == cell_text(label):
        filled.pop(PLAIN_LABEL, None)
    return filled


def label_array(labels: Iterable[int | None]) -> np.ndarray:
    return np.array([UNLABELLED if label is None else label for label in labels], np.int8)


@dataclass(frozen=True)
class LabelTable:
    """It holds its files, still compressed, so that a store which is open outlasts a `relabel`."""

    files: dict[str, bytes]  # by their keys within the table's folder

    @staticmethod
    def build(annotations: Sequence[Annotation]) -> "LabelTable":
        labels = label_array(annotation.label for annotation in annotations)
        records = json.dumps([annotation.record() for annotation in annotations])
        return LabelTable(dump_array("label", labels, "row") | dump_text("records", records))

    @staticmethod
    def read(files: Files, manifest: Manifest, number: int) -> "LabelTable":
        marker = markers.labels_unit(manifest, number).marker(files)
        folder = _folder(manifest, number)
        keys = _own_keys(marker, folder)
        return LabelTable({key.removeprefix(folder): markers.read_checked(files, key, marker) for key in keys})

    @cached_property
    def labels(self) -> np.ndarray:
        return load_array("label", self.files.__getitem__)

    @cached_property
    def annotations(self) -> list[Annotation]:
        records = json.loads(load_text("records", self.files.__getitem__))
        labels = [None if label == UNLABELLED else label for label in self.labels.tolist()]
        return [Annotation.from_record(record, label) for record, label in zip(records, labels, strict=True)]

    def source_fields(self) -> dict[str, Any]:
        """The fields of a `Source` that follow from this table."""
        rows = [[row.id, row.label, row.columns, row.marks and asdict(row.marks)] for row in self.annotations]
        return {
            "labels": digest(rows),
            "positives": int((self.labels == 1).sum()),
            "negatives": int((self.labels == 0).sum()),
        }

    def dump(self, manifest: Manifest, number: int) -> dict[str, bytes]:
        return {_folder(manifest, number) + key: data for key, data in self.files.items()}

    def write(self, files: Files, manifest: Manifest, number: int) -> None:
        markers.labels_unit(manifest, number).write(files, self.dump(manifest, number))


def _folder(manifest: Manifest, number: int) -> str:
    return f"parts/staged-{number}/" if manifest.sources[number].staged else f"rows/{number}/"


def _own_keys(marker: markers.Marker, folder: str) -> list[str]:
    return [key for key in marker if key.startswith((f"{folder}label/", f"{folder}records/"))]


def replace_labels(files: Files, manifest: Manifest, tables: Mapping[int, LabelTable]) -> Manifest:
    """Replace the tables of some sources, all or none. The caller holds the lock, and nothing is staged.

    The new tables are first staged beside the old ones, and one write of the manifest switches to them.
    """
    for number, table in tables.items():
        manifest = manifest.with_source(number, staged=True, **table.source_fields())
        table.write(files, manifest, number)
    manifest.write(files)
    return settle_labels(files, manifest)


def settle_labels(files: Files, manifest: Manifest) -> Manifest:
    """Move any staged tables to their usual place, where readers without actcache look for them."""
    for number, source in enumerate(manifest.sources):
        if not source.staged:
            continue
        table = LabelTable.read(files, manifest, number)
        leftovers = [markers.labels_unit(manifest, number).key, *table.dump(manifest, number)]
        manifest = manifest.with_source(number, staged=False)
        table.write(files, manifest, number)
        _delete_surplus(files, table, number)
        manifest.write(files)
        for key in leftovers:
            files.delete(key)
    return manifest


def _delete_surplus(files: Files, table: LabelTable, number: int) -> None:
    """Delete the last chunks of earlier records that were longer."""
    for chunk in count(sum(key.startswith("records/c.") for key in table.files)):
        key = chunk_key(f"rows/{number}/records", chunk)
        if files.read(key) is None:
            return
        files.delete(key)
