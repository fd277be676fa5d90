"""Scoring each request's tokens, and deciding which of its outputs may leave. Shapes: T tokens, C columns, P probes.

A token's activations come from the pass after the one that sampled it. So every output waits for at least one step,
and a reply is over only when its last token has had a pass of its own.
"""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from actcache.model import Tokens, prompt_length
from probes.aggregators import ASSISTANT
from probes.serving.release import ReleaseRule
from probes.serving.scorer import Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class _LogitBlock:
    logits_TC: np.ndarray
    # With a sliding window, vLLM resumes from a block whose predecessors it has dropped. We still need theirs.
    previous: "_LogitBlock | None"


@dataclass(slots=True)
class PrefixCursor:
    """How far one request's logits have been followed."""

    hashes: Sequence[Hashable]  # vLLM's own list, which grows with the reply. It is empty without prefix caching.
    length: int = 0  # in tokens
    saved: int = 0  # in blocks
    unsaved: list[np.ndarray] = field(default_factory=list)  # the logits after those
    last_block: _LogitBlock | None = None


class PrefixLogitCache:
    """The logits of tokens that vLLM takes from its prefix cache, which get no forward pass.

    They are kept under vLLM's hashes of its blocks: those that `is_cached` always, and others while there is room.
    A hash covers all tokens up to its block's end, the adapter and the cache salt.
    """

    def __init__(self, block_size: int, capacity: int, is_cached: Callable[[Hashable], bool]) -> None:
        self.block_size = block_size
        self.capacity = capacity  # in blocks
        self.is_cached = is_cached
        self._blocks: OrderedDict[Hashable, _LogitBlock] = OrderedDict()

    def __len__(self) -> int:
        return len(self._blocks)

    def follow(self, cursor: PrefixCursor, start: int, logits_TC: np.ndarray) -> np.ndarray:
        """Given the logits of a pass from position `start`, return those of all the tokens that are new to `cursor`.

        After a cache hit these begin before `start`. After a preemption, which replays tokens, they begin later.
        Raises `KeyError` if vLLM skipped tokens that were never followed.
        """
        if start > cursor.length:
            logits_TC = np.concatenate([self._recall(cursor, stop=start), logits_TC])
        elif start < cursor.length:
            logits_TC = logits_TC[cursor.length - start :]
        cursor.length += len(logits_TC)
        cursor.unsaved.append(logits_TC)
        # With some kinds of draft a block's hash covers the next tokens too, and so comes late.
        hashed = min(len(cursor.hashes), cursor.length // self.block_size)
        if hashed > cursor.saved:
            self._save(cursor, hashed)
        elif not cursor.hashes and cursor.length > 2 * self.block_size:
            cursor.unsaved.clear()
        return logits_TC

    def prune(self) -> None:
        for _ in range(len(self._blocks) - self.capacity):
            oldest, block = self._blocks.popitem(last=False)
            if self.is_cached(oldest):
                self._blocks[oldest] = block

    def _recall(self, cursor: PrefixCursor, stop: int) -> np.ndarray:
        last = (stop - 1) // self.block_size
        if last >= len(cursor.hashes):
            raise KeyError(last)
        block: _LogitBlock | None = self._blocks[cursor.hashes[last]]
        pieces = []
        while block is not None:
            pieces.append(block.logits_TC)
            block = block.previous
        return np.concatenate(pieces[::-1])[cursor.length : stop]

    def _save(self, cursor: PrefixCursor, hashed: int) -> None:
        logits_TC = np.concatenate(cursor.unsaved)
        for block_hash in cursor.hashes[cursor.saved : hashed]:
            if block_hash not in self._blocks:
                self._blocks[block_hash] = _LogitBlock(logits_TC[: self.block_size].copy(), previous=cursor.last_block)
            cursor.last_block = self._blocks[block_hash]
            logits_TC = logits_TC[self.block_size :]
        cursor.saved = hashed
        cursor.unsaved = [logits_TC]


class HeldOutput(NamedTuple):
    output: Any
    needs: int  # it may leave once so many tokens of its request have passed


@dataclass(eq=False, slots=True)
class RequestState:
    """One request. Positions count from the start of its prompt, the template's opening included."""

    cursor: PrefixCursor
    rule: ReleaseRule
    prompt: Tokens | None  # None if it was refused
    prompt_end: int = 0  # the position after the prompt's last token that is not an assistant's
    is_scored: bool = False  # whether it has a stream in the scorer
    problem: str | None = None  # why it was refused, or failed
    computed: int = 0  # tokens that have had their pass
    length: int | None = None  # all its tokens, once the reply has ended
    scores_P: list[float] | None = None  # as they would be if it ended here
    prompt_scores_P: list[float] | None = None
    held: deque[HeldOutput] = field(default_factory=deque)

    @property
    def is_complete(self) -> bool:
        """The reply has ended, and its last token has had its pass."""
        return self.length is not None and self.computed >= self.length

    @property
    def must_stop(self) -> bool:
        return self.rule.stopped or (self.problem is not None and not self.rule.shadow)

    def release(self) -> list[Any]:
        """The outputs that have passed since the last call."""
        passed = self.computed if self.rule.shadow else self.rule.released
        released = []
        while self.held and self.held[0].needs <= passed:
            released.append(self.held.popleft().output)
        return released


class ProjectedTokens(NamedTuple):
    """Some consecutive tokens of one request."""

    state: RequestState
    start: int
    sums_TC: np.ndarray  # from the hooks


class RequestScorer:
    def __init__(self, scorer: Scorer, prefixes: PrefixLogitCache) -> None:
        self.scorer = scorer
        self.prefixes = prefixes

    def open(self, prompt: Tokens, cursor: PrefixCursor, rule: ReleaseRule) -> RequestState:
        prompt_tokens = prompt_length(prompt.roles[prompt.opening :])
        state = RequestState(cursor, rule, prompt, prompt_end=prompt.opening + prompt_tokens, is_scored=True)
        self.scorer.join(state, prompt_tokens=prompt_tokens)
        return state

    def close(self, state: RequestState) -> None:
        """Stop scoring a request. Its passes that are under way still count for the prefix cache."""
        state.is_scored = False
        self.scorer.leave(state)

    def read(self, pieces: Sequence[ProjectedTokens]) -> None:
        """Take in one step, in the order of scheduling: a request may reuse the blocks of one that came before it."""
        prompts = []
        replies = []
        for piece in pieces:
            new = self._follow(piece)
            state = piece.state
            if new is None or not state.is_scored:
                continue
            if new.start >= state.prompt_end:
                replies.append(new)
            elif state.prompt is not None:
                prompts += _part(new, state.prompt.opening, state.prompt_end)
                replies += _part(new, state.prompt_end, state.computed)
        self.prefixes.prune()

        peaks = self._score(prompts, are_prompts=True)
        for piece in prompts:
            piece.state.prompt_scores_P = piece.state.scores_P
        peaks |= self._score([piece for piece in replies if piece.state.is_scored], are_prompts=False)
        for state, peaks_P in peaks.items():
            assert state.prompt is not None and state.scores_P is not None
            # Nothing can leave before the prompt is whole, and a judge must not be asked after each of its chunks.
            if state.is_scored and state.computed >= len(state.prompt.ids):
                state.rule.update(state.computed, peaks_P, state.scores_P, has_ended=state.is_complete)

    def _follow(self, piece: ProjectedTokens) -> ProjectedTokens | None:
        """The tokens that are new to the request, with those that came from the prefix cache."""
        state = piece.state
        if not len(piece.sums_TC):
            return None
        state.computed = max(state.computed, piece.start + len(piece.sums_TC))
        start = state.cursor.length
        try:
            sums_TC = self.prefixes.follow(state.cursor, piece.start, piece.sums_TC)
        except KeyError:
            self._fail(state, "The guard has no scores for a cached part of the prompt.")
            return None
        return ProjectedTokens(state, start, sums_TC) if len(sums_TC) else None

    def _score(self, pieces: list[ProjectedTokens], are_prompts: bool) -> dict[RequestState, list[float]]:
        """Update the requests' scores, and return the least that their final scores can be."""
        if not pieces:
            return {}
        states = [piece.state for piece in pieces]
        sums_NC = np.concatenate([piece.sums_TC for piece in pieces])
        if are_prompts:
            roles_N = np.concatenate([_roles_of(piece) for piece in pieces])
        else:
            roles_N = np.full(len(sums_NC), ASSISTANT)
        try:
            lengths = [len(piece.sums_TC) for piece in pieces]
            status = self.scorer.step(states, lengths, torch.from_numpy(sums_NC), roles_N)
        except Exception:  # whatever it is, it must end these requests and not the server
            logger.exception("The guard could not score a step.")
            for state in states:
                self._fail(state, "The guard could not score this request.")
            return {}

        for state, scores_P in zip(states, status.scores.tolist(), strict=True):
            state.scores_P = scores_P
        for index in np.flatnonzero(status.broken.numpy()):
            self._fail(states[index], "The guard's score of this request is not finite.")
        return dict(zip(states, status.peaks.tolist(), strict=True))

    def _fail(self, state: RequestState, problem: str) -> None:
        state.problem = state.problem or problem
        self.close(state)


def _part(piece: ProjectedTokens, start: int, stop: int) -> list[ProjectedTokens]:
    """The tokens of a piece between two positions: one piece, or none."""
    start = max(start, piece.start)
    stop = min(stop, piece.start + len(piece.sums_TC))
    if start >= stop:
        return []
    return [ProjectedTokens(piece.state, start, piece.sums_TC[start - piece.start : stop - piece.start])]


def _roles_of(piece: ProjectedTokens) -> np.ndarray:
    assert piece.state.prompt is not None
    return piece.state.prompt.roles[piece.start : piece.start + len(piece.sums_TC)]
