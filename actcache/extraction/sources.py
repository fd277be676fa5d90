"""Recognising a data file as one that a store already has, and taking new labels from it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from actcache.data.row import Row
from actcache.errors import DamagedStoreError
from actcache.model.tokens import Tokens
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.label_changes import save_changes
from actcache.storage.labels import PLAIN_LABEL, Annotation, LabelTable
from actcache.storage.manifest import Manifest, Source
from actcache.storage.matching import marks_of
from actcache.storage.store import Store
from actcache.storage.table import RowTable
from actcache.support.terminal import log

Render = Callable[[DataFile], list[Tokens]]


def find_source(files: Files, manifest: Manifest, file: DataFile, render: Render, append: bool) -> int | None:
    """The number of the source that has the file's conversations. A file to append must have its ids too."""
    for number, source in enumerate(manifest.sources):
        if file.was_last_given(source) or file.made(source):
            return number
    alike = [number for number in range(len(manifest.sources)) if _is_alike(files, manifest, number, file, render)]
    with_same_ids = [number for number in alike if _has_same_ids(files, manifest, number, file)]
    candidates = with_same_ids if append else with_same_ids + alike
    return candidates[0] if candidates else None


def _is_alike(files: Files, manifest: Manifest, number: int, file: DataFile, render: Render) -> bool:
    source = manifest.sources[number]
    if source.conversations is not None:
        return source.conversations == file.conversations_digest
    if source.rows != len(file.rows):
        return False
    stored = RowTable.read(files, manifest, number)["fingerprint"]
    return sorted(stored.tolist()) == sorted(tokens.fingerprint for tokens in render(file))


def _has_same_ids(files: Files, manifest: Manifest, number: int, file: DataFile) -> bool:
    try:
        annotations = LabelTable.read(files, manifest, number).annotations
    except DamagedStoreError:  # the source is waiting for this file's labels
        return True
    return sorted(annotation.id for annotation in annotations) == sorted(row.id for row in file.rows)


def in_stored_order(source: Source, table: RowTable, file: DataFile, render: Render) -> Sequence[Row]:
    """The file's rows, in the order of the source that has its conversations."""
    if file.made(source):
        return file.rows
    if source.conversations is None:
        stored = table["fingerprint"]
        given = np.array([tokens.fingerprint for tokens in render(file)])
    else:
        stored = table["conversation"]
        given = file.conversations
    if not np.array_equal(stored, given):
        log.warning(f"{file.name} has its rows in another order than the store, which keeps its own.")
    order = np.empty(len(given), int)
    order[np.argsort(stored, kind="stable")] = np.argsort(given, kind="stable")
    return [file.rows[index] for index in order]


def take_labels(store: Store, number: int, file: DataFile, render: Render) -> None:
    """Make the source's ids, labels and columns those of the file. Where it has none, those from `relabel` stay."""
    rows = in_stored_order(store.manifest.sources[number], store.snapshot.tables[number], file, render)
    changed = {}
    for index, row in enumerate(rows, int(store.snapshot.first_rows[number])):
        exchange = store[index]
        new = Annotation.of(row, marks_of(exchange, row))
        changed[index] = _over_corrections(new, exchange.annotation) if exchange.annotation.corrected else new
    manifest = store.manifest.with_source(
        number,
        name=file.name,
        last_given=file.digest,
        options=dict(file.options),
        label_column=file.label_column or store.manifest.sources[number].label_column,
    )
    save_changes(store.snapshot, manifest, changed)


def _over_corrections(new: Annotation, old: Annotation) -> Annotation:
    columns = dict(old.columns)
    if new.label is not None:
        columns.pop(PLAIN_LABEL, None)
    label = old.label if new.label is None else new.label
    return replace(new, label=label, columns=columns | new.columns, marks=new.marks or old.marks, corrected=True)
