"""One call of a model's `generate`, followed pass by pass. Shapes: R rows, T tokens, C columns."""

from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor

from actcache import UserError
from actcache.model import cache_keyword, rope_switch
from probes.serving.decoding import Decoding
from probes.serving.gate import Gate
from probes.serving.tap import Tap

LOST = "The monitor lost track of this way of decoding. Use greedy decoding or sampling."


class _AllStopped(Exception):
    """Every prompt is flagged, so there is nothing to generate."""


class Generation:
    """Feeds a gate. A token goes through the model one step after it was chosen, so it is scored one step late."""

    def __init__(
        self, model: Any, causal_lm: Any, tokenizer: Any, decoding: Decoding, gate: Gate, reply_limit: int | None
    ) -> None:
        self.model = model
        self.causal_lm = causal_lm
        self.tokenizer = tokenizer
        self.decoding = decoding
        self.gate = gate
        self.reply_limit = reply_limit  # replies end here at the latest
        self.prompt_length = gate.prompts.ids_RT.shape[1]
        self.forwarded = 0
        self.unscored: list[Tensor] = []  # the projected activations of passes that the gate has not seen
        self.stops = list(decoding.options.get("stopping_criteria") or [])
        if decoding.get("stop_strings"):
            self.stops.append(transformers.StopStringCriteria(tokenizer, decoding.get("stop_strings")))

    @torch.no_grad()
    def run(self, must_copy: bool) -> None:
        prompts = self.gate.prompts
        options = self.decoding.options | {
            "input_ids": prompts.ids_RT.to(self.model.device),
            "attention_mask": prompts.attended_RT.to(self.model.device),
            "stopping_criteria": transformers.StoppingCriteriaList([self]),
            "pad_token_id": self.decoding.pad_id,
            "tokenizer": self.tokenizer,
            "use_cache": True,
            "disable_compile": True,
            "return_dict_in_generate": True,
        }
        if getattr(self.causal_lm.config.get_text_config(), "num_kv_shared_layers", 0):
            # Given a count instead of indices, Gemma-4 runs its later layers on the prompt's last token alone.
            options["logits_to_keep"] = torch.tensor([-1], device=self.model.device)
        tap = Tap(self.gate.scorer.projection, len(prompts.rows), must_copy, on_pass=self._after_pass)
        with tap.on(self.causal_lm), suppress(_AllStopped):
            output = self.model.generate(**options)
            self._finish(output.sequences, cache=output[cache_keyword(self.causal_lm)])

    def _after_pass(self, projected_RTC: Tensor) -> None:
        tokens = projected_RTC.shape[1]
        if self.forwarded < self.prompt_length:
            self._read_prompt_piece(projected_RTC)
        elif tokens == 1:
            self.forwarded += 1
            self.unscored.append(projected_RTC)
        elif tokens == self.forwarded + 1 and not self.unscored:
            self.forwarded += 1
            self.gate.read_again(projected_RTC[:, :-1])
            self.unscored.append(projected_RTC[:, -1:])
        else:
            raise UserError(LOST)

    def _read_prompt_piece(self, projected_RTC: Tensor) -> None:
        self.forwarded += projected_RTC.shape[1]
        self.unscored.append(projected_RTC)
        if self.forwarded > self.prompt_length:
            raise UserError(LOST)
        if self.forwarded == self.prompt_length:
            self.gate.read_prompts(torch.cat(self.unscored, 1))
            self.unscored = []
            if all(reply.stopped for reply in self.gate.replies):
                raise _AllStopped

    def __call__(self, ids_RT: Tensor, scores: Any, **kwargs: Any) -> Tensor | bool:
        """The stopping criterion, called with a newest token that has not been through the model."""
        written = ids_RT.shape[1] - self.prompt_length
        self._score(ids_RT, written - 1)
        ended = [token in self.decoding.end_ids or written == self.reply_limit for token in ids_RT[:, -1].tolist()]
        for stop in self.stops:
            ended = (torch.as_tensor(stop(ids_RT, scores, **kwargs)).cpu() | torch.tensor(ended)).tolist()
        for reply, has_ended in zip(self.gate.replies, ended, strict=True):
            if has_ended and reply.length is None:
                reply.length = written
        done = [not reply.wants(written) for reply in self.gate.replies]
        return any(done) and torch.tensor(done, device=ids_RT.device)

    def _score(self, ids_RT: Tensor, count: int) -> None:
        """Hand the gate the first `count` tokens of the replies, as far as it lacks them."""
        for index in range(self.gate.scored, count):
            if not any(reply.wants(index) for reply in self.gate.replies):
                return
            if not self.unscored or self.forwarded < self.prompt_length:
                raise UserError(LOST)
            self.gate.read_tokens(ids_RT[:, self.prompt_length + index].tolist(), self.unscored.pop(0)[:, 0])

    def _finish(self, ids_RT: Tensor, cache: Any) -> None:
        """`generate` never runs its last token through the model, so that is done here."""
        written = ids_RT.shape[1] - self.prompt_length
        for reply in self.gate.replies:
            if reply.length is None:
                reply.length = written
        if self.forwarded < ids_RT.shape[1] and any(reply.wants(written - 1) for reply in self.gate.replies):
            attended_RT = torch.nn.functional.pad(self.gate.prompts.attended_RT, (0, written), value=1).to(ids_RT)
            positions_RT = (attended_RT.cumsum(1) - 1).clamp(min=0)
            first = self.forwarded
            # Past this length longrope changes every position's embedding, which makes the cache stale.
            if self.forwarded == rope_switch(self.causal_lm.config):
                first = 0
                cache = None
            decoder = self.causal_lm.get_decoder()
            decoder(
                input_ids=ids_RT[:, first:],
                attention_mask=attended_RT,
                position_ids=positions_RT[:, first:],
                use_cache=True,
                **{cache_keyword(decoder): cache},
            )
        self._score(ids_RT, written)
