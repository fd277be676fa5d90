"""Reading a finished store. Shapes: T tokens, L layers, H hidden, B stored width."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from torch import Tensor

from actcache.data.sheets import conversation_text
from actcache.encodings import ENCODINGS, Frame, coordinates_of
from actcache.errors import UserError
from actcache.model.reference import Reference
from actcache.settings import ROLES, Layers, Names, check_choice, pick, pick_layers
from actcache.storage.chunks import PackedChunk
from actcache.storage.labels import PLAIN_LABEL, UNLABELLED, Annotation, cell_text
from actcache.storage.pooling import POOLS, pool_tokens
from actcache.storage.snapshot import Snapshot
from actcache.storage.table import ROW_ARRAYS, RowTable
from actcache.support.seals import digest

if TYPE_CHECKING:
    import dask.array


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """Everything here is about the row's stored tokens: all but the template's opening."""

    store: Store
    source: int  # the number of its data file
    row: int  # its place in that file

    @property
    def table(self) -> RowTable:
        return self.store.snapshot.tables[self.source]

    @property
    def table_has_offsets(self) -> bool:
        return self.store.manifest.sources[self.source].conversations is not None

    @property
    def annotation(self) -> Annotation:
        return self.store.snapshot.label_tables[self.source].annotations[self.row]

    @property
    def id(self) -> str:
        return self.annotation.id

    @property
    def columns(self) -> dict[str, Any]:
        return self.annotation.columns

    @property
    def label(self) -> int | None:
        return self.annotation.label

    @property
    def token_ids(self) -> list[int]:
        return self.table.stored("token_ids", self.row).tolist()

    @property
    def role_indices(self) -> np.ndarray:
        return self.table.stored("roles", self.row)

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

    @property
    def plain_text(self) -> str:
        """The conversation as a person would read it, with no control tokens."""
        return conversation_text(self.store.tokenizer, self.token_ids, self.role_indices.tolist())

    @property
    def conversation(self) -> int | None:
        """The `conversation_number` of the row that it was made from, which format 1 did not keep."""
        return int(self.table["conversation"][self.row]) if self.table_has_offsets else None

    @property
    def reply_text(self) -> str | None:
        """The reply that the model wrote, with no control tokens, or None if it wrote none."""
        written = int(self.table["written"][self.row])
        return self.store.tokenizer.decode(self.token_ids[-written:]) if written else None

    def token_labels(self, category: str | None = None) -> np.ndarray | None:
        """For each token 1, 0 or -1 for unknown, as int8; or None if nothing is known of any.

        A token is 1 if it overlaps a span, of that category if one is given. In a row labelled 0, all are 0.
        """
        length = int(self.table["length"][self.row])
        if self.label == 0:
            return np.zeros(length, np.int8)
        if self.annotation.marks is None:
            return None
        return self.annotation.marks.token_labels(length, category)

    def activations(self, site: str) -> Tensor:
        """Float32, [tokens, layers, hidden]. In the directions that a narrow store drops, they are the frame's mean."""
        start = int(self.table["start"][self.row])
        return self.store.decode(site, start, start + int(self.table["length"][self.row]))


def open(location: str | os.PathLike | Store) -> Store:
    """Open a finished store, by path or URL."""
    return location if isinstance(location, Store) else Store(location)


def open_all(stores: Stores) -> list[Store]:
    """One store or several."""
    locations = [stores] if isinstance(stores, str | os.PathLike | Store) else stores
    if not locations:
        raise UserError("No store was given. Name one that actcache extract wrote.")
    return [open(location) for location in locations]


class Store:
    """The exchanges of a store, or a selection of them, in the input's order."""

    sites: tuple[str, ...]
    layers: tuple[int, ...]
    hidden: int  # the model's width
    rank: int | None  # the directions kept of each layer, or None at full width

    def __init__(self, location: str | os.PathLike | Snapshot) -> None:
        snapshot = location if isinstance(location, Snapshot) else Snapshot.open(location)
        manifest = snapshot.manifest
        contents = manifest.contents
        self.snapshot = snapshot
        self.files = snapshot.files
        self.manifest = manifest
        self.name = self.files.name
        self.rows = np.arange(manifest.total("rows"))  # this selection's rows of the whole store

        self.model = contents.model
        self.sites = contents.sites
        self.layers = contents.layers
        self.hidden = manifest.hidden
        self.rank = contents.rank
        self.encoding = ENCODINGS[contents.encoding]
        self.chunk_tokens = manifest.chunk_tokens
        self.width = manifest.width
        self.template_options = contents.template_options or {}
        self.sampling = manifest.sampling  # of the replies that the model wrote, if it wrote any
        self.reply_tokens = manifest.sampling.max_tokens if manifest.sampling else None
        self.frame_digest = manifest.statistics
        self.frame_depends_on_rows = manifest.frame_depends_on_rows
        self.label_column = next((source.label_column for source in manifest.sources if source.label_column), None)
        self._dataset: np.ndarray | None = None  # in a cache, the rows that stand for the whole store

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("snapshot", "rows", "name", "sites", "label_column", "_dataset")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Store(state["snapshot"])) | state)

    @property
    def activations_digest(self) -> str:
        """Changes with the values or the selection, and not with the labels or the store's place."""
        if self._dataset is not None:
            rows = [self.array(name).tolist() for name in ("conversation", "fingerprint")]
            return digest(self.manifest.contents.digest, self.frame_digest, rows)
        tables = [source.table for source in self.manifest.sources]
        return digest(self.manifest.contents.digest, self.frame_digest, tables, self.rows.tolist())

    @property
    def digest(self) -> str:
        """Changes with the labels and columns too."""
        if self._dataset is not None:
            rows = [[row.id, row.label, row.columns, row.marks and asdict(row.marks)] for row in self._annotations()]
            return digest(self.activations_digest, self.label_column, rows)
        sources = [(source.labels or source.digest, source.table) for source in self.manifest.sources]
        return digest(self.manifest.contents.digest, self.frame_digest, sources, self.rows.tolist())

    # Rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Exchange:
        first_rows = self.snapshot.first_rows
        source = int(np.searchsorted(first_rows, self.rows[index], "right")) - 1
        row = int(self.rows[index] - first_rows[source])
        return Exchange(store=self, source=source, row=row)

    def __iter__(self) -> Iterator[Exchange]:
        return (self[index] for index in range(len(self)))

    def array(self, name: str) -> np.ndarray:
        """One value for each row, from one of the arrays under `rows/N` that docs/store.md lists, or from two more.

        `source` is the number of the row's data file, and `own_reply` says whether the model wrote its reply.
        """
        check_choice("array", name, ["source", "label", "own_reply", *ROW_ARRAYS])
        return self.snapshot.array(name)[self.rows]

    def role_indices(self) -> np.ndarray:
        """The role of every stored token, row after row, as an index into `ROLES`."""
        return np.concatenate([np.zeros(0, np.uint8), *(exchange.role_indices for exchange in self)])

    @property
    def tokenizer(self) -> Tokenizer:
        return self.snapshot.tokenizer

    # Labels and columns

    def _annotations(self) -> list[Annotation]:
        annotations = self.snapshot.annotations
        return [annotations[row] for row in self.rows]

    @property
    def ids(self) -> list[str]:
        return [annotation.id for annotation in self._annotations()]

    @property
    def labels(self) -> np.ndarray:
        """Each row's label as int8: 1, 0, or -1 for none."""
        return self.array("label")

    @property
    def has_labels(self) -> bool:
        """Whether any row of the whole store has a label."""
        return bool((self._whole().labels != UNLABELLED).any())

    @cached_property
    def column_names(self) -> list[str]:
        """The columns of the whole store."""
        names = {name for annotation in self._whole()._annotations() for name in annotation.columns}
        if self.label_column:
            names.add(self.label_column)
        return sorted(names)

    def column(self, name: str) -> list[Any]:
        """A kept column of the input, None where a row lacks it."""
        check_choice(f"column of {self.name}", name, self.column_names)
        return self._values(name)

    def _values(self, name: str) -> list[Any]:
        if name == PLAIN_LABEL and (name == self.label_column or name not in self.column_names):
            return [annotation.columns.get(name, annotation.label) for annotation in self._annotations()]
        return [annotation.columns.get(name) for annotation in self._annotations()]

    @cached_property
    def has_token_labels(self) -> bool:
        return any(annotation.marks is not None for annotation in self._annotations())

    @cached_property
    def span_categories(self) -> list[str]:
        marked = [row.marks for row in self._annotations() if row.marks is not None and row.label != 0]
        return sorted({run.category for marks in marked for run in marks.flagged if run.category is not None})

    # Views

    def select(self, indices: Sequence[int] | np.ndarray, name: str | None = None) -> Store:
        """A view of some rows. Nothing is copied."""
        view = copy.copy(self)
        view.rows = self.rows[indices]
        view.name = name or self.name
        return view

    def as_dataset(self, name: str, label_column: str | None, sites: tuple[str, ...]) -> Store:
        """These rows as if the store had no others: its columns and digests then stay the same as a cache grows."""
        view = Store(self.snapshot).select(self.rows, name)
        view._dataset = self.rows
        view.label_column = label_column
        view.sites = sites
        return view

    def _whole(self) -> Store:
        whole = copy.copy(self)
        whole.rows = np.arange(self.manifest.total("rows")) if self._dataset is None else self._dataset
        return whole

    def matching(self, conditions: Mapping[str, Any]) -> np.ndarray:
        """Whether each row meets the conditions of `where`. A column that this store lacks counts as blank."""
        keep = np.ones(len(self), bool)
        for key, wanted in conditions.items():
            values = wanted if isinstance(wanted, list | tuple) else [wanted]
            texts = {cell_text(value) for value in values}
            found = np.array([cell_text(value) in texts for value in self._values(key.removesuffix("!"))], bool)
            keep &= ~found if key.endswith("!") else found
        return keep

    def where(self, conditions: Mapping[str, Any]) -> Store:
        """The rows whose columns have these values. A list allows several; a key ending in `!` excludes them."""
        for key in conditions:
            check_choice(f"column of {self.name}", key.removesuffix("!"), self.column_names)
        keep = self.matching(conditions)
        if not keep.any():
            raise UserError(f"No row of {self.name} matches {dict(conditions)}. Check the values' spelling and case.")
        return self.select(np.flatnonzero(keep))

    # Activations

    @property
    def reference(self) -> Reference | None:
        """A short fixed input and what the model without any adapter does on it. Format 1 has none."""
        return self.snapshot.reference

    def frame(self, site: str, layers: Sequence[int] | None = None) -> Frame:
        """The frame that standardises the site's activations, and narrows them if the store is narrow."""
        check_choice(f"site of {self.name}", site, self.sites)
        return self.snapshot.frame(site, self.layers if layers is None else layers)

    def code_frame(self, site: str, layers: Sequence[int] | None = None) -> Frame:
        """The frame whose coordinates the codes are."""
        check_choice(f"site of {self.name}", site, self.sites)
        return self.snapshot.code_frame(site, self.layers if layers is None else layers)

    def fetch_chunk(self, site: str, chunk: int, layers: Sequence[int] | None = None) -> PackedChunk:
        """Read and check some layers of one chunk. Any thread may call this."""
        return self.snapshot.fetch_chunk(site, chunk, self.layers if layers is None else layers)

    def decode(self, site: str, start: int, stop: int) -> Tensor:
        """Float32 activations [T, L, H] of a range of the token axis."""
        frame = self.code_frame(site)
        step = self.chunk_tokens
        acts_TLH = torch.empty(stop - start, len(self.layers), self.hidden, dtype=torch.float32)
        codes_LTB = torch.empty(len(self.layers), step, self.width, dtype=self.encoding.dtype)
        scales_TL = torch.empty(step, len(self.layers), dtype=torch.float32)
        for chunk in range(start // step, math.ceil(stop / step)):
            self.fetch_chunk(site, chunk).decode(codes_LTB, scales_TL)
            first = max(start, chunk * step)
            last = min(stop, (chunk + 1) * step)
            within = slice(first - chunk * step, last - chunk * step)
            coordinates_TLK = coordinates_of(self.encoding, codes_LTB.transpose(0, 1)[within], scales_TL[within])
            acts_TLH[first - start : last - start] = frame.restore(coordinates_TLK)
        return acts_TLH

    def features(
        self, site: str, pool: str = "mean", *, roles: Names = ROLES, layers: Layers = "all", device: str = "cpu"
    ) -> np.ndarray:
        """Each row's `mean`, `last` or `max` over its tokens with those roles: float32 [rows, layers, hidden]."""
        chosen = pick_layers(layers, self.layers)
        pooled_ELK = self.pooled_values(site, pool, roles, chosen, device)
        if pool == "max":
            return pooled_ELK.numpy()
        return self.code_frame(site, chosen).restore(pooled_ELK).numpy()

    def pooled_values(self, site: str, pool: str, roles: Names, layers: Sequence[int], device: str) -> Tensor:
        """The same in the `code_frame`; but a maximum does not carry over between frames, so it is raw."""
        check_choice(f"site of {self.name}", site, self.sites)
        check_choice("pool", pool, POOLS)
        return pool_tokens(self.snapshot, self._positions(pick("role", roles, ROLES)), site, layers, pool, device)

    def _positions(self, roles: Sequence[str]) -> Iterator[np.ndarray]:
        """Where each row's tokens with these roles lie on the token axis."""
        is_wanted = np.array([role in roles for role in ROLES])
        for exchange, start in zip(self, self.array("start"), strict=True):
            positions = start + np.flatnonzero(is_wanted[exchange.role_indices])
            if not len(positions):
                raise UserError(
                    f"The row '{exchange.id}' of {self.name} has no token with the role {' or '.join(roles)}. "
                    "Choose more roles, or leave such rows out."
                )
            yield positions

    def to_dask(self, site: str) -> tuple[dask.array.Array, np.ndarray]:
        """Decoded activations [T, L, H] of the whole store, without padding, and where each row starts in them."""
        import dask.array

        check_choice(f"site of {self.name}", site, self.sites)
        filled = self.snapshot.filled_tokens()
        store = dask.delayed(self, traverse=False)
        blocks = []
        for chunk, tokens in enumerate(filled.tolist()):
            first = chunk * self.chunk_tokens
            block = store.decode(site, first, first + tokens).numpy()
            blocks.append(dask.array.from_delayed(block, (tokens, len(self.layers), self.hidden), np.float32))
        chunks, offsets = np.divmod(self.array("start"), self.chunk_tokens)
        block_starts = np.cumsum(filled) - filled
        return dask.array.concatenate(blocks), block_starts[chunks] + offsets


Stores = str | os.PathLike | Store | Sequence[str | os.PathLike | Store]
