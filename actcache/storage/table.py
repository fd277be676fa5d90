"""The tokens of one data file's rows, and where each row lies on the token axis."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from actcache.model.prefixes import families, running_order, shared_lengths
from actcache.model.tokens import ASSISTANT, NO_MESSAGE, Tokens, prompt_length
from actcache.storage import markers
from actcache.storage.arrays import GROUP, dump_array, load_chunks
from actcache.storage.files import Files
from actcache.storage.labels import Alignment
from actcache.storage.manifest import Manifest
from actcache.support.seals import digest

# A store may lack some of these, which are then worked out from the others.
ROW_ARRAYS = (
    *("start", "length", "opening", "shared", "part"),
    *("fingerprint", "prompt_fingerprint", "conversation"),
    *("truncated", "has_reply", "reply_cut", "written"),
)
TOKEN_ARRAYS = ("token_ids", "roles", "messages", "offsets")
FLAGS = ("truncated", "has_reply", "reply_cut")  # stored as 0 and 1
EXCHANGES_IN_A_PART = 16


class RenderedRow(NamedTuple):
    """All that a table holds of a row, but for its place."""

    tokens: Tokens
    conversation: int
    prompt_fingerprint: int
    has_reply: bool
    reply_cut: bool = False  # the model's reply reached its limit without ending
    written: int = 0  # the tokens at its end that the model wrote

    def with_reply(self, ids: Sequence[int], cut: bool) -> "RenderedRow":
        tokens = self.tokens.with_reply(np.array(ids, np.int32))
        return self._replace(tokens=tokens, has_reply=True, reply_cut=cut, written=len(ids))

    def truncated_to(self, length: int, keep_start: bool) -> "RenderedRow":
        tokens = self.tokens.cut(length, keep_start)
        written = max(0, self.written - (self.tokens.length - length)) if keep_start else min(self.written, length)
        return self._replace(tokens=tokens, has_reply=tokens.roles[-1] == ASSISTANT, written=written)


def prompt_fingerprint(tokens: Tokens) -> int:
    """A row has the same with or without its reply."""
    length = prompt_length(tokens.roles[tokens.opening :])
    return tokens.cut(length or tokens.length, keep_start=True).fingerprint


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
    """Arrays in the input's order, loaded on first use. `load` gives one in pieces, or None if the table lacks it."""

    def __init__(self, load: Callable[[str], Iterable[np.ndarray] | None], manifest: Manifest, number: int) -> None:
        self._load = load
        self._manifest = manifest
        self._number = number
        self._whole: dict[str, np.ndarray] = {}
        self._stored: dict[str, np.ndarray] = {}

    @staticmethod
    def build(rows: Sequence[RenderedRow], manifest: Manifest, number: int) -> "RowTable":
        """The table of the manifest's source with that number."""
        exchanges = [row.tokens for row in rows]
        arrays = _places(exchanges, manifest, number)
        arrays["shared"] = shared_lengths([tokens.ids for tokens in exchanges])
        for name in ("opening", "fingerprint", "truncated", *RenderedRow._fields[1:]):
            values = [getattr(each, name) for each in (rows if name in RenderedRow._fields else exchanges)]
            arrays[name] = np.array(values, np.int8 if name in FLAGS else np.int64)

        def load(name: str) -> Iterable[np.ndarray]:
            return [arrays[name]] if name in arrays else (_token_values(name, tokens) for tokens in exchanges)

        return RowTable(load, manifest, number)

    @staticmethod
    def read(files: Files, manifest: Manifest, number: int) -> "RowTable":
        marker = markers.rows_unit(manifest, number).marker(files)

        def load(name: str) -> Iterable[np.ndarray] | None:
            path = f"rows/{number}/{name}"
            if f"{path}/zarr.json" not in marker:
                return None
            return load_chunks(path, partial(markers.read_checked, files, marker=marker))

        return RowTable(load, manifest, number)

    def _pieces(self, name: str) -> Iterable[np.ndarray]:
        return self._load(name) or [self._work_out(name)]

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._whole:
            self._whole[name] = np.concatenate(list(self._pieces(name)))
        return self._whole[name]

    def __len__(self) -> int:
        return len(self["start"])

    @cached_property
    def ends(self) -> np.ndarray:
        """Where each row ends in the arrays that have a value for each token."""
        return np.cumsum(self["opening"] + self["length"])

    @cached_property
    def _stored_ends(self) -> np.ndarray:
        return np.cumsum(self["length"])

    def _without_openings(self, name: str) -> np.ndarray:
        """Openings can be most of an array, and are dropped as it is read."""
        if name not in self._stored:
            counts = np.stack([self["opening"], self["length"]], 1).ravel()
            is_stored = np.repeat(np.tile([False, True], len(self)), counts)
            kept = []
            for piece in self._pieces(name):
                kept.append(piece[is_stored[: len(piece)]])
                is_stored = is_stored[len(piece) :]
            self._stored[name] = np.concatenate(kept)
        return self._stored[name]

    def stored(self, name: str, row: int) -> np.ndarray:
        """The values of such an array for the row's stored tokens."""
        end = self._stored_ends[row]
        return self._without_openings(name)[end - self["length"][row] : end]

    def _last(self, name: str) -> np.ndarray:
        return self._without_openings(name)[self._stored_ends - 1]

    def has_own_reply(self) -> np.ndarray:
        if self._load("written") is None and self._manifest.sampling is not None:
            # Release 0.2 did not count the written tokens, but they belong to none of the row's messages.
            return (self._last("messages") == NO_MESSAGE) & (self["has_reply"] > 0)
        return self["written"] > 0

    def tokens(self, row: int) -> Tokens:
        """All that the model reads of the row."""
        opening = int(self["opening"][row])
        span = slice(self.ends[row] - self["length"][row] - opening, self.ends[row])
        return Tokens(ids=self["token_ids"][span], roles=self["roles"][span], opening=opening)

    def alignment(self, row: int) -> Alignment:
        return Alignment(messages=self.stored("messages", row), offsets=self.stored("offsets", row))

    def rendered(self, row: int) -> RenderedRow:
        """The row as `build` takes it."""
        tokens = self.tokens(row)
        tokens = tokens._replace(
            messages=_after_opening(self.stored("messages", row), tokens.opening, NO_MESSAGE),
            offsets=_after_opening(self.stored("offsets", row), tokens.opening, 0),
            truncated=bool(self["truncated"][row]),
        )
        return RenderedRow(tokens, *(self[name][row].item() for name in RenderedRow._fields[1:]))

    def members(self) -> dict[int, np.ndarray]:
        """The rows of each part, in their order on the token axis."""
        order = np.argsort(self["start"])
        parts, firsts = np.unique(self["part"][order], return_index=True)
        return dict(zip(parts.tolist(), np.split(order, firsts[1:]), strict=True))

    def digest(self) -> str:
        """Of the tokens and their places."""
        arrays = [self[name] for name in ("start", "length", "opening", "shared", "part", "fingerprint", "token_ids")]
        return digest([hashlib.blake2b(array.data).hexdigest() for array in arrays])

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

    def dump(self) -> dict[str, bytes]:
        folder = f"rows/{self._number}"
        files = {f"{folder}/zarr.json": GROUP}
        for name in ROW_ARRAYS:
            files |= dump_array(f"{folder}/{name}", self[name], "row")
        for name in TOKEN_ARRAYS:
            values = np.concatenate(list(self._pieces(name)))  # not kept, so that only one is in memory at a time
            files |= dump_array(f"{folder}/{name}", values, *("input_token", "bound")[: values.ndim])
        return files

    def _work_out(self, name: str) -> np.ndarray:
        """An array that an earlier release did not write."""
        if name == "has_reply":
            return self._last("roles") == ASSISTANT
        if name == "conversation":  # equal for equal rows, and never that of any text
            return self["fingerprint"]
        if name == "prompt_fingerprint":
            return np.array([prompt_fingerprint(self.tokens(row)) for row in range(len(self))], np.int64)
        if name == "truncated":
            # Only their count was kept, so every row that reaches a limit is taken for one.
            whole = self["opening"] + self["length"]
            at_limit = (self["length"] == self._manifest.contents.max_tokens) | (whole == whole.max())
            return at_limit & (self._manifest.sources[self._number].truncated > 0)
        if name == "messages":
            return np.full(self.ends[-1], NO_MESSAGE, np.int32)
        if name == "offsets":
            return np.zeros((self.ends[-1], 2), np.int32)
        return np.zeros(len(self), np.int64)  # `written` and `reply_cut`


def _token_values(name: str, tokens: Tokens) -> np.ndarray:
    """Nothing reads where an opening's tokens come from, and blanks compress to nothing."""
    if name == "token_ids":
        return tokens.ids
    if name == "roles":
        return tokens.roles
    blank = NO_MESSAGE if name == "messages" else 0
    return _after_opening(getattr(tokens, name)[tokens.opening :], tokens.opening, blank)


def _after_opening(values: np.ndarray, opening: int, blank: int) -> np.ndarray:
    return np.concatenate([np.full((opening, *values.shape[1:]), blank, values.dtype), values])
