"""The tokens of one data file's rows, and where each row lies on the token axis."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from actcache.errors import UserError
from actcache.model.prefixes import families, running_order, shared_lengths
from actcache.model.tokens import ASSISTANT, Tokens
from actcache.storage import markers
from actcache.storage.arrays import GROUP, dump_array, load_array
from actcache.storage.files import Files
from actcache.storage.labels import Alignment
from actcache.storage.manifest import Manifest, Source
from actcache.support.seals import digest

# The dimensions of each array. Format 1 has only these,
FORMAT_1_ARRAYS = {
    **dict.fromkeys(("start", "length", "opening", "shared", "part", "fingerprint"), ("row",)),
    **dict.fromkeys(("token_ids", "roles"), ("input_token",)),
}
# and format 2 has these.
ARRAYS = {
    **FORMAT_1_ARRAYS,
    **dict.fromkeys(("conversation", "prompt_fingerprint", "truncated", "has_reply", "reply_cut"), ("row",)),
    "messages": ("input_token",),
    "offsets": ("input_token", "bound"),
}
ROW_ARRAYS = [name for name, dimensions in ARRAYS.items() if dimensions == ("row",)]
FLAGS = ("truncated", "has_reply", "reply_cut")  # stored as 0 and 1
EXCHANGES_IN_A_PART = 16


@dataclass(frozen=True, kw_only=True)
class Rendered:
    """The rows of a data file as they are to be stored. The arrays have one value for each row."""

    exchanges: list[Tokens]
    has_reply: np.ndarray
    reply_cut: np.ndarray  # the model's reply reached its limit without ending


def prompt_fingerprint(tokens: Tokens) -> int:
    """Of the tokens up to the last that is not an assistant's, so a row has the same with or without its reply."""
    others = np.flatnonzero(tokens.roles[tokens.opening :] != ASSISTANT)
    if len(others) == 0:
        return tokens.fingerprint
    return tokens.cut(others[-1] + 1, keep_start=True).fingerprint


def deal(exchanges: Sequence[Tokens], part_tokens: int, seed: int) -> list[list[int]]:
    """Deal rows into parts at random, since files are often sorted by label, but keep together what shares a prefix."""
    parts: list[list[int]] = []
    room = 0
    for family in families(exchanges, part_tokens, seed):
        size = sum(exchanges[row].length for row in family)
        if size > room:
            parts.append([])
            room = part_tokens
        parts[-1] += family
        room -= size
    return [[part[index] for index in running_order([exchanges[row].ids for row in part])] for part in parts]


def _places(exchanges: Sequence[Tokens], manifest: Manifest, number: int) -> dict[str, np.ndarray]:
    """Each row's length, part and start, after the parts of the sources before this one."""
    earlier = manifest.sources[:number]
    step = manifest.chunk_tokens
    length = np.array([tokens.length for tokens in exchanges])
    usual_chunks = max(2, round(EXCHANGES_IN_A_PART * length.mean() / step))
    part_tokens = manifest.sources[number].part_tokens or usual_chunks * step

    start = np.zeros_like(length)
    part = np.zeros_like(length)
    position = step * sum(source.chunks for source in earlier)
    first_part = sum(source.parts for source in earlier)
    for part_number, members in enumerate(deal(exchanges, part_tokens, manifest.contents.seed), first_part):
        ends = position + np.cumsum(length[members])
        start[members] = ends - length[members]
        part[members] = part_number
        position = math.ceil(ends[-1] / step) * step  # a part owns whole chunks
    return {"start": start, "length": length, "part": part}


class RowTable:
    """Arrays in the input's order, loaded on first use."""

    def __init__(self, load: Callable[[str], np.ndarray]) -> None:
        self._load = load
        self._loaded: dict[str, np.ndarray] = {}

    @staticmethod
    def build(rendered: Rendered, conversations: np.ndarray, manifest: Manifest, number: int) -> "RowTable":
        """The table of the manifest's source with that number."""
        exchanges = rendered.exchanges
        arrays = _places(exchanges, manifest, number)
        for name in ("opening", "fingerprint"):
            arrays[name] = np.array([getattr(tokens, name) for tokens in exchanges], np.int64)
        arrays["shared"] = shared_lengths([tokens.ids for tokens in exchanges])
        arrays["prompt_fingerprint"] = np.array([prompt_fingerprint(tokens) for tokens in exchanges], np.int64)
        for name in ("roles", "messages", "offsets"):
            arrays[name] = np.concatenate([getattr(tokens, name) for tokens in exchanges])
        arrays["token_ids"] = np.concatenate([tokens.ids for tokens in exchanges])
        arrays["conversation"] = conversations
        arrays["truncated"] = np.array([tokens.truncated for tokens in exchanges], np.int8)
        arrays["has_reply"] = rendered.has_reply.astype(np.int8)
        arrays["reply_cut"] = rendered.reply_cut.astype(np.int8)
        return RowTable(arrays.__getitem__)

    @staticmethod
    def read(files: Files, manifest: Manifest, number: int) -> "RowTable":
        source = manifest.sources[number]
        read = markers.rows_unit(manifest, number).reader(files)

        def load(name: str) -> np.ndarray:
            if source.conversations is None and name not in FORMAT_1_ARRAYS:
                return _work_out(name, table, source, manifest.contents.max_tokens)
            return load_array(f"rows/{number}/{name}", read)

        table = RowTable(load)
        return table

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def __len__(self) -> int:
        return len(self["start"])

    @cached_property
    def ends(self) -> np.ndarray:
        """Where each row ends in the arrays that have a value for each token."""
        return np.cumsum(self["opening"] + self["length"])

    def stored(self, name: str, row: int) -> np.ndarray:
        """The values of such an array for the row's stored tokens."""
        return self[name][self.ends[row] - self["length"][row] : self.ends[row]]

    def tokens(self, row: int) -> Tokens:
        """All that the model reads of the row."""
        opening = int(self["opening"][row])
        span = slice(self.ends[row] - self["length"][row] - opening, self.ends[row])
        return Tokens(ids=self["token_ids"][span], roles=self["roles"][span], opening=opening)

    def alignment(self, row: int) -> Alignment:
        return Alignment(messages=self.stored("messages", row), offsets=self.stored("offsets", row))

    def members(self) -> dict[int, np.ndarray]:
        """The rows of each part, in their order on the token axis."""
        order = np.argsort(self["start"])
        parts, firsts = np.unique(self["part"][order], return_index=True)
        return dict(zip(parts.tolist(), np.split(order, firsts[1:]), strict=True))

    def digest(self, labels: np.ndarray | None = None) -> str:
        """Of the tokens and their places. Format 1 included the labels."""
        arrays = [self[name] for name in ("start", "length", "opening", "shared", "part")]
        if labels is not None:
            arrays.append(labels)
        arrays += [self["fingerprint"], self["token_ids"]]
        return digest([hashlib.blake2b(array.tobytes()).hexdigest() for array in arrays])

    def counts(self, chunk_tokens: int) -> dict[str, int]:
        """The fields of a `Source` that follow from its table."""
        first_chunk = self["start"].min() // chunk_tokens
        end_chunk = math.ceil((self["start"] + self["length"]).max() / chunk_tokens)
        return {
            "tokens": int(self["length"].sum()),
            "truncated": int(self["truncated"].sum()),
            "parts": len(np.unique(self["part"])),
            "chunks": int(end_chunk - first_chunk),
        }

    def dump(self, source: Source, number: int) -> dict[str, bytes]:
        files = {f"rows/{number}/zarr.json": GROUP}
        for name, dimensions in (ARRAYS if source.conversations else FORMAT_1_ARRAYS).items():
            files |= dump_array(f"rows/{number}/{name}", self[name], *dimensions)
        return files


def _work_out(name: str, table: RowTable, source: Source, max_tokens: int | None) -> np.ndarray:
    """An array that a table of format 1 lacks."""
    if name == "has_reply":
        return table["roles"][table.ends - 1] == ASSISTANT
    if name == "reply_cut":
        return np.zeros(len(table), bool)
    if name == "prompt_fingerprint":
        return np.array([prompt_fingerprint(table.tokens(row)) for row in range(len(table))], np.int64)
    if name == "truncated":
        # Only their count was kept, so every row that reaches a limit is taken for one.
        whole = table["opening"] + table["length"]
        at_limit = (table["length"] == max_tokens) | (whole == whole.max())
        return at_limit & (source.truncated > 0)
    raise UserError(f"The rows of {source.name} were stored in format 1, which has no array '{name}'.")
