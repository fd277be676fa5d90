"""Recognising a data file as one that a store already has, and taking new labels from it."""

from collections.abc import Callable, Sequence

import numpy as np

from actcache.data.row import Row
from actcache.data.values import listed
from actcache.errors import DamagedStoreError
from actcache.model.tokens import Tokens
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.labels import Annotation, LabelTable
from actcache.storage.manifest import Manifest, Source
from actcache.storage.matching import marks_of
from actcache.storage.relabel import save_changes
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


def in_stored_order(
    source: Source, table: RowTable, file: DataFile, render: Render, stored_ids: Sequence[str] | None = None
) -> Sequence[Row]:
    """The file's rows, in the order of the source that has its conversations. Ids tell apart equal conversations."""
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
    stored_keys = list(zip(stored.tolist(), stored_ids or [""] * len(stored), strict=True))
    given_keys = list(zip(given.tolist(), [row.id for row in file.rows], strict=True))
    in_both = set(stored_keys) & set(given_keys)
    order = np.empty(len(given), int)
    order[_sorted_rows(stored_keys, in_both)] = _sorted_rows(given_keys, in_both)
    return [file.rows[index] for index in order]


def _sorted_rows(keys: list[tuple[int, str]], in_both: set[tuple[int, str]]) -> list[int]:
    """Row numbers by conversation, and then by id where the store and the file both give it that id."""
    known = [(conversation, row_id if (conversation, row_id) in in_both else "") for conversation, row_id in keys]
    return sorted(range(len(known)), key=known.__getitem__)


def take_labels(store: Store, number: int, file: DataFile, render: Render) -> None:
    """Make the source's ids, labels and columns those of the file. Corrections to what it has not changed stay."""
    stored_ids = [annotation.id for annotation in store.snapshot.label_tables[number].annotations]
    rows = in_stored_order(store.manifest.sources[number], store.snapshot.tables[number], file, render, stored_ids)
    changed = {}
    overruled = []
    for index, row in enumerate(rows, int(store.snapshot.first_rows[number])):
        exchange = store[index]
        old = exchange.annotation
        new = Annotation.of(row, marks_of(exchange, row))
        changed[index] = old.given_again(new, row.label_column)
        if old.corrected and changed[index].label != old.label:
            overruled.append(row.id)
    manifest = store.manifest.with_source(
        number,
        name=file.name,
        last_given=file.digest,
        options=dict(file.options),
        label_column=file.label_column or store.manifest.sources[number].label_column,
    )
    save_changes(store.snapshot, manifest, changed)
    if overruled:
        log.warning(
            f"{file.name} has changed, and its labels replace those that actcache relabel gave to {listed(overruled)}. "
            "To have the corrections back, run actcache relabel again."
        )
