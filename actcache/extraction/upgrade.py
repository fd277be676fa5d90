"""`actcache upgrade`: giving a store of format 1 the frame and the files of format 2.

Rounding the old codes afresh would not do: their first rounding, which betrays the store, would still be in them.
So the model runs again, over the token ids that the store has.
"""

import os
from dataclasses import replace

from actcache.errors import UserError
from actcache.extraction.config import ExtractSettings
from actcache.extraction.extract import Extraction, refuse_changes, settings_of
from actcache.storage.files import Files
from actcache.storage.inspection import FINDINGS, remove_strays, units_to_write
from actcache.storage.locations import open_files
from actcache.storage.manifest import FORMAT_VERSION, Manifest
from actcache.storage.store import Store
from actcache.support.extras import library_versions
from actcache.support.terminal import log
from actcache.workers import Workers, using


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
    """Extract a store again, in place, in the frame that depends on its model alone. Called again, it resumes.

    Its rows, labels and settings stay. `model` and `adapter` say where the store's own are now, if they have moved.
    """
    files = store.files if isinstance(store, Store) else open_files(store)
    Manifest.require(files)  # before the lock leaves a file in someone else's folder
    with files.lock(), using(workers) as pool:
        manifest = Manifest.require(files)
        if manifest.layout == FORMAT_VERSION and not manifest.is_being_upgraded:
            log.info(f"{files.location} needs no upgrade.")
            return Store(files.location)
        settings = replace(
            ExtractSettings(**settings_of(manifest, model)),
            adapter=adapter or manifest.contents.model.adapter_name,
            device=device,
            batch_tokens=batch_tokens,
            trust_remote_code=trust_remote_code,
        )
        _upgrade(files, manifest, Extraction(files, model or manifest.contents.model.name, settings, pool))
        return Store(files.location)


def _upgrade(files: Files, manifest: Manifest, extraction: Extraction) -> None:
    try:
        contents = extraction.contents(manifest)
    except UserError as error:
        raise UserError(f"{error} If the store's model has moved, say where with --model or --adapter.") from error
    refuse_changes(files, manifest, contents)
    builder = extraction.builder
    if manifest.layout == 1:
        builder.require_tables(manifest, units_to_write(files, manifest))
        manifest = replace(manifest, contents=contents, layout=FORMAT_VERSION, versions=library_versions())
        # The model loads and runs here, before any old value is given up.
        manifest = builder.calibrate(manifest).with_finished(False)
        manifest.write(files)
    remove_strays(files, manifest)
    builder.complete(manifest, units_to_write(files, manifest))
    files.delete(FINDINGS)
