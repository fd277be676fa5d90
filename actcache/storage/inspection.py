"""Describing a store, and checking it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from actcache.errors import UserError
from actcache.storage.files import Entry, Files
from actcache.storage.locations import open_files
from actcache.storage.manifest import FORMAT_VERSION, ROOT, SPARE, Manifest
from actcache.storage.units import Unit, index_units, part_units
from actcache.support.seals import parse
from actcache.support.terminal import progress
from actcache.workers import Workers, using

FINDINGS = "parts/damaged.json"
CHECK_ALL_BYTES = 1 << 28  # a store this small is checked whole in a moment
THREADS = 8


def info(location: str | os.PathLike) -> dict[str, Any]:
    """What a store holds and how far it has got, as JSON values. It need not be finished."""
    files = open_files(location)
    manifest = Manifest.require(files)
    entries, contents = dict(files.entries()), manifest.contents
    size = sum(entry.size for entry in entries.values())
    bf16 = 2 * manifest.total("tokens") * len(contents.sites) * len(contents.layers) * manifest.hidden
    return {
        "format_version": FORMAT_VERSION,
        "finished": manifest.finished,
        **json.loads(json.dumps(asdict(contents))),
        "hidden": manifest.hidden,
        **{name: manifest.total(name) for name in ("rows", "positives", "negatives", "truncated", "tokens", "parts")},
        "parts_written": sum(unit.key in entries for unit in part_units(manifest)),
        "bytes": size,
        "smaller_than_bf16": round(bf16 / size, 2) if manifest.finished else None,
        "sources": [source.name for source in manifest.sources],
        "versions": manifest.versions,
    }


def _damaged_among(location: str, units: list[Unit], entries: dict[str, Entry] | None = None) -> list[str]:
    with ThreadPoolExecutor(THREADS) as threads:
        intact = threads.map(partial(Unit.is_intact, files=open_files(location), entries=entries), units)
        return [unit.name for unit, good in zip(units, intact, strict=True) if not good]


def verify(location: str | os.PathLike, workers: Workers | int | None = None) -> list[str]:
    """Read every file, and return the names of the damaged parts. The next `extract` mends them."""
    files = open_files(location)
    root = Manifest.read(files)
    manifest = root or Manifest.read(files, SPARE) or Manifest.require(files)
    if not manifest.finished:
        raise UserError(f"{files.location} is unfinished. Run the same actcache extract command again to finish it.")
    units = index_units(manifest) + part_units(manifest)
    groups = [units[start : start + THREADS] for start in range(0, len(units), THREADS)]
    found = set()
    with using(workers) as pool, progress("Verifying", len(units), "part") as bar:
        for group, names in pool.map(partial(_damaged_among, files.location), groups):
            found.update(names)
            bar.update(len(group))
    if found:
        with suppress(OSError):  # a read-only store can be checked, but not mended
            files.write(FINDINGS, json.dumps(sorted(found)).encode())
    manifests = [key for key in (ROOT, SPARE) if not Manifest.read(files, key)]
    return manifests + [unit.name for unit in units if unit.name in found]


def units_to_write(files: Files, manifest: Manifest) -> set[str]:
    """The units that are absent or damaged, found without reading a large store whole.

    That takes in any change of a file's size or time, and what `verify` found. Rot that changes neither needs `verify`.
    """
    entries = dict(files.entries())
    parts, suspects = part_units(manifest), parse(files.read(FINDINGS)) or []
    small = sum(entry.size for entry in entries.values()) <= CHECK_ALL_BYTES
    suspected = [unit for unit in parts if unit.key in entries and (small or unit.name in suspects)]
    return {
        *_damaged_among(files.location, index_units(manifest) + suspected),
        *_damaged_among(files.location, parts, entries),
    }
