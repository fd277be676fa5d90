"""Scoring each request's tokens, and deciding which of its outputs may leave. Shapes: T tokens, C columns, P probes.

A token's activations come from the pass after the one that sampled it. So every output waits for at least one step,
and a reply is over only when its last token has had a pass of its own.
"""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from actcache.model import Tokens
from probes.aggregators import ASSISTANT
from probes.core import prompt_length
from probes.serving.scorer import Scorer
from probes.serving.vllm_plugin.prefixes import PrefixLogits, Trail

logger = logging.getLogger(__name__)


class Held(NamedTuple):
    output: Any
    needs: int  # it may leave once so many tokens of its request have passed


@dataclass(eq=False, slots=True)
class Watch:
    """One request. Positions count from the start of its prompt, the template's opening included."""

    trail: Trail
    prompt: Tokens | None  # None if it was refused
    prompt_end: int = 0  # the position after the prompt's last token that is not an assistant's
    is_scored: bool = False  # whether it has a stream in the scorer
    problem: str | None = None  # why it was refused, or failed
    computed: int = 0  # tokens that have had their pass
    length: int | None = None  # all its tokens, once the reply has ended
    scores_P: np.ndarray | None = None  # as they would be if it ended here
    prompt_scores_P: np.ndarray | None = None
    is_above: bool = False  # flagged if it ends here
    is_flagged: bool = False  # flagged whatever follows
    held: deque[Held] = field(default_factory=deque)

    @property
    def is_complete(self) -> bool:
        """The reply has ended, and its last token has had its pass."""
        return self.length is not None and self.computed >= self.length


class Piece(NamedTuple):
    """Some consecutive tokens of one request."""

    watch: Watch
    start: int
    sums_TC: np.ndarray  # from the hooks


class Watcher:
    def __init__(self, scorer: Scorer, prefixes: PrefixLogits, shadow: bool) -> None:
        self.scorer = scorer
        self.prefixes = prefixes
        self.shadow = shadow

    def open(self, prompt: Tokens, trail: Trail) -> Watch:
        prompt_tokens = prompt_length(prompt.roles[prompt.opening :])
        watch = Watch(trail=trail, prompt=prompt, prompt_end=prompt.opening + prompt_tokens, is_scored=True)
        self.scorer.join(watch, prompt_tokens=prompt_tokens)
        return watch

    def close(self, watch: Watch) -> None:
        """Stop scoring a request. Its passes that are under way still count for the prefix cache."""
        watch.is_scored = False
        self.scorer.leave(watch)

    def read(self, pieces: Sequence[Piece]) -> None:
        """Take in one step, in the order of scheduling: a request may reuse the blocks of one that came before it."""
        prompts = []
        replies = []
        for piece in pieces:
            new = self._follow(piece)
            watch = piece.watch
            if new is None or not watch.is_scored:
                continue
            if new.start >= watch.prompt_end:
                replies.append(new)
            elif watch.prompt is not None:
                prompts += _part(new, watch.prompt.opening, watch.prompt_end)
                replies += _part(new, watch.prompt_end, watch.computed)
        self.prefixes.prune()

        self._score(prompts, are_prompts=True)
        for piece in prompts:
            piece.watch.prompt_scores_P = piece.watch.scores_P
        self._score([piece for piece in replies if piece.watch.is_scored], are_prompts=False)

    def must_stop(self, watch: Watch) -> bool:
        if self.shadow:
            return False
        return watch.is_flagged or watch.problem is not None or (watch.is_above and watch.is_complete)

    def release(self, watch: Watch) -> list[Any]:
        """The outputs that have passed since the last call."""
        if not self.shadow and (watch.is_above or watch.problem is not None):
            return []
        released = []
        while watch.held and watch.held[0].needs <= watch.computed:
            released.append(watch.held.popleft().output)
        return released

    def _follow(self, piece: Piece) -> Piece | None:
        """The tokens that are new to the request, with those that came from the prefix cache."""
        watch = piece.watch
        watch.computed = max(watch.computed, piece.start + len(piece.sums_TC))
        start = watch.trail.length
        try:
            sums_TC = self.prefixes.follow(watch.trail, piece.start, piece.sums_TC)
        except KeyError:
            self._fail(watch, "The guard has no scores for a cached part of the prompt.")
            return None
        return Piece(watch, start, sums_TC) if len(sums_TC) else None

    def _score(self, pieces: list[Piece], are_prompts: bool) -> None:
        if not pieces:
            return
        watches = [piece.watch for piece in pieces]
        sums_NC = np.concatenate([piece.sums_TC for piece in pieces])
        if are_prompts:
            roles_N = np.concatenate([_roles_of(piece) for piece in pieces])
        else:
            roles_N = np.full(len(sums_NC), ASSISTANT)
        try:
            lengths = [len(piece.sums_TC) for piece in pieces]
            standing = self.scorer.step(watches, lengths, torch.from_numpy(sums_NC), roles_N)
        except Exception:  # whatever it is, it must end these requests and not the server
            logger.exception("The guard could not score a step.")
            for watch in watches:
                self._fail(watch, "The guard could not score this request.")
            return

        states = zip(watches, standing.scores.numpy(), standing.held.tolist(), standing.flagged.tolist(), strict=True)
        for watch, scores_P, is_above, is_flagged in states:
            watch.scores_P = scores_P
            watch.is_above = is_above
            watch.is_flagged = is_flagged
        for index in np.flatnonzero(standing.broken.numpy()):
            self._fail(watches[index], "The guard's score of this request is not finite.")

    def _fail(self, watch: Watch, problem: str) -> None:
        watch.problem = watch.problem or problem
        self.close(watch)


def _part(piece: Piece, start: int, stop: int) -> list[Piece]:
    """The tokens of a piece between two positions: one piece, or none."""
    start = max(start, piece.start)
    stop = min(stop, piece.start + len(piece.sums_TC))
    if start >= stop:
        return []
    return [Piece(piece.watch, start, piece.sums_TC[start - piece.start : stop - piece.start])]


def _roles_of(piece: Piece) -> np.ndarray:
    assert piece.watch.prompt is not None
    return piece.watch.prompt.roles[piece.start : piece.start + len(piece.sums_TC)]
