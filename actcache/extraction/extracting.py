"""`actcache extract`: decide what a store lacks, and whether it may be given that."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from actcache.data.options import DataOptions
from actcache.data.reading import read_rows
from actcache.data.row import Row, digest_of
from actcache.errors import UserError
from actcache.extraction.builder import Builder, remove_strays
from actcache.model.identity import findable, identify, layer_count
from actcache.settings import SITES, Layers, LengthLimit, ModelSpec, Names, check_positive, pick, pick_layers
from actcache.storage.files import LOCK, Files
from actcache.storage.inspection import FINDINGS, units_to_write
from actcache.storage.locations import open_files
from actcache.storage.manifest import ROOT, SPARE, Contents, Manifest
from actcache.storage.store import Store
from actcache.support.atomic import PARTIAL
from actcache.support.terminal import log
from actcache.workers import Workers, using


def extract(
    data: Any,
    model: str | os.PathLike,
    out: str | os.PathLike,
    *,
    sites: Names = SITES,
    layers: Layers = "all",
    encoding: str = "int8",
    adapter: str | os.PathLike | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    max_tokens: int | None = None,
    too_long: str | None = None,
    append: bool = False,
    drop_unfinished: bool = False,
    batch_tokens: int | None = None,
    part_tokens: int | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
    data_options: DataOptions | None = None,
    workers: Workers | int | None = None,
) -> Store:
    """Run `model` over `data` (a file, a dataset's name or an iterable of rows) and return the store at `out`.

    Called again, it resumes or mends the store, or does nothing. docs/commands.md explains each option.
    """
    check_positive(batch_tokens=batch_tokens, part_tokens=part_tokens)
    if seed < 0:
        raise UserError(f"seed must be 0 or more, not {seed}.")
    spec = ModelSpec(
        findable(model), revision, findable(adapter) if adapter else None, device, dtype, trust_remote_code
    )
    sites, limit = pick("site", sites, SITES), LengthLimit(max_tokens, too_long)
    builder = Builder(open_files(out), spec, encoding, batch_tokens, part_tokens)
    files, rows = builder.files, read_rows(data, data_options)
    name = Path(data).name if isinstance(data, str | os.PathLike) else "rows"
    rows_digest = digest_of(rows)
    _find_manifest(files)  # before the lock leaves a file in someone else's folder
    with files.lock(), using(workers) as pool:
        manifest = _find_manifest(files)
        layers = pick_layers(layers, range(layer_count(spec) or builder.config.num_hidden_layers))
        if manifest is None:
            builder.render(rows, limit)  # before any weights are fetched
        if dtype == "auto":
            dtype = manifest.contents.dtype if manifest else builder.fast_dtype(pool)
        contents = Contents(identify(spec), sites, layers, encoding, dtype, limit.max_tokens, limit.too_long, seed)
        if manifest is None:
            manifest = builder.create(contents, rows, name, rows_digest, pool)
        elif changes := manifest.contents.changes(contents):
            raise UserError(
                f"{files.location} was made with other settings: {'; '.join(changes)}. "
                "Use the same ones to resume it, or choose another --out."
            )
        if drop_unfinished:
            manifest = _drop_unfinished(files, manifest)
        if rows_digest not in [source.digest for source in manifest.sources]:
            _check_append(files, manifest, name, rows, append)
            manifest = builder.append(manifest, rows, name, rows_digest)
        missing = units_to_write(files, manifest)
        if missing or not manifest.finished or any(Manifest.read(files, key) != manifest for key in (ROOT, SPARE)):
            builder.complete(manifest, missing, rows, rows_digest, pool)
        else:
            log.info(f"{files.location} is already finished.")
        files.delete(FINDINGS)
    return Store(files.location)


def _find_manifest(files: Files) -> Manifest | None:
    """The store's manifest, or None for an empty place. Anything else there is not ours to touch."""
    manifest = Manifest.read(files) or Manifest.read(files, SPARE)
    if manifest is None and any(key != LOCK and not key.endswith(PARTIAL) for key, _ in files.entries()):
        raise UserError(
            f"{files.location} holds other files and is not an actcache store. Choose a new or empty --out."
        )
    return manifest


def _check_append(files: Files, manifest: Manifest, name: str, rows: Sequence[Row], append: bool) -> None:
    last = manifest.sources[-1]
    if not append:
        raise UserError(
            f"{files.location} was made from other data: it has {last.name} with {last.rows} rows, and the "
            f"{len(rows)} rows of {name} differ. Choose another --out, or pass --append to add them."
        )
    if not manifest.finished:
        raise UserError(
            f"{files.location} has not finished {last.name}. Finish that before appending other data, "
            "or give up an unfinished append with --drop-unfinished."
        )


def _drop_unfinished(files: Files, manifest: Manifest) -> Manifest:
    if manifest.finished or len(manifest.sources) == 1:
        return manifest
    log.warning(f"Dropping the unfinished append of {manifest.sources[-1].name}.")
    manifest = replace(manifest, sources=manifest.sources[:-1])
    manifest.write(files)
    remove_strays(files, manifest)
    return manifest
