"""The logits of tokens that vLLM takes from its prefix cache. Shapes: T tokens, C columns.

Such tokens get no forward pass, so the hooks never see them again. Their logits are kept here, under the hashes that
vLLM gives its blocks of tokens. A hash covers all tokens up to its block's end, the adapter and the cache salt.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class _Block:
    logits_TC: np.ndarray
    # With a sliding window, vLLM resumes from a block whose predecessors it has dropped. We still need theirs.
    previous: "_Block | None"


@dataclass(slots=True)
class Trail:
    """How far one request's logits have been followed."""

    hashes: Sequence[Hashable]  # vLLM's own list, which grows with the reply. It is empty without prefix caching.
    length: int = 0  # in tokens
    unsaved: list[np.ndarray] = field(default_factory=list)  # the logits after the last full block
    last_block: _Block | None = None


class PrefixLogits:
    """Keeps the logits of every block that `is_cached` by vLLM, and of others while there is room."""

    def __init__(self, block_size: int, capacity: int, is_cached: Callable[[Hashable], bool]) -> None:
        self.block_size = block_size
        self.capacity = capacity  # in blocks
        self.is_cached = is_cached
        self._blocks: OrderedDict[Hashable, _Block] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def follow(self, trail: Trail, start: int, logits_TC: np.ndarray) -> np.ndarray:
        """Given the logits of a pass from position `start`, return those of all the tokens that are new to `trail`.

        After a cache hit these begin before `start`. After a preemption, which replays tokens, they begin later.
        Raises `KeyError` if vLLM skipped tokens that were never followed.
        """
        if start > trail.length:
            logits_TC = np.concatenate([self._recall(trail, stop=start), logits_TC])
        elif start < trail.length:
            logits_TC = logits_TC[trail.length - start :]
        blocks_before = trail.length // self.block_size
        trail.length += len(logits_TC)
        trail.unsaved.append(logits_TC)
        if trail.length // self.block_size > blocks_before:
            self._save(trail, first_block=blocks_before)
        return logits_TC

    def prune(self) -> None:
        for _ in range(len(self._blocks) - self.capacity):
            oldest, block = self._blocks.popitem(last=False)
            if self.is_cached(oldest):
                self._blocks[oldest] = block

    def _recall(self, trail: Trail, stop: int) -> np.ndarray:
        last = (stop - 1) // self.block_size
        if last >= len(trail.hashes):
            raise KeyError(last)
        block: _Block | None = self._blocks[trail.hashes[last]]
        pieces = []
        while block is not None:
            pieces.append(block.logits_TC)
            block = block.previous
        return np.concatenate(pieces[::-1])[trail.length : stop]

    def _save(self, trail: Trail, first_block: int) -> None:
        logits_TC = np.concatenate(trail.unsaved)
        for block_hash in trail.hashes[first_block : trail.length // self.block_size]:
            if block_hash not in self._blocks:
                self._blocks[block_hash] = _Block(logits_TC[: self.block_size].copy(), previous=trail.last_block)
            trail.last_block = self._blocks[block_hash]
            logits_TC = logits_TC[self.block_size :]
        trail.unsaved = [logits_TC] if trail.hashes else []
