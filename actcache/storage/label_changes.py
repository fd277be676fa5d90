"""Writing changed labels and columns, and telling the user about them."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from actcache.data.record import listed, shown
from actcache.storage.files import Files
from actcache.storage.labels import PLAIN_LABEL, Annotation, LabelTable, replace_labels
from actcache.storage.manifest import Manifest
from actcache.storage.snapshot import Snapshot
from actcache.support.terminal import log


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
