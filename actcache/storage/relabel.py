"""`actcache relabel`: new labels and columns for a store's rows, with no model."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, product
from pathlib import Path

import numpy as np

from actcache.data.contexts import ALONE, COLUMNS as PLACEMENT_COLUMNS, is_placed_copy
from actcache.data.corrections import Corrections, KnownColumns, read_corrections
from actcache.data.options import DataOptions
from actcache.data.reading import Data
from actcache.data.row import Row
from actcache.data.values import shown
from actcache.errors import UserError
from actcache.storage.files import Files
from actcache.storage.guard_labels import GuardLabels, guard_folder
from actcache.storage.labels import PLAIN_LABEL, UNLABELLED, Annotation, has_marks, settle_labels
from actcache.storage.locations import open_files
from actcache.storage.manifest import Manifest
from actcache.storage.matching import about_data_rows, marks_of, rows_in_guard, rows_in_store
from actcache.storage.merging import Merged, merge
from actcache.storage.snapshot import Snapshot
from actcache.storage.store import Store
from actcache.support.seals import digest
from actcache.support.terminal import log

EXAMPLES = 5


def relabel(
    store: str | os.PathLike | Store, data: Data, *, clear_blanks: bool = False, data_options: DataOptions | None = None
) -> Store | None:
    """Give rows the labels and columns that `data` has for their ids. Other rows and columns stay as they are.

    Args:
        store: A store, or the folder of a guard, whose next build takes the corrections.
        data: Ids with labels or columns, whole conversations, or a sheet from `probes.score` or a guard's
            `scores.csv`, of which only the edited cells count.
        clear_blanks: Let a blank cell remove the stored label or value.
        data_options: How to read `data`.

    Returns:
        The store as it is then, or None for a guard's folder.
    """
    location = store.files.location if isinstance(store, Store) else store
    options = data_options or DataOptions()
    folder = guard_folder(location)
    files = open_files(location)
    if folder is None or Manifest.read(files):
        return _relabel_store(files, folder, data, options, clear_blanks)
    with GuardLabels.locked(folder) as labels:
        names = {name for annotation in labels.annotations for name in annotation.columns}
        corrections = read_corrections(data, options, KnownColumns(names=names, label_column=labels.label_column))
        merged = _relabel_guard(labels, corrections, clear_blanks)
    _describe(labels.annotations, merged.changed)
    _warn(merged.warnings)
    return None


def _relabel_store(files: Files, guard: Path | None, data: Data, options: DataOptions, clear_blanks: bool) -> Store:
    Manifest.require(files).require_writable(files)  # before the lock leaves a file there
    with files.lock():
        settle_labels(files, Manifest.require(files))
        store = Store(files.location)
        column_options = {name: value for source in store.manifest.sources for name, value in source.options.items()}
        known = KnownColumns(names=store.column_names, label_column=store.label_column, options=column_options)
        corrections = read_corrections(data, options, known)
        merged = merge(
            store.snapshot.annotations,
            store.label_column,
            corrections,
            rows_in_store(store, corrections.rows),
            marks_of=lambda row, given: marks_of(store[row], given),
            clear_blanks=clear_blanks,
        )
        if guard is not None:
            with GuardLabels.locked(guard) as labels:
                _relabel_guard(labels, corrections, clear_blanks)

        manifest = store.manifest
        if merged.label_column != store.label_column:
            for number in range(len(manifest.sources)):
                manifest = manifest.with_source(number, label_column=merged.label_column)
        relabelled = save_changes(store.snapshot, manifest, _with_placed_copies(store, merged.changed))
    _warn(merged.warnings)
    return relabelled


def _relabel_guard(labels: GuardLabels, corrections: Corrections, clear_blanks: bool) -> Merged:
    def refuse_marks(_: int, given: Row) -> None:
        if has_marks(given):
            raise UserError("a guard takes the labels of turns and spans from its data file. Change them there.")

    corrections = replace(corrections, rows=about_data_rows(labels, corrections.rows))
    rows = rows_in_guard(labels, corrections.rows)
    merged = merge(
        labels.annotations, labels.label_column, corrections, rows, marks_of=refuse_marks, clear_blanks=clear_blanks
    )
    known = [row._replace(annotation=merged.changed.get(n, row.annotation)) for n, row in enumerate(labels.rows)]
    replace(labels, label_column=merged.label_column, rows=known).write()
    log.info(f"The guard in {labels.folder} takes these corrections when it is next built.")
    return merged


def _with_placed_copies(store: Store, changed: dict[int, Annotation]) -> dict[int, Annotation]:
    """A row that was placed in contexts gives its new label and columns to its copies there."""
    annotations = store.snapshot.annotations

    def family(annotation: Annotation) -> str:
        return digest(annotation.columns.get("placed_row"), annotation.columns.get("group"), annotation.label)

    sources = {family(annotations[row]): row for row in changed if annotations[row].columns.get("placement") == ALONE}
    copies = {}
    for row, copy in enumerate(annotations):
        if sources and is_placed_copy(copy.columns) and family(copy) in sources:
            source = sources[family(copy)]
            new = changed[source]
            own_columns = {name: copy.columns.get(name) for name in PLACEMENT_COLUMNS}
            marks = copy.marks_if_labelled(new.label) if new.marks == annotations[source].marks else None
            copies[row] = copy.corrected_to(new.label, new.columns | own_columns, marks)
    return copies | changed


def _warn(warnings: Iterable[str | None]) -> None:
    for warning in filter(None, warnings):
        log.warning(warning)


def save_changes(snapshot: Snapshot, manifest: Manifest, changed: Mapping[int, Annotation]) -> Store:
    """Give these rows of the store new annotations, in the same step as any changes that `manifest` has."""
    old = snapshot.annotations
    changed = {row: new for row, new in changed.items() if new != old[row]}
    snapshot.write_annotations(manifest, changed)
    _describe(old, changed)
    store = Store(snapshot.files.location)
    report_opposite_labels(store.snapshot)
    return store


def _describe(old: Sequence[Annotation], changed: Mapping[int, Annotation]) -> None:
    labels: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for row, after in changed.items():
        before = old[row]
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
    if not labels and not others:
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


def report_opposite_labels(snapshot: Snapshot) -> None:
    _warn([opposite_labels_warning([snapshot], snapshot.array("label")[None])])


def opposite_labels_warning(stores: Sequence[Store | Snapshot], labels_KE: np.ndarray) -> str | None:
    """What to say of identical exchanges with opposite labels, if there are any. K counts targets, and E the rows."""
    fingerprints_E = np.concatenate([store.array("fingerprint") for store in stores])
    # Sampled replies would tell apart rows that were the same in the file.
    keys = ["conversation" if store.manifest.contents.reply else "fingerprint" for store in stores]
    as_given_E = np.concatenate([store.array(key) for store, key in zip(stores, keys, strict=True)])
    disputes: dict[tuple[int, ...], None] = {}
    for labels_E, keys_E in product(labels_KE, (fingerprints_E, as_given_E)):
        disputed = np.intersect1d(keys_E[labels_E == 0], keys_E[labels_E == 1])
        twins = defaultdict(list)
        for row in np.flatnonzero(np.isin(keys_E, disputed) & (labels_E != UNLABELLED)).tolist():
            twins[keys_E[row]].append(row)
        disputes |= dict.fromkeys(map(tuple, twins.values()))
    if not disputes:
        return None
    ids = [row_id for store in stores for row_id in store.ids]
    examples = [" and ".join(shown(ids[row]) for row in rows[:EXAMPLES]) for rows in islice(disputes, EXAMPLES)]
    return (
        f"Conflict: {len(set(chain(*disputes))):,} rows are identical exchanges with opposite labels "
        f"({'; '.join(examples)}). No probe can tell them apart. Correct them with actcache relabel."
    )
