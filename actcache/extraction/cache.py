"""A folder of stores that are named by what determines their values, and that grow by the rows they lack."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import combinations, compress
from typing import Any, Unpack

import numpy as np

from actcache.data.reading import Data, read_rows
from actcache.data.row import Row
from actcache.errors import DamagedStoreError
from actcache.extraction.builder import Builder
from actcache.extraction.config import ExtractOptions, ExtractSettings
from actcache.extraction.estimate import Cost, Machine, measure_machine
from actcache.extraction.extract import annotations_of
from actcache.extraction.plan import cost_of
from actcache.extraction.sources import NOT_FOUND, NewSource, RowKey, file_keys, match_rows, stored_keys
from actcache.model.identity import model_key
from actcache.model.record import RENDERING
from actcache.settings import SITES, pick
from actcache.storage import markers
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.guard_labels import guard_folder
from actcache.storage.inspection import lost_tables, units_to_write
from actcache.storage.labels import Annotation, settle_labels
from actcache.storage.locations import open_files
from actcache.storage.manifest import ROOT, Manifest
from actcache.storage.relabel import opposite_labels_warning
from actcache.storage.snapshot import Snapshot
from actcache.storage.store import Store
from actcache.support.options import settings_from
from actcache.support.seals import digest
from actcache.support.terminal import log, size_text
from actcache.workers import Workers, using

ANSWERS = "-answers-"  # joins a store's name to the key of a store of answers to it
_SITE_GROUPS = [sites for count in range(1, len(SITES) + 1) for sites in combinations(SITES, count)]
_CACHED_FILE = re.compile(
    rf"(?P<store>[0-9a-f]{{16}}(?:-[\w-]+)?\.zarr)/(?:zarr\.json|(?:parts|rows|tokenizer|reference|{'|'.join(SITES)})/.+)"
)


class Cache:
    """Activations for any rows, from a model that runs only over the rows that are new to the cache.

    A row is known by its conversation, and keeps its reply and its activations when others come, go or move. Other
    weights, or settings that change a value, give another store in the same folder.

    Args:
        folder: Where the stores lie: a path or a URL.
        model: A transformers model, by hub name or folder.
        workers: A number of local workers. Pass `Workers` to keep the model loaded from one call to the next.
        **settings: Those of `extract`.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        model: str | os.PathLike,
        workers: Workers | int | None = None,
        **settings: Unpack[ExtractOptions],
    ) -> None:
        self.files = open_files(folder)
        self.model = model
        self.workers = workers
        self.settings = settings_from(ExtractSettings, settings)
        self._used: set[str] = set()
        self._machine: Machine | None = None

    def extract(self, rows: Data, name: str, **changes: Unpack[ExtractOptions]) -> Store:
        """A view of these rows, in their order and with their ids, labels and columns. Later calls do not change it.

        Args:
            rows: A file, or any iterable of rows.
            name: What messages and reports call the view.
            **changes: Settings that differ from the cache's, for this call.
        """
        file = DataFile(name, read_rows(rows))
        settings = self._changed(changes)
        keys = file_keys(file)
        with using(self.workers) as pool:
            builder, _ = self._choose_store(settings, keys, pool)
            self._used.add(builder.files.name)
            rows_found = find_or_add(
                builder,
                keys,
                render=lambda numbers: builder.render(replace(file, rows=[file.rows[number] for number in numbers])),
                annotate=partial(_annotations, file),
            )
        view = _view_of(rows_found, file, settings)
        warning = opposite_labels_warning([view], view.labels[None])
        if warning:
            log.warning(warning)
        return view

    def find(self, rows: Data, name: str, **changes: Unpack[ExtractOptions]) -> Store | None:
        """What `extract` would give, if it has nothing to extract, relabel or mend. This writes nothing."""
        file = DataFile(name, read_rows(rows))
        settings = self._changed(changes)
        builder, found = self._choose_store(settings, file_keys(file), Workers())
        if NOT_FOUND in found:
            return None
        manifest = Manifest.require(builder.files)
        if manifest.finished and not builder.is_whole(manifest, units_to_write(builder.files, manifest)):
            return None
        store = Store(Snapshot(builder.files, manifest.without_unfinished()))
        if _changes(store, _annotations(file, store, found.tolist())):
            return None
        self._used.add(builder.files.name)
        return _view_of(store.select(found), file, settings)

    def missing(self, rows: Data, **changes: Unpack[ExtractOptions]) -> list[Row]:
        """The rows that `extract` would run the model over. This writes nothing, and fetches no weights."""
        file = DataFile("rows", read_rows(rows))
        _, found = self._choose_store(self._changed(changes), file_keys(file), Workers())
        return list(compress(file.rows, found == NOT_FOUND))

    def estimate(self, rows: Data, **changes: Unpack[ExtractOptions]) -> Cost:
        """The time and disk that `extract` would take for the rows that are missing. It needs a few seconds."""
        missing = self.missing(rows, **changes)
        if not missing:
            return Cost()
        builder = Builder(self.files, self.model, self._changed(changes), Workers())
        self._machine = self._machine or measure_machine(builder.runner.model.config, builder.settings, self.files)
        return cost_of(missing, builder, self._machine)

    def remove_unused(self) -> None:
        """Delete the folder's stores that this `Cache` has not given a view of, and the answers to them.

        Call it when a job has finished. A store that holds corrections from `relabel` is kept.
        """
        stores: dict[str, dict[str, int]] = {}
        for key, entry in self.files.entries():
            if match := _CACHED_FILE.fullmatch(key):
                stores.setdefault(match["store"], {})[key] = entry.size
        for name, sizes in stores.items():
            files = open_files(f"{self.files.location}/{name}")
            source_name = files.name.partition(ANSWERS)[0]
            if source_name in self._used or not _is_disposable(files):
                continue
            with files.lock():
                # The manifest goes last, so that an interrupted removal is taken up again.
                for key in sorted(sizes, key=lambda key: key == f"{name}/{ROOT}"):
                    self.files.delete(key)
            log.info(f"Removed {files.location} ({size_text(sum(sizes.values()))}), which is no longer used.")

    def _changed(self, changes: Mapping[str, Any]) -> ExtractSettings:
        return settings_from(ExtractSettings, vars(self.settings) | dict(changes))

    def _choose_store(
        self, settings: ExtractSettings, keys: Sequence[RowKey], workers: Workers
    ) -> tuple[Builder, np.ndarray]:
        """The store that leaves least to do, and its row for each key. It may have more sites than are wanted."""
        key = _store_key(Builder(self.files, self.model, settings, workers))
        wanted = set(pick("site", settings.sites, SITES))
        choices = []
        for sites in _SITE_GROUPS:
            if wanted <= set(sites):
                files = open_files(f"{self.files.location}/{key}-{'-'.join(sites)}.zarr")
                builder = Builder(files, self.model, replace(settings, sites=sites), workers)
                choices.append((builder, _find(files, Manifest.find(files), keys)))
        return min(choices, key=lambda choice: (choice[1] == NOT_FOUND).sum() * len(choice[0].settings.sites))


def _annotations(file: DataFile, store: Store, found: list[int]) -> dict[int, Annotation]:
    """A guard's rows come with their corrections, so one that is only in its store has been taken back."""
    is_guards = guard_folder(store.files.location) is not None
    return annotations_of(store, dict(zip(found, file.rows, strict=True)), keep_corrections=not is_guards)


def _changes(store: Store, annotations: dict[int, Annotation]) -> dict[int, Annotation]:
    return {row: new for row, new in annotations.items() if new != store.snapshot.annotations[row]}


def _view_of(rows: Store, file: DataFile, settings: ExtractSettings) -> Store:
    return rows.as_dataset(file.name, file.label_column, pick("site", settings.sites, SITES))


def _store_key(builder: Builder) -> str:
    """Of all that determines a store's values, but for its sites."""
    settings = builder.settings
    values = [settings.encoding, settings.rank, settings.dtype, settings.seed, settings.template_options or None]
    sampling = asdict(settings.sampling) if settings.sampling else None
    return digest(model_key(builder.spec), RENDERING, builder.layers, values, asdict(settings.limit), sampling)[:16]


def _is_disposable(files: Files) -> bool:
    manifest = Manifest.read(files)
    if manifest is None:
        return False
    try:
        finished = manifest.without_unfinished()
        return not finished.sources or not any(row.corrected for row in Snapshot(files, finished).annotations)
    except DamagedStoreError:
        return True


def _find(files: Files, manifest: Manifest | None, keys: Sequence[RowKey]) -> np.ndarray:
    """The store's row for each key, or `NOT_FOUND`."""
    if manifest is not None and manifest.without_unfinished().sources:
        with suppress(DamagedStoreError):
            return match_rows(stored_keys(Snapshot(files, manifest.without_unfinished())), keys)
    return np.full(len(keys), NOT_FOUND)


def find_or_add(
    builder: Builder,
    keys: Sequence[RowKey],
    render: Callable[[np.ndarray], NewSource],
    annotate: Callable[[Store, list[int]], dict[int, Annotation]],
) -> Store:
    """A view of the rows with these keys, from a store that gains those it lacks.

    `render` gives the rows with some of the keys' numbers, and `annotate` the labels of the rows that were found.
    """
    files = builder.files
    Manifest.find(files)  # before the lock leaves a file in someone else's folder
    with files.lock():
        manifest = settle_labels(files, _with_rows(builder, keys, render))
        store = Store(Snapshot(files, manifest.without_unfinished()))
        found = match_rows(stored_keys(store.snapshot), keys)
        changed = _changes(store, annotate(store, found.tolist()))
        if changed:
            manifest = store.snapshot.write_annotations(manifest, changed)
            store = Store(Snapshot(files, manifest.without_unfinished()))
        return store.select(found)


def _with_rows(builder: Builder, keys: Sequence[RowKey], render: Callable[[np.ndarray], NewSource]) -> Manifest:
    """Mend the store, and add the rows that it lacks.

    An append that was interrupted is left for the call that began it, unless this one has something else to write.
    """
    files = builder.files
    manifest = builder.find_manifest()
    if manifest is None:
        return _add(builder, None, None, render(np.arange(len(keys))))
    missing = builder.find_missing(manifest)
    finished = manifest.without_unfinished()
    # No file is at hand to mend a lost table, so its rows and all later ones are extracted again when they are needed.
    kept = finished.first_sources(min(lost_tables(manifest, missing), default=len(finished.sources)))
    lacking = np.flatnonzero(_find(files, kept, keys) == NOT_FOUND)
    if len(lacking):
        return _add(builder, manifest, kept, render(lacking))
    if kept == manifest:
        return builder.complete(manifest, missing, {})
    needed = [markers.statistics_unit(kept), *markers.part_units(kept)]
    if kept == finished and not any(unit.name in missing for unit in needed):
        return manifest
    return builder.complete(kept, units_to_write(files, kept), {})


def _add(builder: Builder, manifest: Manifest | None, kept: Manifest | None, new: NewSource) -> Manifest:
    """Add a source after those that are kept, or go on with it if it is the one that was interrupted."""
    log.info(f"Running the model over {len(new.rows):,} rows of {new.source.name}.")
    if manifest is None or not _was_interrupted(manifest, kept, new):
        manifest = builder.begin(kept, new)
    missing = units_to_write(builder.files, manifest)
    return builder.complete(manifest, missing, {len(manifest.sources) - 1: lambda: new})


def _was_interrupted(manifest: Manifest, kept: Manifest | None, new: NewSource) -> bool:
    last = manifest.sources[-1]
    return kept == manifest.without_unfinished() and not last.finished and last.digest == new.source.digest
