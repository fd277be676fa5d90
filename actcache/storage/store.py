"""Reading a finished store. Shapes: T tokens, L layers, H hidden, B stored width."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from torch import Tensor

from actcache.encodings import ENCODINGS, Statistics, decode
from actcache.errors import UserError
from actcache.settings import ROLES, check_choice
from actcache.storage import units
from actcache.storage.arrays import codes_key, decompress, load_array, load_text, scales_key
from actcache.storage.files import Files
from actcache.storage.locations import open_files
from actcache.storage.manifest import Manifest
from actcache.storage.table import UNLABELLED, Table
from actcache.support.seals import digest

if TYPE_CHECKING:
    import dask.array

Fetch = Callable[[Files, str], bytes | None]


def open(location: str | os.PathLike | Store) -> Store:
    """Open a finished store, by path or URL."""
    return location if isinstance(location, Store) else Store(location)


def open_all(stores: Stores) -> list[Store]:
    """One store or several."""
    opened = [open(store) for store in ([stores] if isinstance(stores, str | os.PathLike | Store) else stores)]
    if not opened:
        raise UserError("No store was given. Name one that actcache extract wrote.")
    return opened


def read_statistics(files: Files, manifest: Manifest, site: str) -> Statistics:
    read = units.statistics_unit(manifest).reader(files)
    return Statistics(*(torch.from_numpy(load_array(f"{site}/{name}", read)) for name in Statistics._fields))


def cell_text(value: Any) -> str:
    """A column's value as a user would type it."""
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class Store:
    """The exchanges of a store, or a selection of them, in the input's order."""

    def __init__(self, location: str | os.PathLike) -> None:
        self.files = open_files(location)
        self.manifest = manifest = Manifest.require(self.files)
        if not manifest.finished:
            raise UserError(
                f"The store {self.files.location} is unfinished. "
                f"Run the same actcache extract command on {manifest.sources[-1].name} again to finish it."
            )
        self.name = self.files.location.rpartition("/")[2].removesuffix(".zarr")
        self.sites, self.layers, self.hidden = manifest.contents.sites, manifest.contents.layers, manifest.hidden
        self.encoding, self.chunk_tokens = ENCODINGS[manifest.contents.encoding], manifest.chunk_tokens
        self._tables = [
            Table.read(source, units.rows_unit(manifest, source).reader(self.files))
            for source in range(len(manifest.sources))
        ]
        self._first_rows = np.cumsum([0, *(source.rows for source in manifest.sources)])
        self.rows = np.arange(self._first_rows[-1])  # this selection's rows of the whole store
        chunks, parts = self.array("start") // self.chunk_tokens, self.array("part")
        self._first_chunks = np.full(manifest.total("parts"), manifest.total("chunks"))
        np.minimum.at(self._first_chunks, parts, chunks)
        part_units, files = units.part_units(manifest), self.files
        self._marker = lru_cache(256)(lambda part: part_units[part].marker(files))
        self._statistics = lru_cache(lambda site: read_statistics(files, manifest, site))

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.files.location,), {"rows": self.rows, "name": self.name}

    @property
    def digest(self) -> str:
        """Changes with the values, the labels or the selection, and not with the store's place."""
        sources = [(source.digest, source.table) for source in self.manifest.sources]
        return digest(self.manifest.contents.digest, self.manifest.statistics, sources, self.rows.tolist())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Exchange:
        row = self.rows[index]
        source = int(np.searchsorted(self._first_rows, row, "right")) - 1
        return Exchange(self, self._tables[source], int(row - self._first_rows[source]))

    def __iter__(self) -> Iterator[Exchange]:
        return (self[index] for index in range(len(self)))

    def array(self, name: str) -> np.ndarray:
        """One number for each row: `start`, `length`, `part`, `source`, `label` (-1 for none) or `fingerprint`."""
        if name == "source":
            return np.searchsorted(self._first_rows, self.rows, "right") - 1
        return np.concatenate([table[name] for table in self._tables])[self.rows]

    def _records(self) -> list[dict[str, Any]]:
        records = [record for table in self._tables for record in table.records]
        return [records[row] for row in self.rows]

    @property
    def ids(self) -> list[str]:
        return [record["id"] for record in self._records()]

    @property
    def column_names(self) -> list[str]:
        return sorted({name for record in self._records() for name in record["columns"]})

    def column(self, name: str) -> list[Any]:
        """A kept column of the input, None where a row lacks it."""
        return [record["columns"].get(name) for record in self._records()]

    def select(self, indices: Sequence[int] | np.ndarray, name: str | None = None) -> Store:
        """A view of some rows. Nothing is copied."""
        view = object.__new__(Store)
        view.__dict__ = copy.copy(self.__dict__) | {"rows": self.rows[indices], "name": name or self.name}
        return view

    def where(self, conditions: Mapping[str, Any]) -> Store:
        """The rows whose columns have these values. A list allows several; a key ending in `!` excludes them."""
        keep = np.ones(len(self), bool)
        for key, wanted in conditions.items():
            check_choice(f"column of {self.name}", name := key.removesuffix("!"), self.column_names)
            allowed = {cell_text(value) for value in (wanted if isinstance(wanted, list | tuple) else [wanted])}
            keep &= np.array([cell_text(value) in allowed for value in self.column(name)]) != key.endswith("!")
        if not keep.any():
            raise UserError(f"No row of {self.name} matches {dict(conditions)}. Check the values' spelling and case.")
        return self.select(np.flatnonzero(keep))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(load_text("tokenizer", units.statistics_unit(self.manifest).reader(self.files)))

    def statistics(self, site: str) -> Statistics:
        check_choice(f"site of {self.name}", site, self.sites)
        return self._statistics(site)

    @property
    def width(self) -> int:
        """Stored elements for one token and layer."""
        return self.hidden * self.encoding.bits // (8 * self.encoding.dtype.itemsize)

    def chunk_keys(self, site: str, chunk: int, layers: Sequence[int]) -> list[str]:
        """The files that `read_scales` and `read_codes` fetch."""
        return [scales_key(site, chunk), *(codes_key(site, chunk, self.layers.index(layer)) for layer in layers)]

    def _read(self, key: str, chunk: int, out: Tensor, fetch: Fetch | None) -> None:
        marker = self._marker(int(np.searchsorted(self._first_chunks, chunk, "right")) - 1)
        data = fetch(self.files, key) if fetch else self.files.read(key)
        decompress(units.checked(self.files, key, data, marker), out.view(torch.uint8).numpy())

    def read_codes(self, site: str, chunk: int, layer: int, out_TB: Tensor, fetch: Fetch | None = None) -> None:
        self._read(codes_key(site, chunk, self.layers.index(layer)), chunk, out_TB, fetch)

    def read_scales(self, site: str, chunk: int, fetch: Fetch | None = None) -> Tensor:
        scales_TL = torch.empty(self.chunk_tokens, len(self.layers), dtype=torch.float32)
        self._read(scales_key(site, chunk), chunk, scales_TL, fetch)
        return scales_TL

    def decode(self, site: str, start: int, stop: int) -> Tensor:
        """Float32 activations [T, L, H] of a range of the token axis."""
        statistics, step = self.statistics(site), self.chunk_tokens
        acts_TLH = torch.empty(stop - start, len(self.layers), self.hidden, dtype=torch.float32)
        codes_LTB = torch.empty(len(self.layers), step, self.width, dtype=self.encoding.dtype)
        for chunk in range(start // step, -(-stop // step)):
            for layer, codes_TB in zip(self.layers, codes_LTB, strict=True):
                self.read_codes(site, chunk, layer, codes_TB)
            first, last = max(start, chunk * step), min(stop, (chunk + 1) * step)
            within = slice(first - chunk * step, last - chunk * step)
            acts_TLH[first - start : last - start] = decode(
                self.encoding, codes_LTB.transpose(0, 1)[within], self.read_scales(site, chunk)[within], statistics
            )
        return acts_TLH

    def to_dask(self, site: str) -> tuple[dask.array.Array, np.ndarray]:
        """Decoded activations [T, L, H] of the whole store, without padding, and where each row starts in them."""
        import dask.array

        self.statistics(site)
        start, length = (np.concatenate([table[name] for table in self._tables]) for name in ("start", "length"))
        step, order = self.chunk_tokens, np.argsort(start)
        packed = np.empty_like(start)
        packed[order] = np.cumsum(length[order]) - length[order]
        filled = np.full(self.manifest.total("chunks"), step)
        last_rows = order[np.append(start[order][1:] != (start + length)[order][:-1], True)]
        ends = (start + length)[last_rows] - 1
        filled[ends // step] = ends % step + 1
        shape, store = (len(self.layers), self.hidden), dask.delayed(self, traverse=False)
        blocks = [
            dask.array.from_delayed(store.decode(site, chunk * step, chunk * step + n).numpy(), (n, *shape), np.float32)
            for chunk, n in enumerate(filled.tolist())
        ]
        return dask.array.concatenate(blocks), packed[self.rows]


@dataclass(frozen=True)
class Exchange:
    """One row. Everything here is about its stored tokens: all but the template's opening."""

    store: Store
    table: Table
    row: int

    @property
    def id(self) -> str:
        return self.table.records[self.row]["id"]

    @property
    def columns(self) -> dict[str, Any]:
        return self.table.records[self.row]["columns"]

    @property
    def label(self) -> int | None:
        label = int(self.table["label"][self.row])
        return None if label == UNLABELLED else label

    @property
    def token_ids(self) -> list[int]:
        return self.table["token_ids"][self.table.span(self.row)].tolist()

    @property
    def role_indices(self) -> np.ndarray:
        return self.table["roles"][self.table.span(self.row)]

    @property
    def roles(self) -> list[str]:
        return [ROLES[index] for index in self.role_indices]

    @property
    def token_texts(self) -> list[str]:
        """Each token's text. A character that spans several tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.store.tokenizer, token) or "" for token in self.token_ids]

    @property
    def text(self) -> str:
        return self.store.tokenizer.decode(self.token_ids, skip_special_tokens=False)

    def activations(self, site: str) -> Tensor:
        """Float32, [tokens, layers, hidden]."""
        start = int(self.table["start"][self.row])
        return self.store.decode(site, start, start + int(self.table["length"][self.row]))


Stores = str | os.PathLike | Store | Sequence[str | os.PathLike | Store]
