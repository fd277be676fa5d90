"""`actcache extract`: decide what a store lacks, and whether it may be given that."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Unpack

import numpy as np

from actcache.data.contexts import CONTEXT_TOKENS, Ruler, place
from actcache.data.options import DataOptions
from actcache.data.reading import Data, read_rows
from actcache.data.row import Row
from actcache.data.values import listed
from actcache.errors import DamagedStoreError, UserError
from actcache.extraction.builder import Builder, recorded_settings
from actcache.extraction.config import ExtractOptions, ExtractSettings
from actcache.extraction.estimate import row_sizes, slow_store_warning
from actcache.extraction.sources import NOT_FOUND, NewSource, RowKey, file_keys, match_rows, row_keys
from actcache.model.record import RENDERING
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.inspection import remove_strays
from actcache.storage.labels import Annotation, LabelTable
from actcache.storage.locations import open_files
from actcache.storage.manifest import Manifest
from actcache.storage.matching import marks_of
from actcache.storage.relabel import report_opposite_labels, save_changes
from actcache.storage.store import Store
from actcache.storage.table import RowTable
from actcache.support.options import settings_from
from actcache.support.terminal import log
from actcache.workers import Workers, using


def extract(
    data: Data,
    model: str | os.PathLike | None,
    out: str | os.PathLike,
    *,
    contexts: Data | None = None,
    context_tokens: int | None = None,
    data_options: DataOptions | None = None,
    workers: Workers | int | None = None,
    **settings: Unpack[ExtractOptions],
) -> Store:
    """Run a model over some rows, and store its activations.

    Called again, it resumes or mends the store, takes any new labels and columns from `data`, or does nothing.

    Args:
        data: A file, the name of a Hugging Face dataset, or any iterable of rows.
        model: A transformers model, by hub name or folder. With `append`, None means the store's own.
        out: The store's folder or URL.
        contexts: Benign conversations in which each row is placed too.
        context_tokens: The length of the longest context, 1,500 by default. With 0, nothing is placed.
        data_options: How to read `data`.
        workers: A number of local workers, or `Workers` that several calls share.
        **settings: The fields of `ExtractSettings`. With `append`, those left out are the store's.
    """
    files = open_files(out)
    existing = Manifest.find(files)  # before the lock leaves a file in someone else's folder
    inherited = {}
    if existing and settings.get("append"):
        inherited = recorded_settings(existing, model)
        model = model or existing.contents.model.name
    if model is None:
        raise UserError("Name the model with --model. Only --append to an existing store can do without.")
    chosen = settings_from(ExtractSettings, inherited | dict(settings))
    with using(workers) as pool:
        builder = Builder(files, model, chosen, pool)
        file = read_file(data, data_options or DataOptions(), contexts, context_tokens, builder)
        if existing and existing.format_version == 1:
            return _open_format_1(builder, existing, file)
        with files.lock():
            return _Extraction(builder, file).run()


def read_file(
    data: Data, options: DataOptions, contexts: Data | None, context_tokens: int | None, builder: Builder
) -> DataFile:
    """The rows, placed in the contexts if there are any."""
    if context_tokens is not None and context_tokens < 0:
        raise UserError(f"--context-tokens must be 0 or more, not {context_tokens}.")
    if context_tokens and contexts is None:
        raise UserError("--context-tokens says how long contexts are. Name a file of them with --contexts.")
    rows = read_rows(data, options)
    if contexts is not None and context_tokens != 0:
        ruler = Ruler.of(builder.runner.model, builder.settings.reply, builder.settings.max_tokens)
        rows = place(rows, read_rows(contexts), ruler, context_tokens or CONTEXT_TOKENS, builder.settings.seed)
    columns = {name: value for name, value in asdict(options).items() if name.endswith("_column") and value is not None}
    columns.pop("label_column", None)
    name = Path(data).name if isinstance(data, str | os.PathLike) else "rows"
    return DataFile(name=name, rows=rows, options=columns)


def _open_format_1(builder: Builder, manifest: Manifest, file: DataFile) -> Store:
    """The command that made such a store may be repeated, since that writes nothing."""
    builder.find_manifest()
    is_known = any(file.was_last_given(source) for source in manifest.sources)
    if not (is_known and builder.is_whole(manifest, builder.find_missing(manifest))):
        manifest.require_writable(builder.files)
    return Store(builder.files.location)


class _Extraction:
    """One call of `extract`, which holds the store's lock."""

    def __init__(self, builder: Builder, file: DataFile) -> None:
        self.builder = builder
        self.files = builder.files
        self.settings = builder.settings
        self.file = file
        self.part = file  # the rows that make one source: all of the file's, unless the store has some already

    @cached_property
    def new(self) -> NewSource:
        return self.builder.render(self.part)

    def run(self) -> Store:
        manifest = self.builder.find_manifest() or self._create()
        manifest.require_writable(self.files)
        if self.settings.drop_unfinished:
            manifest = self._drop_unfinished(manifest)
        number = self._find_source(manifest, range(len(manifest.sources)))
        if number is None:
            return self._append(manifest)

        was_whole = self._complete(manifest, number)
        store = Store(self.files.location)
        if not self.file.was_last_given(store.manifest.sources[number]):
            log.info(
                f"The conversations of {self.file.name} are in the store already, so only its labels and columns count."
            )
            return self._replace_labels(store, number)
        if was_whole:
            log.info(f"{self.files.location} is already finished.")
            self._note_corrections(store, number)
        else:
            report_opposite_labels(store.snapshot)
        return store

    def _find_source(self, manifest: Manifest, numbers: Sequence[int]) -> int | None:
        """Which of these sources has just the conversations of `part`. Of several, the one that has its ids too."""
        file = self.part
        for number in numbers:
            if file.was_last_given(manifest.sources[number]) or file.made(manifest.sources[number]):
                return number
        ids = {row.id for row in file.rows}

        def ids_in_common(number: int) -> int:
            return sum(key.id in ids for key in _keys_of_source(self.files, manifest, number))

        alike = [number for number in numbers if manifest.sources[number].conversations == file.conversations_digest]
        return max(alike, key=ids_in_common, default=None)

    def _complete(self, manifest: Manifest, number: int | None) -> bool:
        """Write whatever is missing or damaged, and say whether the store was whole already.

        `number` is that of the source that has the rows of `part`, if there is one.
        """
        missing = self.builder.find_missing(manifest)
        was_whole = self.builder.is_whole(manifest, missing)
        self.builder.complete(manifest, missing, {} if number is None else {number: lambda: self.new})
        return was_whole

    def _create(self) -> Manifest:
        new = self.new
        if not self.builder.workers.scheduler:  # whose workers have other disks and devices than this machine
            config = self.builder.runner.model.config
            work = self.builder.workload(row_sizes(new, self.settings.reply))
            warning = slow_store_warning(config, self.settings, work, self.files)
            if warning:
                log.warning(warning)
        return self.builder.begin(None, new)

    def _drop_unfinished(self, manifest: Manifest) -> Manifest:
        if manifest.finished or not manifest.sources[0].finished:
            return manifest
        log.warning(f"Dropping the unfinished append of {manifest.sources[-1].name}.")
        manifest = manifest.without_unfinished()
        manifest.write(self.files)
        remove_strays(self.files, manifest)
        return manifest

    def _append(self, manifest: Manifest) -> Store:
        """Add the rows that the store lacks, and give the others the file's labels."""
        file = self.file
        if not self.settings.append:
            last = manifest.sources[-1]
            raise UserError(
                f"{self.files.location} was made from other data: it has {last.name} with {last.rows} rows, and the "
                f"{len(file.rows)} rows of {file.name} differ. Choose another --out, or pass --append to add those "
                "that are new. For new labels on some of its rows, use actcache relabel."
            )
        stored = [_keys_of_source(self.files, manifest, number) for number in range(len(manifest.sources))]
        found = self._find_rows(manifest, stored)
        self.part = replace(file, rows=[row for row, place in zip(file.rows, found, strict=True) if place == NOT_FOUND])
        number = self._find_source(manifest, [number for number, keys in enumerate(stored) if not keys])
        if number is None and self.part.rows:
            self._check_append(manifest, stored)
            number = len(manifest.sources)
            manifest = self.builder.begin(manifest, self.new)
        if len(self.part.rows) < len(file.rows):
            log.info(f"{len(self.part.rows):,} of the {len(file.rows):,} rows of {file.name} are new to the store.")
        self._complete(manifest, number)
        store = Store(self.files.location)
        known = {place: row for place, row in zip(found.tolist(), file.rows, strict=True) if place != NOT_FOUND}
        if known:
            return self._take_labels(store, store.manifest, known)
        report_opposite_labels(store.snapshot)
        return store

    def _find_rows(self, manifest: Manifest, stored: list[list[RowKey]]) -> np.ndarray:
        """The store's row for each of the file's, or `NOT_FOUND`.

        A conversation is the same row if it has the same id too, or if the file has most of the rows that came with
        it: then the file is a later version of that one, and may have numbered its rows anew.
        """
        given = self._given_keys(manifest)
        given_keys = set(given)
        conversations = {key.conversation for key in given}
        candidates: dict[int, RowKey] = {}
        for number, keys in enumerate(stored):
            is_continued = 2 * sum(key.conversation in conversations for key in keys) > len(keys)
            first_row = manifest.first_sources(number).total("rows")
            candidates |= {row: key for row, key in enumerate(keys, first_row) if is_continued or key in given_keys}
        # The last entry is the one that NOT_FOUND picks.
        return np.array([*candidates, NOT_FOUND])[match_rows(list(candidates.values()), given)]

    def _given_keys(self, manifest: Manifest) -> list[RowKey]:
        """Rows that were upgraded from format 1 are known by their tokens alone."""
        conversations = self.file.conversations
        upgraded = [number for number, source in enumerate(manifest.sources) if source.conversations is None]
        if upgraded:
            stored = np.concatenate([RowTable.read(self.files, manifest, number)["fingerprint"] for number in upgraded])
            fingerprints = [row.tokens.fingerprint for row in self.builder.render(self.file).rows]
            conversations = np.where(np.isin(fingerprints, stored), fingerprints, conversations)
        return row_keys(conversations, [row.id for row in self.file.rows])

    def _check_append(self, manifest: Manifest, stored: list[list[RowKey]]) -> None:
        location = self.files.location
        if not manifest.finished:
            raise UserError(
                f"{location} has not finished {manifest.sources[-1].name}. Finish that before appending other data, "
                "or give up an unfinished append with --drop-unfinished."
            )
        oldest = min(source.rendering for source in manifest.sources)
        renderer = self.builder.runner.model.renderer
        for row in self.part.rows if oldest != RENDERING else ():
            if renderer.may_differ_from(oldest, row):
                raise UserError(
                    f"{location} was made with other settings: rendering (was {oldest}, now {RENDERING}), which "
                    f"matters for the row '{row.id}' of {self.file.name}. Extract to another --out."
                )
        repeats = np.isin(self.part.conversations, [key.conversation for keys in stored for key in keys]).sum()
        if repeats:
            log.warning(f"{repeats:,} rows of {self.file.name} are in the store under other ids, and will be twice.")

    def _replace_labels(self, store: Store, number: int) -> Store:
        """Make the source's ids, labels and columns those of the file, which has the same conversations."""
        file = self.file
        source = store.manifest.sources[number]
        places = np.arange(source.rows)
        if not file.made(source):
            given = file_keys(file)
            places = match_rows(_keys_of_source(self.files, store.manifest, number), given)
            if not np.array_equal(file.conversations, store.snapshot.tables[number]["conversation"]):
                log.warning(f"{file.name} has its rows in another order than the store, which keeps its own.")
        manifest = store.manifest.with_source(
            number,
            name=file.name,
            last_given=file.digest,
            options=dict(file.options),
            label_column=file.label_column or source.label_column,
        )
        rows = places + store.snapshot.first_rows[number]
        return self._take_labels(store, manifest, dict(zip(rows.tolist(), file.rows, strict=True)))

    def _take_labels(self, store: Store, manifest: Manifest, rows: Mapping[int, Row]) -> Store:
        changed = annotations_of(store, rows)
        old = store.snapshot.annotations
        overruled = [new.id for row, new in changed.items() if old[row].corrected and new.label != old[row].label]
        relabelled = save_changes(store.snapshot, manifest, changed)
        if overruled:
            log.warning(
                f"{self.file.name} has changed, and its labels replace those that actcache relabel gave to "
                f"{listed(overruled)}. To have the corrections back, run actcache relabel again."
            )
        return relabelled

    def _note_corrections(self, store: Store, number: int) -> None:
        corrected = sum(annotation.corrected for annotation in store.snapshot.label_tables[number].annotations)
        if corrected:
            log.info(
                f"{corrected:,} rows keep what actcache relabel gave them. "
                f"To go back to the labels of {self.file.name}, relabel with that file."
            )


def annotations_of(store: Store, rows: Mapping[int, Row], keep_corrections: bool = True) -> dict[int, Annotation]:
    """What these rows of the store become when they are given again. Corrections to unchanged values stay."""
    annotations = {}
    for number, row in rows.items():
        exchange = store[number]
        given = Annotation.of(row, marks_of(exchange, row))
        annotations[number] = exchange.annotation.given_again(given, row.label_column) if keep_corrections else given
    return annotations


def _keys_of_source(files: Files, manifest: Manifest, number: int) -> list[RowKey]:
    """None are known until it is finished, or while its tables are lost."""
    if not manifest.sources[number].finished:
        return []
    try:
        ids = [annotation.id for annotation in LabelTable.read(files, manifest, number).annotations]
        return row_keys(RowTable.read(files, manifest, number)["conversation"], ids)
    except DamagedStoreError:
        return []
