"""The labels of a guard's data, kept in its folder, so that corrections outlast its stores and follow their rows."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from actcache.data.labels import label_from_turns
from actcache.data.row import Row, prompt_of
from actcache.data.values import listed
from actcache.errors import UserError
from actcache.storage.data_file import conversation_number, pair_rows
from actcache.storage.labels import Annotation, has_marks
from actcache.storage.snapshot import Snapshot
from actcache.support.atomic import replace_file
from actcache.support.seals import parse, seal, unseal
from actcache.support.terminal import log

FILE_NAME = "corrections.json"
STORES = "stores"  # the folder in which a guard keeps them


class KnownRow(NamedTuple):
    conversation: int
    prompt: int  # the number of its conversation without the final reply, as some stores have it
    annotation: Annotation

    @staticmethod
    def of(row: Row) -> "KnownRow":
        return KnownRow(conversation_number(row), conversation_number(prompt_of(row)), Annotation.of(row, None))


@dataclass(frozen=True, kw_only=True)
class GuardLabels:
    folder: Path
    label_column: str | None = None
    rows: Sequence[KnownRow] = ()  # those that the guard was last given
    absent: Sequence[KnownRow] = ()  # corrected rows that have left the data, and may come back

    @property
    def annotations(self) -> list[Annotation]:
        return [row.annotation for row in self.rows]

    @staticmethod
    @contextmanager
    def locked(folder: Path) -> Iterator["GuardLabels"]:
        """The folder's labels, which no other process changes meanwhile."""
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / f".{FILE_NAME}.lock"):
            yield GuardLabels._read(folder) if (folder / FILE_NAME).exists() else GuardLabels(folder=folder)

    @staticmethod
    def _read(folder: Path) -> "GuardLabels":
        fields = unseal(parse((folder / FILE_NAME).read_bytes()))
        if fields is None:
            raise UserError(
                f"{folder / FILE_NAME} is damaged, or is not actcache's. Restore it, or move it away to go on "
                "without the corrections in it."
            )

        def rows(name: str) -> list[KnownRow]:
            return [KnownRow(whole, prompt, Annotation.from_record(*rest)) for whole, prompt, *rest in fields[name]]

        return GuardLabels(folder=folder, label_column=fields["label_column"], rows=rows("rows"), absent=rows("absent"))

    def write(self) -> None:
        def records(rows: Sequence[KnownRow]) -> list[Any]:
            return [[row.conversation, row.prompt, row.annotation.record(), row.annotation.label] for row in rows]

        fields = {"label_column": self.label_column, "rows": records(self.rows), "absent": records(self.absent)}
        replace_file(self.folder / FILE_NAME, json.dumps(seal(fields)).encode())


def guard_folder(location: str | os.PathLike) -> Path | None:
    """The guard's folder that this is, or among whose stores it lies."""
    path = Path(location).expanduser().absolute()
    folders = [path, *(each.parent for each in (path, *path.parents) if each.name == STORES)]
    return next((folder for folder in folders if (folder / FILE_NAME).is_file()), None)


def with_corrections(folder: str | os.PathLike, *files: Sequence[Row]) -> list[list[Row]]:
    """The rows of each file, with the labels and columns that `actcache relabel` has given them in a guard's folder.

    A correction follows its row by the row's text, and holds until the file itself changes that label or cell. The
    rows are noted in the folder, so that `relabel` can be given their ids. No model is needed.
    """
    rows = list(chain(*files))
    given = [KnownRow.of(row) for row in rows]
    with GuardLabels.locked(Path(folder).expanduser()) as labels:
        known = [*labels.rows, *labels.absent] or _corrected_in_stores(labels.folder, rows, given)
        pairs = _same_rows(given, known)
        overruled = []
        for number, earlier in pairs.items():
            old = known[earlier].annotation
            new = old.given_again(given[number].annotation, rows[number].label_column)
            given[number] = given[number]._replace(annotation=new)
            overruled += [new.id] if old.corrected and new.label != old.label else []
        found = set(pairs.values())
        absent = [row for number, row in enumerate(known) if number not in found and row.annotation.corrected]
        label_column = next((row.label_column for row in rows if row.label_column), labels.label_column)
        replace(labels, label_column=label_column, rows=given, absent=absent).write()

    _report([row.annotation.id for row in given if row.annotation.corrected], overruled, absent)
    corrected = (_corrected_row(row, known.annotation) for row, known in zip(rows, given, strict=True))
    return [list(islice(corrected, len(file))) for file in files]


def _corrected_in_stores(folder: Path, rows: Sequence[Row], given: Sequence[KnownRow]) -> list[KnownRow]:
    """The given rows that a guard of release 0.2 has corrections for. Its stores may have them without replies."""
    numbers: dict[Any, int] = {}
    for number, row in enumerate(given):
        numbers.setdefault((row.prompt, row.annotation.id), number)
        numbers |= {(row.conversation, row.annotation.id): number, row.conversation: number}
    corrected = {}
    lost = []
    for conversation, stored in _stored_corrections(folder):
        found = numbers.get((conversation, stored.id), numbers.get(conversation))
        if found is None or (stored.marks is not None and not has_marks(rows[found])):
            lost.append(stored.id)
        if found is not None:
            own = given[found].annotation
            new = own.corrected_to(stored.label, own.columns | stored.columns, None)
            corrected[found] = given[found]._replace(annotation=new)
    if lost:
        log.warning(
            f"The corrections to {listed(dict.fromkeys(lost))} in {folder / STORES} are not all taken over, since the "
            "data lacks those rows or their spans. Put them in the data file."
        )
    return list(corrected.values())


def _stored_corrections(folder: Path) -> Iterator[tuple[int, Annotation]]:
    """Each corrected row after its conversation, with those of the store that was written last at the end."""
    for manifest in sorted((folder / STORES).glob("*.zarr/zarr.json"), key=lambda path: path.stat().st_mtime):
        with suppress(UserError):  # it is unfinished or damaged
            store = Snapshot.open(manifest.parent)
            stored = zip(store.array("conversation").tolist(), store.annotations, strict=True)
            yield from (pair for pair in stored if pair[1].corrected)


def _same_rows(given: Sequence[KnownRow], known: Sequence[KnownRow]) -> dict[int, int]:
    """The known row for each given row that has one. Equal conversations are told apart by label, and by id."""

    def files_label(row: KnownRow) -> int | None:
        return (row.annotation.original or row.annotation).label

    keys: list[Callable[[KnownRow], Any]] = [
        lambda row: (row.conversation, row.annotation.id, files_label(row)),
        lambda row: (row.conversation, files_label(row)),
        lambda row: (row.conversation, row.annotation.id),
        lambda row: row.conversation,
    ]
    return pair_rows(known, given, keys)


def _report(corrected: list[str], overruled: list[str], absent: list[KnownRow]) -> None:
    if corrected:
        log.info(f"{len(corrected):,} rows keep what actcache relabel gave them: {listed(corrected)}.")
    if overruled:
        log.warning(f"The data has new labels for {listed(overruled)}, which replace those from actcache relabel.")
    if absent:
        ids = listed(row.annotation.id for row in absent)
        log.warning(f"The corrected rows {ids} are no longer in the data, or have another text.")


def _corrected_row(row: Row, annotation: Annotation) -> Row:
    if not annotation.corrected:
        return row
    messages = row.messages
    if annotation.label != row.label and label_from_turns(messages) not in (None, annotation.label):
        messages = tuple(replace(message, label=None, spans=None) for message in messages)
    columns = dict(annotation.columns)
    value = columns.pop(row.label_column, annotation.label) if row.label_column else None
    return replace(row, messages=messages, label=annotation.label, label_value=value, columns=columns)
