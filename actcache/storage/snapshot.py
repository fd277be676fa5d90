"""A whole store as it was when it was opened. Every view of the store reads through one of these."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from actcache.encodings import ENCODINGS, Frame
from actcache.model.reference import Reference
from actcache.storage import markers
from actcache.storage.arrays import Read, load_text
from actcache.storage.chunks import PackedChunk, load_frame, load_reference
from actcache.storage.files import Files
from actcache.storage.labels import Annotation, LabelTable, replace_labels
from actcache.storage.locations import open_files
from actcache.storage.manifest import Manifest
from actcache.storage.table import FLAGS, RowTable


class Snapshot:
    def __init__(self, files: Files, manifest: Manifest, label_tables: list[LabelTable] | None = None) -> None:
        self.files = files
        self.manifest = manifest
        numbers = range(len(manifest.sources))
        self.tables = [RowTable.read(files, manifest, number) for number in numbers]
        self.label_tables = label_tables or [LabelTable.read(files, manifest, number) for number in numbers]
        self.first_rows = np.cumsum([0, *(source.rows for source in manifest.sources)])

        self._first_chunks = np.full(manifest.total("parts"), manifest.total("chunks"))
        np.minimum.at(self._first_chunks, self.array("part"), self.array("start") // manifest.chunk_tokens)
        part_units = markers.part_units(manifest)
        self._marker = lru_cache(maxsize=4096)(lambda part: part_units[part].marker(files))
        self._frames: dict[str, Frame] = {}

    @staticmethod
    def open(location: str | os.PathLike) -> "Snapshot":
        files = open_files(location)
        manifest = Manifest.require(files)
        manifest.require_finished(files)
        return Snapshot(files, manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets these labels, even if the store has been relabelled since."""
        label_files = [table.files for table in self.label_tables]
        return _reopen, (self.files.location, self.manifest, label_files)

    def array(self, name: str) -> np.ndarray:
        """One value for each row."""
        if name == "source":
            return np.repeat(np.arange(len(self.tables)), np.diff(self.first_rows))
        if name == "label":
            return np.concatenate([table.labels for table in self.label_tables])
        if name == "own_reply":
            return np.concatenate([table.has_own_reply() for table in self.tables])
        values = np.concatenate([table[name] for table in self.tables])
        return values.astype(bool) if name in FLAGS else values

    @cached_property
    def annotations(self) -> list[Annotation]:
        return [annotation for table in self.label_tables for annotation in table.annotations]

    @property
    def ids(self) -> list[str]:
        return [annotation.id for annotation in self.annotations]

    def write_annotations(self, manifest: Manifest, changed: Mapping[int, Annotation]) -> Manifest:
        """Replace the labels of every source that has one of these rows, or that `manifest` describes otherwise."""
        tables = {}
        for number, source in enumerate(self.manifest.sources):
            rows = range(self.first_rows[number], self.first_rows[number + 1])
            if source != manifest.sources[number] or any(row in changed for row in rows):
                tables[number] = LabelTable.build([changed.get(row, self.annotations[row]) for row in rows])
        return replace_labels(self.files, manifest, tables) if tables else manifest

    @cached_property
    def _read_statistics(self) -> Read:
        return markers.statistics_unit(self.manifest).reader(self.files)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(load_text("tokenizer", self._read_statistics))

    @cached_property
    def reference(self) -> Reference | None:
        if self.manifest.layout == 1:
            return None
        return load_reference(self.manifest, self._read_statistics)

    def _indices(self, layers: Sequence[int]) -> list[int]:
        return [self.manifest.contents.layers.index(layer) for layer in layers]

    def frame(self, site: str, layers: Sequence[int]) -> Frame:
        if site not in self._frames:
            self._frames[site] = load_frame(self.manifest, site, self._read_statistics)
        return self._frames[site].take(self._indices(layers))

    def code_frame(self, site: str, layers: Sequence[int]) -> Frame:
        contents = self.manifest.contents
        frame = self.frame(site, layers)
        return frame if ENCODINGS[contents.encoding].standardises(contents.rank) else frame.raw()

    def fetch_chunk(self, site: str, chunk: int, layers: Sequence[int]) -> PackedChunk:
        part = int(np.searchsorted(self._first_chunks, chunk, "right")) - 1
        return PackedChunk.fetch(self.files, self.manifest, self._marker(part), site, chunk, self._indices(layers))

    def filled_tokens(self) -> np.ndarray:
        """How many tokens of each chunk belong to a row. The rest of a part's last chunk is padding."""
        step = self.manifest.chunk_tokens
        part_ends = np.zeros(self.manifest.total("parts"), np.int64)
        np.maximum.at(part_ends, self.array("part"), self.array("start") + self.array("length"))
        last_chunks, last_tokens = np.divmod(part_ends - 1, step)
        filled = np.full(self.manifest.total("chunks"), step)
        filled[last_chunks] = last_tokens + 1
        return filled


def _reopen(location: str, manifest: Manifest, label_files: list[dict[str, bytes]]) -> Snapshot:
    return Snapshot(open_files(location), manifest, [LabelTable(files) for files in label_files])
