"""`actcache upgrade`: making a store of format 2 from one of format 1.

Rounding the old codes afresh would not do: their first rounding, which betrays the store, would still be in them.
So the model runs again, over the token ids that the store has. The new store is written inside the old one's folder,
and takes its place only once it is whole.
"""

import os
from dataclasses import replace
from functools import partial

from actcache.errors import UserError
from actcache.extraction.builder import Builder
from actcache.extraction.sources import NewSource
from actcache.storage.files import Files
from actcache.storage.inspection import FINDINGS, lost_tables, remove_strays, units_to_write
from actcache.storage.labels import LabelTable
from actcache.storage.locations import open_files
from actcache.storage.manifest import ROOT, SPARE, Manifest
from actcache.storage.store import Store
from actcache.storage.table import RowTable
from actcache.support.terminal import log
from actcache.workers import Workers, using

STAGING = "parts/upgrade"


def upgrade(
    store: str | os.PathLike | Store,
    *,
    model: str | os.PathLike | None = None,
    adapter: str | os.PathLike | None = None,
    device: str = "auto",
    batch_tokens: int | None = None,
    trust_remote_code: bool = False,
    workers: Workers | int | None = None,
) -> Store:
    """Extract a store of format 1 again from its own tokens, as format 2. Called again, it resumes.

    Its rows, labels and settings stay. `model` and `adapter` say where the store's own are now, if they have moved.
    """
    files = store.files if isinstance(store, Store) else open_files(store)
    Manifest.require_either(files)  # before the lock leaves a file in someone else's folder
    with files.lock(), using(workers) as pool:
        manifest = Manifest.require_either(files)
        staging = open_files(f"{files.location}/{STAGING}")
        if manifest.format_version == 1:
            hardware = {"device": device, "batch_tokens": batch_tokens, "trust_remote_code": trust_remote_code}
            builder = Builder.like(manifest, staging, model, pool, adapter=adapter, **hardware)
            manifest = _extract_again(files, manifest, builder).with_finished(False)
            manifest.write(files)
        if manifest.is_being_upgraded:
            _move_in(files, staging, manifest)
        else:
            log.info(f"{files.location} needs no upgrade.")
        return Store(files.location)


def _extract_again(files: Files, old: Manifest, builder: Builder) -> Manifest:
    lost = lost_tables(old, units_to_write(files, old))
    if lost and (lost[0] == 0 or old.sources[lost[0]].finished):
        raise UserError(f"{files.location} has lost the rows of {old.sources[lost[0]].name}. Extract a new store.")
    manifest = builder.find_manifest()
    for number in range(min(lost, default=len(old.sources))):  # an append that had hardly begun is left out
        new = partial(_stored_rows, files, old, number)
        if manifest is None or number == len(manifest.sources):
            manifest = builder.begin(manifest, new())
        if number == len(manifest.sources) - 1:
            manifest = builder.complete(manifest, builder.find_missing(manifest), {number: new})
    assert manifest is not None
    return manifest


def _stored_rows(files: Files, manifest: Manifest, number: int) -> NewSource:
    """What format 1 did not keep stays absent: the source has no `conversations`, and no token has a message."""
    table = RowTable.read(files, manifest, number)
    source = replace(manifest.sources[number], table="", parts=0, chunks=0, finished=False)
    source = replace(source, labels="", staged=False, unlabelled_table=None)
    annotations = LabelTable.read(files, manifest, number).annotations
    return NewSource(source=source, rows=list(map(table.rendered, range(len(table)))), annotate=lambda _: annotations)


def _move_in(files: Files, staging: Files, manifest: Manifest) -> None:
    """This needs no model, and can be repeated from any point."""
    for key in (ROOT, SPARE):
        staging.delete(key)
    keys = sorted((key for key, _ in staging.entries()), key=lambda key: key.startswith("parts/"))  # markers last
    for key in keys:
        files.move(f"{STAGING}/{key}", key)
    files.sync(keys)
    remove_strays(files, manifest)
    files.delete(FINDINGS)
    manifest.with_finished(True).write(files)
