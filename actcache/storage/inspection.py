"""Describing a store, checking it, and clearing it of leftovers."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from actcache.storage.files import Entry, Files
from actcache.storage.locations import open_files
from actcache.storage.manifest import ROOT, SPARE, Manifest
from actcache.storage.markers import Unit, index_units, part_units, table_units
from actcache.support.atomic import PARTIAL
from actcache.support.seals import parse
from actcache.support.terminal import progress
from actcache.workers import Workers, using

FINDINGS = "parts/damaged.json"
CHECK_ALL_BYTES = 1 << 28  # a store this small is checked whole in a moment
THREADS = 8

_CHUNK = re.compile(r"(?:attn|mlp|resid)/(?:codes|scales)/c\.(?P<chunk>\d+)\.(?P<layer>\d+)(?:\.0)?")
_PART = re.compile(r"parts/part-(?P<part>\d+)\.json")
_SOURCE_MARKER = re.compile(r"parts/(?:rows|labels)-(?P<source>\d+)\.json")
_SOURCE_ARRAY = re.compile(r"rows/(?P<source>\d+)/(?:\w+/)?(?:zarr\.json|c(?:\.\d+)+)")
_STAGED = re.compile(r"parts/staged-(?P<source>\d+)(?:\.json|/\w+/(?:zarr\.json|c\.\d+))")
REPLIES = re.compile(r"parts/replies-[0-9a-f]+\.json")


def info(location: str | os.PathLike) -> dict[str, Any]:
    """What a store holds and how far it has got, as JSON values. It need not be finished."""
    files = open_files(location)
    manifest = Manifest.require(files)
    contents = manifest.contents
    entries = dict(files.entries())
    size = sum(entry.size for entry in entries.values())
    bf16_size = 2 * manifest.total("tokens") * len(contents.sites) * len(contents.layers) * manifest.hidden
    text_forms = [source.text_forms for source in manifest.sources if source.text_forms is not None]
    facts = {
        "format_version": manifest.format_version,
        "finished": manifest.finished,
        **asdict(contents),
        "sampling": asdict(manifest.sampling) if manifest.sampling else None,
        "hidden": manifest.hidden,
        "frame_depends_on_rows": manifest.frame_depends_on_rows,
        **{name: manifest.total(name) for name in ("rows", "positives", "negatives", "truncated", "tokens", "parts")},
        "text_forms": sum(text_forms) if text_forms else None,
        "parts_written": sum(unit.key in entries for unit in part_units(manifest)),
        "bytes": size,
        "smaller_than_bf16": round(bf16_size / size, 2) if manifest.finished else None,
        "sources": [source.name for source in manifest.sources],
        "versions": manifest.versions,
    }
    return json.loads(json.dumps(facts))


def _damaged_among(location: str, units: list[Unit], entries: dict[str, Entry] | None = None) -> list[str]:
    is_intact = partial(Unit.is_intact, files=open_files(location), entries=entries)
    with ThreadPoolExecutor(THREADS) as threads:
        return [unit.name for unit, intact in zip(units, threads.map(is_intact, units), strict=True) if not intact]


def read_everything(files: Files, manifest: Manifest, workers: Workers) -> list[str]:
    """The names of the units that are absent or damaged, which are also noted in the store for `extract`."""
    units = index_units(manifest) + part_units(manifest)
    groups = [units[start : start + THREADS] for start in range(0, len(units), THREADS)]
    found = set()
    with progress("Verifying", len(units), "part") as bar:
        for group, names in workers.map(partial(_damaged_among, files.location), groups):
            found.update(names)
            bar.update(len(group))
    if found:
        with suppress(OSError):  # a read-only store can be checked, but not mended
            files.write(FINDINGS, json.dumps(sorted(found)).encode())
    return [unit.name for unit in units if unit.name in found]


def verify(location: str | os.PathLike, workers: Workers | int | None = None) -> list[str]:
    """Read every file, and return the names of the damaged parts. The next `extract` mends them."""
    files = open_files(location)
    manifest = Manifest.require_either(files)
    manifest.require_finished(files)
    damaged_manifests = [key for key in (ROOT, SPARE) if not Manifest.read(files, key)]
    with using(workers) as pool:
        return damaged_manifests + read_everything(files, manifest, pool)


def units_to_write(files: Files, manifest: Manifest) -> set[str]:
    """The units that are absent or damaged, found without reading a large store whole.

    That takes in any change of a file's size or time, and what `verify` found. Rot that changes neither needs `verify`.
    """
    entries = dict(files.entries())
    parts = part_units(manifest)
    findings = parse(files.read(FINDINGS)) or []
    is_small = sum(entry.size for entry in entries.values()) <= CHECK_ALL_BYTES
    suspected = [unit for unit in parts if unit.key in entries and (is_small or unit.name in findings)]
    read_whole = _damaged_among(files.location, index_units(manifest) + suspected)
    judged_by_listing = _damaged_among(files.location, parts, entries)
    return {*read_whole, *judged_by_listing}


def lost_tables(manifest: Manifest, missing: set[str]) -> list[int]:
    """The numbers of the sources whose tokens or labels are among the missing units."""
    numbers = range(len(manifest.sources))
    return [number for number in numbers if any(unit.name in missing for unit in table_units(manifest, number))]


def remove_strays(files: Files, manifest: Manifest) -> None:
    """Delete the files that this code wrote and the manifest has no use for, such as those of a dropped append."""
    for key, _ in list(files.entries()):
        if _is_stray(key, manifest):
            files.delete(key)


def _is_stray(key: str, manifest: Manifest) -> bool:
    sources = manifest.sources
    if key.endswith(PARTIAL):
        return True
    if REPLIES.fullmatch(key):
        return manifest.finished
    chunk = _CHUNK.fullmatch(key)
    if chunk:
        is_of_format_1 = int(chunk["layer"]) > 0
        return is_of_format_1 or int(chunk["chunk"]) >= manifest.total("chunks")
    part = _PART.fullmatch(key)
    if part:
        return int(part["part"]) >= manifest.total("parts")
    staged = _STAGED.fullmatch(key)
    if staged:
        return int(staged["source"]) >= len(sources) or not sources[int(staged["source"])].staged
    of_source = _SOURCE_MARKER.fullmatch(key) or _SOURCE_ARRAY.fullmatch(key)
    return of_source is not None and int(of_source["source"]) >= len(sources)
