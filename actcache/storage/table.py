"""The rows of one data file: their tokens, labels and columns, and where each lies on the token axis."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from actcache.data.row import Row
from actcache.model.tokens import Tokens, mark_shared
from actcache.storage.arrays import GROUP, dump_array, dump_text, load_array, load_text
from actcache.support.seals import digest

UNLABELLED = -1
ROW_ARRAYS = ("start", "length", "opening", "shared", "part", "label", "fingerprint")


def chunk_tokens_for(features: int) -> int:
    """At most 128 Mi values of a site in a chunk of all layers."""
    return int(np.clip(2 ** int(np.log2(2**27 / features)), 256, 4096))


def deal(exchanges: Sequence[Tokens], part_tokens: int, seed: int) -> list[list[int]]:
    """Deal rows into parts at random, since files are often sorted by label; then order each part for batching."""
    parts: list[list[int]] = []
    room = 0
    for row in np.random.default_rng(seed).permutation(len(exchanges)).tolist():
        if exchanges[row].length > room:
            parts.append([])
            room = part_tokens
        parts[-1].append(row)
        room -= exchanges[row].length
    return [sorted(part, key=lambda row: (exchanges[row].prefix, -exchanges[row].length)) for part in parts]


@dataclass
class Table:
    """Arrays in the input's order, loaded on first use."""

    load: Callable[[str], Any]

    @staticmethod
    def build(
        rows: Sequence[Row],
        exchanges: Sequence[Tokens],
        chunk_tokens: int,
        part_tokens: int | None,
        seed: int,
        first_part: int,
        first_chunk: int,
    ) -> "Table":
        exchanges = mark_shared(exchanges)
        length = np.array([tokens.length for tokens in exchanges])
        part_tokens = part_tokens or chunk_tokens * max(2, round(16 * length.mean() / chunk_tokens))
        start, part, position = np.zeros_like(length), np.zeros_like(length), first_chunk * chunk_tokens
        for number, members in enumerate(deal(exchanges, part_tokens, seed), first_part):
            ends = position + np.cumsum(length[members])
            start[members], part[members] = ends - length[members], number
            position = -(-ends[-1] // chunk_tokens) * chunk_tokens  # a part owns whole chunks
        arrays = {
            "start": start,
            "length": length,
            "part": part,
            "label": np.array([UNLABELLED if row.label is None else row.label for row in rows], np.int8),
            **{
                name: np.array([getattr(tokens, name) for tokens in exchanges], np.int64)
                for name in ("opening", "shared", "fingerprint")
            },
            "token_ids": np.concatenate([tokens.ids for tokens in exchanges]),
            "roles": np.concatenate([tokens.roles for tokens in exchanges]),
            "records": json.dumps([{"id": row.id, "columns": row.columns} for row in rows]),
        }
        return Table(arrays.__getitem__)

    @staticmethod
    def read(source: int, read: Callable[[str], bytes]) -> "Table":
        return Table(lambda name: (load_text if name == "records" else load_array)(f"rows/{source}/{name}", read))

    def __post_init__(self) -> None:
        self._loaded: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._loaded:
            self._loaded[name] = self.load(name)
        return self._loaded[name]

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return json.loads(self.load("records"))

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self["opening"] + self["length"])])

    def span(self, row: int, stored_only: bool = True) -> slice:
        """Where the row lies in `token_ids` and `roles`."""
        return slice(self._bounds[row] + (self["opening"][row] if stored_only else 0), self._bounds[row + 1])

    def tokens(self, row: int) -> Tokens:
        span = self.span(row, stored_only=False)
        return Tokens(self["token_ids"][span], self["roles"][span], int(self["opening"][row]), int(self["shared"][row]))

    def members(self) -> dict[int, np.ndarray]:
        """The rows of each part, in their order on the token axis."""
        order = np.argsort(self["start"])
        parts, firsts = np.unique(self["part"][order], return_index=True)
        return dict(zip(parts.tolist(), np.split(order, firsts[1:]), strict=True))

    @property
    def digest(self) -> str:
        return digest([hashlib.blake2b(self[name].tobytes()).hexdigest() for name in (*ROW_ARRAYS, "token_ids")])

    def dump(self, source: int) -> dict[str, bytes]:
        group = f"rows/{source}"
        files = {f"{group}/zarr.json": GROUP} | dump_text(f"{group}/records", self.load("records"))
        for name in (*ROW_ARRAYS, "token_ids", "roles"):
            files |= dump_array(f"{group}/{name}", self[name], "row" if name in ROW_ARRAYS else "input_token")
        return files
