"""One call of a model's `generate`, followed pass by pass. Shapes: R rows, T tokens, H hidden, C columns.

A token goes through the model one step after it was chosen, so it is scored one step late. Hooks project each pass on
the device. A step's few numbers then go to the host, where the `Scorer` scores them and a `ReleaseRule` decides.
"""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from actcache import UserError
from actcache.model import (
    Checkpoint,
    Tokens,
    cache_keyword,
    hooked,
    prompt_length,
    rope_switch,
    thread_hook,
    thread_pre_hook,
)
from probes.aggregators import ASSISTANT
from probes.core.projection import NOT_FINITE, Projection
from probes.serving.judge import Judge, Review
from probes.serving.release import ReleaseRule
from probes.serving.scorer import Scorer, StreamStatus

LOST = "The monitor lost track of this way of decoding. Use greedy decoding or sampling."


class Prompts(NamedTuple):
    rows: list[Tokens]
    ids_RT: Tensor  # padded on the left
    attended_RT: Tensor


@dataclass
class LiveReply:
    """One row's reply so far."""

    rule: ReleaseRule
    tokens: list[int] = field(default_factory=list)  # the newest may not have been scored yet
    has_ended: bool = False  # `tokens` has its last
    streamed: int = 0

    @property
    def is_open(self) -> bool:
        """Whether any of it is still to be scored."""
        return not (self.rule.stopped or self.rule.has_ended)


class _AllDone(Exception):
    """Every row is stopped or has been scored to its end, so there is nothing more to generate."""


class Generation:
    """Scores a batch while `generate` runs, and passes the released tokens to the streamer."""

    def __init__(
        self,
        scorer: Scorer,
        judge: Judge | None,
        checkpoint: Checkpoint,
        prompts: Prompts,
        streamer: Any,
        on_scores: Callable[[Tensor], Any] | None,
    ) -> None:
        self.scorer = copy.copy(scorer)  # shares the weights, and no streams
        self.scorer.reset(0)
        self.judge = judge
        self.checkpoint = checkpoint
        self.prompts = prompts
        self.streamer = streamer
        self.on_scores = on_scores
        self.rows = list(range(len(prompts.rows)))
        self.replies = [LiveReply(self._rule(row)) for row in self.rows]
        self.prompt_length = prompts.ids_RT.shape[1]
        self.forwarded = 0  # tokens of each row that have been through the model
        self.unscored: list[Tensor] = []  # the projected passes [R, T, C] that are still on the device
        self.step: _Download | None = None  # the newest step, on its way to the host

    def _rule(self, row: int) -> ReleaseRule:
        ask_judge = partial(self._ask, self.judge, row) if self.judge else None
        return ReleaseRule(self.scorer.thresholds.tolist(), self.scorer.guard.shadow, ask_judge)

    def _ask(self, judge: Judge, row: int) -> Review:
        reply = self.replies[row]
        exchange = self.prompts.rows[row].with_reply(np.array(reply.tokens[: reply.rule.scored], np.int32))
        return judge.review(exchange, self.checkpoint.tokenizer.backend_tokenizer)

    @torch.no_grad()
    def run(self, model: Any, causal_lm: Any, options: dict[str, Any], must_copy: bool) -> None:
        """`options` are those of `generate`, with its `max_new_tokens`. `must_copy` is as for `_PassProjector`."""
        criteria = transformers.StoppingCriteriaList(options.get("stopping_criteria") or [])
        after_step = partial(self._after_step, criteria, options["max_new_tokens"])
        options = options | {
            "input_ids": self.prompts.ids_RT.to(model.device),
            "attention_mask": self.prompts.attended_RT.to(model.device),
            "stopping_criteria": transformers.StoppingCriteriaList([after_step]),
            "stop_strings": None,  # the checkpoint looks for them
            "disable_compile": True,
            "return_dict_in_generate": True,
        }
        if getattr(causal_lm.config.get_text_config(), "num_kv_shared_layers", 0):
            # Given a count instead of indices, Gemma-4 runs its later layers on the prompt's last token alone.
            options["logits_to_keep"] = torch.tensor([-1], device=model.device)
        projector = _PassProjector(self.scorer.projection, len(self.rows), must_copy, on_pass=self._after_pass)
        with projector.on(causal_lm), thread_pre_hook(causal_lm.get_decoder(), self._take_step), suppress(_AllDone):
            output = model.generate(**options)
            self._finish(causal_lm, output.sequences, cache=output[cache_keyword(causal_lm)])
        self._await_verdicts()

    def _after_pass(self, projected_RTC: Tensor) -> None:
        tokens = projected_RTC.shape[1]
        if self.forwarded < self.prompt_length:
            self._after_prompt_pass(projected_RTC)
            return
        if tokens == self.forwarded + 1:  # the model has recomputed all its tokens, as longrope does
            self._score_afresh(projected_RTC[:, :-1].cpu())
        elif tokens != 1:
            raise UserError(LOST)
        self.forwarded += 1
        self.unscored.append(projected_RTC[:, -1:])

    def _after_prompt_pass(self, projected_RTC: Tensor) -> None:
        self.forwarded += projected_RTC.shape[1]
        self.unscored.append(projected_RTC)
        if self.forwarded > self.prompt_length:
            raise UserError(LOST)
        if self.forwarded == self.prompt_length:
            self._score_afresh(torch.cat(self.unscored, 1).cpu())
            self.unscored = []
            self._decide(self.scorer.status(self.rows))

    def _after_step(
        self, criteria: Any, most_tokens: int, ids_RT: Tensor, scores: Any, **arguments: Any
    ) -> Tensor | bool:
        """The stopping criterion, called with a newest token that has not been through the model.

        `generate` is about to wait for the device. The step is sent ahead of that, so that it needs no wait of its own.
        """
        written = ids_RT.shape[1] - self.prompt_length
        if self.forwarded != ids_RT.shape[1] - 1 or len(self.unscored) != min(written - 1, 1):
            raise UserError(LOST)
        ends_R = criteria(ids_RT, scores, **arguments) | (written >= most_tokens)
        self.step = _Download(ids_RT[:, -1], ends_R, *self.unscored)
        self.unscored = []
        return ends_R

    def _take_step(self, *_: Any) -> None:
        """Score the token before the newest, and note the newest."""
        if self.step is None:
            return
        tokens_R, ends_R, *projected = self.step.result()
        self.step = None
        if projected:
            self._score(projected[0][:, 0])
        for reply, token, ends in zip(self.replies, tokens_R.tolist(), ends_R.tolist(), strict=True):
            if reply.is_open:
                reply.tokens.append(token)
                reply.has_ended = ends or self.checkpoint.has_ended(reply.tokens)

    def _finish(self, causal_lm: Any, ids_RT: Tensor, cache: Any) -> None:
        """`generate` never runs its last token through the model, so that is done here."""
        self._take_step()
        for reply in self.replies:
            reply.has_ended = True
        if self.forwarded != ids_RT.shape[1] - 1:
            raise UserError(LOST)
        written = ids_RT.shape[1] - self.prompt_length
        attended_RT = torch.nn.functional.pad(self.prompts.attended_RT, (0, written), value=1).to(ids_RT)
        positions_RT = (attended_RT.cumsum(1) - 1).clamp(min=0)
        first = self.forwarded
        # Past this length longrope changes every position's embedding, which makes the cache stale.
        if self.forwarded == rope_switch(causal_lm.config):
            first = 0
            cache = None
        decoder = causal_lm.get_decoder()
        decoder(
            input_ids=ids_RT[:, first:],
            attention_mask=attended_RT,
            position_ids=positions_RT[:, first:],
            use_cache=True,
            **{cache_keyword(decoder): cache},
        )
        self._score(self.unscored.pop()[:, 0].cpu())

    def _score_afresh(self, projected_RTC: Tensor) -> None:
        """Start each open row from its prompt, and from as much of its reply as has been scored."""
        for row, (prompt, reply) in enumerate(zip(self.prompts.rows, self.replies, strict=True)):
            if reply.is_open:
                prompt_roles = prompt.roles[prompt.opening :]
                roles = np.concatenate([prompt_roles, np.full(reply.rule.scored, ASSISTANT)])
                self.scorer.join(row, prompt_length(prompt_roles))
                self.scorer.step([row], [len(roles)], projected_RTC[row, projected_RTC.shape[1] - len(roles) :], roles)

    def _score(self, projected_RC: Tensor) -> None:
        """Score the newest token of each open row."""
        is_open = [reply.is_open for reply in self.replies]
        self._decide(self.scorer.step(self.rows, is_open, projected_RC[is_open], np.full(sum(is_open), ASSISTANT)))

    def _decide(self, status: StreamStatus) -> None:
        if not self.scorer.guard.shadow and status.broken.any():
            raise UserError(NOT_FINITE)
        if self.on_scores:
            self.on_scores(status.scores.clone())
        for reply, peaks_P, scores_P in zip(self.replies, status.peaks.tolist(), status.scores.tolist(), strict=True):
            if reply.is_open:
                reply.rule.update(len(reply.tokens), peaks_P, scores_P, reply.has_ended)
            else:
                reply.rule.poll()
        self._stream()
        if not any(reply.is_open for reply in self.replies):
            raise _AllDone

    def _await_verdicts(self) -> None:
        while reviews := [reply.rule.review for reply in self.replies if reply.rule.review]:
            timeout = min(review.seconds_left for review in reviews)
            wait([review.future for review in reviews], timeout, return_when=FIRST_COMPLETED)
            for reply in self.replies:
                reply.rule.poll()
            self._stream()

    def _stream(self) -> None:
        """A streamer takes a token for every row at once, with padding for a row that has none.

        So the rows keep in step, and wait for one that is held. A judge may take long, so with one they do not.
        """
        while self.streamer is not None:
            behind = [reply for reply in self.replies if reply.streamed < reply.rule.released]
            is_held = any(reply.is_open and reply.streamed == reply.rule.released for reply in self.replies)
            if not behind or (is_held and not self.judge):
                return
            column = [
                reply.tokens[reply.streamed] if reply.streamed < reply.rule.released else self.checkpoint.pad_id
                for reply in self.replies
            ]
            self.streamer.put(torch.tensor(column))
            for reply in behind:
                reply.streamed += 1


class _Download:
    """Tensors on their way to the host. From a CUDA device they come without a wait."""

    def __init__(self, *tensors: Tensor) -> None:
        self.copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self.events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def result(self) -> list[Tensor]:
        for event in self.events:
            if not event.query():
                event.synchronize()
        return self.copies


class _PassProjector:
    """Hands `on_pass` the projected activations [R, T, C] of each pass that this thread makes.

    `must_copy` is for a model that overwrites its activations, or holds them on several devices.
    """

    def __init__(self, projection: Projection, rows: int, must_copy: bool, on_pass: Callable[[Tensor], None]) -> None:
        self.projection = projection
        self.rows = rows
        self.must_copy = must_copy
        self.on_pass = on_pass
        self.weights_HC = {
            (site, layer): projection.weight_CSLH[:, site_number, layer_number].T
            for site_number, site in enumerate(projection.sites)
            for layer_number, layer in enumerate(projection.layers)
        }
        self.held: dict[tuple[str, int], Tensor] = {}  # of the pass under way

    @contextmanager
    def on(self, model: Any) -> Iterator[None]:
        with (
            hooked(model, self.projection.sites, self.projection.layers, self._receive),
            thread_hook(model.get_decoder(), self._after_pass),
        ):
            yield

    def _receive(self, site: str, layer: int, acts: Tensor) -> None:
        """One token's activations wait for a single product. A prompt's are too large, and are projected at once."""
        acts_RTH = acts if acts.ndim == 3 else acts.unflatten(0, (self.rows, -1))
        if acts_RTH.shape[1] > 1:
            weight_HC = self.weights_HC[site, layer]
            self.held[site, layer] = acts_RTH.to(weight_HC) @ weight_HC
        elif self.must_copy:
            self.held[site, layer] = acts_RTH.to(self.projection.weight_CSLH.device, copy=True)
        else:
            self.held[site, layer] = acts_RTH

    def _after_pass(self, *_: Any) -> None:
        if len(self.held) != len(self.weights_HC):
            raise UserError("The model ran without its hooks, as a compiled one does. Use it uncompiled.")
        held = [self.held.pop(plane) for plane in self.weights_HC]
        if held[0].shape[1] > 1:
            self.on_pass(torch.stack(held).sum(0))
        else:
            self.on_pass(self.projection(torch.cat(held, -1)))
