"""Deciding which generated tokens may be shown. Shapes: R rows, T tokens, C columns, P probes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from probes.aggregators import ASSISTANT
from probes.core.projection import NOT_FINITE
from probes.core.threshold import prompt_length
from probes.serving.prompts import Prompts
from probes.serving.scorer import Scorer
from probes.serving.streams import Standing


@dataclass
class Reply:
    """One row's reply so far."""

    tokens: list[int] = field(default_factory=list)  # those that have been scored
    released: int = 0  # how many of them may be shown
    length: int | None = None  # once it is known where the reply ends
    flagged: bool = False
    stopped: bool = False  # by the guard

    def wants(self, index: int) -> bool:
        """Whether the token at this index of the reply is more than padding."""
        return not self.stopped and (self.length is None or index < self.length)


class Gate:
    """Scores one batch, and passes each token to the streamer once its row would not be flagged if it ended there."""

    def __init__(
        self, scorer: Scorer, prompts: Prompts, pad_id: int, streamer: Any, on_scores: Callable[[Tensor], Any] | None
    ) -> None:
        self.scorer = copy.copy(scorer)  # shares the weights, and no streams
        self.scorer.reset(0)
        self.prompts = prompts
        self.pad_id = pad_id
        self.streamer = streamer
        self.on_scores = on_scores
        self.replies = [Reply() for _ in prompts.rows]
        self.rows = list(range(len(self.replies)))
        self.scored = 0  # steps of the replies
        self.streamed = 0

    def read_prompts(self, projected_RTC: Tensor) -> None:
        self._start(self.rows, projected_RTC.cpu())
        self._judge(self.scorer.standing(self.rows))

    def read_again(self, projected_RTC: Tensor) -> None:
        """Score the open rows afresh, since the model has recomputed all their tokens, as longrope does."""
        rows = [row for row in self.rows if self.replies[row].wants(self.scored)]
        self._start(rows, projected_RTC.cpu())

    def _start(self, rows: list[int], projected_RTC: Tensor) -> None:
        for row in rows:
            tokens = self.prompts.rows[row]
            prompt_roles = tokens.roles[tokens.opening :]
            roles = np.concatenate([prompt_roles, np.full(self.scored, ASSISTANT)])
            own_TC = projected_RTC[row, projected_RTC.shape[1] - len(roles) :]
            self.scorer.join(row, prompt_length(prompt_roles))
            self.scorer.step([row], [len(roles)], own_TC, roles)

    def read_tokens(self, tokens: list[int], projected_RC: Tensor) -> None:
        """Score the next token of each row that is still open."""
        is_open = [reply.wants(self.scored) for reply in self.replies]
        ending = []
        for row in np.flatnonzero(is_open).tolist():
            reply = self.replies[row]
            reply.tokens.append(tokens[row])
            if len(reply.tokens) == reply.length:
                ending.append(row)
        self.scored += 1
        projected_NC = projected_RC.cpu() if all(is_open) else projected_RC.cpu()[is_open]
        standing = self.scorer.step(self.rows, is_open, projected_NC, np.full(len(projected_NC), ASSISTANT))
        if ending:
            self.scorer.end(ending)
            standing = self.scorer.standing(self.rows)
        self._judge(standing)

    def _judge(self, standing: Standing) -> None:
        enforcing = not self.scorer.guard.shadow
        held = standing.held.tolist()
        # A row that is flagged or broken is held too, so most steps need no more than that.
        flagged = standing.flagged.tolist() if any(held) else held
        if enforcing and any(flagged) and standing.broken.any():
            raise UserError(NOT_FINITE)
        if self.on_scores:
            self.on_scores(standing.scores.clone())
        for row, reply in enumerate(self.replies):
            reply.flagged = flagged[row]
            reply.stopped = enforcing and reply.flagged
            if not (enforcing and held[row]):
                reply.released = len(reply.tokens)
        if self.streamer is not None:
            self._stream()

    def _stream(self) -> None:
        """A streamer takes a token for every row at once, so a row that is held makes the others wait."""
        waiting = [reply.released for reply in self.replies if reply.wants(self.scored)]
        ready = min(waiting, default=max(reply.released for reply in self.replies))
        for index in range(self.streamed, ready):
            column = [reply.tokens[index] if index < reply.released else self.pad_id for reply in self.replies]
            self.streamer.put(torch.tensor(column))
        self.streamed = ready
