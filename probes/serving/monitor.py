"""Guarding a transformers model while it generates. Shapes: R rows, T tokens, C columns."""

import copy
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from actcache import UserError
from actcache.model import (
    Renderer,
    cache_keyword,
    caps_attention,
    check_hooks,
    context_of,
    hooked,
    leaves_activations,
    load_tokenizer,
    weight_signature,
)
from actcache.settings import ModelSpec
from probes.core.probe import Probes
from probes.serving import prompts
from probes.serving.scorer import Scorer

# Settings under which a token can reach the output without one forward pass of its own, with their harmless values.
UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), (None, 1)),
    **dict.fromkeys(("penalty_alpha", "token_healing", "use_mtp"), (None, False)),
    **dict.fromkeys(("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "dola_layers"), (None,)),
    **dict.fromkeys(("custom_generate", "inputs_embeds", "past_key_values", "cache", "position_ids"), (None,)),
    "use_cache": (None, True),
    "cache_implementation": (None, "dynamic", "hybrid", "offloaded"),
}


@dataclass(frozen=True)
class Guarded:
    """What may be shown. The token that raised a flag is left out, with all after it."""

    sequences: Tensor  # [rows, prompt and reply], padded as `generate` pads
    texts: list[str]  # the replies
    flagged: list[bool]
    scores: Tensor  # [rows, probes], over all that was read, a flagged token included


class Monitor:
    """Calibrated streaming probes on a loaded model, which may have an adapter.

    `check_weights=False` accepts weights that differ from the probes' own, such as a quantised copy.
    """

    def __init__(self, model: Any, probes: Probes, tokenizer: Any = None, check_weights: bool = True) -> None:
        self.model, self.scorer = model, Scorer(probes, device=model.device)
        self.causal_lm = model.get_base_model() if hasattr(model, "get_base_model") else model
        config, probe = model.config.get_text_config(), self.scorer.probes[0]
        fits = config.hidden_size == probe.weight.shape[2] and config.num_hidden_layers > self.scorer.layers[-1]
        if not fits or (check_weights and weight_signature(self.causal_lm) != probe.signature):
            raise UserError(
                f"{probe.name} was trained on {probe.model.name}, and this is another model. "
                "Load that one; for a quantised or merged copy of it, pass check_weights=False."
            )
        if caps_attention(config) and config._attn_implementation == "sdpa":
            raise UserError("sdpa skips this model's soft-capping. Load it with attn_implementation='eager'.")
        self._check_mode()
        check_hooks(self.causal_lm)
        self.must_copy = not leaves_activations(self.causal_lm, self.scorer.sites, self.scorer.layers)
        self.tokenizer = tokenizer or load_tokenizer(ModelSpec(probe.model.name, probe.model.revision))
        self.renderer = Renderer(self.tokenizer)

    def _check_mode(self) -> None:
        if self.causal_lm.training or getattr(
            getattr(self.model, "active_peft_config", None), "is_prompt_learning", False
        ):
            raise UserError("The monitor needs a model in eval mode, with no prompt-tuning adapter. Call model.eval().")

    def generate(
        self,
        inputs: Any = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        streamer: Any = None,
        on_scores: Any = None,
        **options: Any,
    ) -> Guarded:
        """As `model.generate`, from ids or from messages. The streamer gets each token only once it has passed.

        `on_scores` gets the scores [rows, probes] after the prompt, and after each token before its release.
        """
        try:
            self._check_mode()
            setting = _Settings(self.causal_lm, options)
            ends = torch.tensor(setting("eos_token_id", []), dtype=torch.long).reshape(-1).tolist()
            candidates = setting("pad_token_id"), self.tokenizer.pad_token_id, *ends, 0
            pad_id = next(candidate for candidate in candidates if candidate is not None)
            if isinstance(given := inputs if input_ids is None else input_ids, Tensor):
                batch = prompts.from_ids(self.renderer, given, attention_mask, pad_id)
            else:
                batch = prompts.from_messages(self.renderer, given, pad_id)
            if (context := context_of(self.model.config.get_text_config())) and batch.ids_RT.shape[1] >= context:
                raise UserError(f"The prompt fills the model's context of {context:,} tokens. Shorten it.")
            stops = list(options.pop("stopping_criteria", None) or [])
            if strings := setting("stop_strings"):
                stops.append(transformers.StopStringCriteria(self.tokenizer, strings))
            watch = _Watch(self, batch, ends, pad_id, stops, streamer, on_scores)
            with torch.no_grad():
                watch.run(options | {"pad_token_id": pad_id, "tokenizer": self.tokenizer})
            return watch.result()
        finally:
            if streamer is not None:
                streamer.end()  # an error must not leave its reader waiting


class _Settings:
    """Looks a setting up as `generate` does, and refuses those that the monitor cannot follow."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.options, self.configs = options, [options.get("generation_config"), model.generation_config]
        for name, harmless in UNSUPPORTED.items():
            if isinstance(value := self(name), Tensor) or value not in harmless:
                raise UserError(
                    f"The monitor cannot follow generation with {name} set. Use greedy decoding or sampling."
                )
        if options.get("return_dict_in_generate"):
            raise UserError(
                "The monitor returns its own result, without unscored tokens. Leave out return_dict_in_generate."
            )

    def __call__(self, name: str, default: Any = None) -> Any:
        values = [self.options.get(name), *(getattr(config, name, None) for config in self.configs)]
        return next((value for value in values if value is not None), default)


class _AllFlagged(Exception):
    """Every prompt is flagged, so there is nothing to generate."""


class _Watch:
    """One call of `generate`. A token is scored a pass after it was chosen, so all is keyed by position."""

    def __init__(
        self,
        monitor: Monitor,
        batch: prompts.Prompts,
        ends: list[int],
        pad_id: int,
        stops: list,
        streamer: Any,
        on_scores: Any,
    ) -> None:
        self.monitor, self.batch, self.ends, self.pad_id = monitor, batch, ends, pad_id
        self.stops, self.streamer, self.on_scores = stops, streamer, on_scores
        self.rows, self.prompt_length = batch.ids_RT.shape
        self.scorer, self.thread = copy.copy(monitor.scorer), threading.get_ident()
        self.scorer.reset(self.rows)
        self.projection = projection = self.scorer.projection
        self.planes = {
            (site, layer): projection.weight_CSLH[:, s, n].T
            for s, site in enumerate(projection.sites)
            for n, layer in enumerate(projection.layers)
        }
        self.held: dict[tuple[str, int], Tensor] = {}  # of the pass under way
        self.forwarded, self.cache = 0, None
        self.projected: list[Tensor] = []  # forwarded, and not yet scored
        # Lists, since tensor operations on a few numbers would cost more than the scoring.
        self.replies: list[list[int]] = [[] for _ in range(self.rows)]
        self.flagged = [False] * self.rows
        self.lengths = [sys.maxsize] * self.rows  # where each row ends by itself

    def run(self, options: dict[str, Any]) -> None:
        model, decoder = self.monitor.model, self.monitor.causal_lm.get_decoder()
        ids_RT, attended_RT = self.batch.ids_RT.to(model.device), self.batch.attended_RT.to(model.device)
        if self.streamer is not None:
            self.streamer.put(self.batch.ids_RT)
        with (
            hooked(self.monitor.causal_lm, self.scorer.sites, self.scorer.layers, self._receive),
            decoder.register_forward_hook(self._after_pass, with_kwargs=True),
            suppress(_AllFlagged),
        ):
            options |= {"disable_compile": True, "return_dict_in_generate": False}
            criteria = transformers.StoppingCriteriaList([self])
            ids_RT = model.generate(input_ids=ids_RT, attention_mask=attended_RT, stopping_criteria=criteria, **options)
            if self.forwarded < ids_RT.shape[1] and any(self._open(ids_RT.shape[1] - 1)):
                # `generate` never runs its last token.
                attended_RT = torch.nn.functional.pad(attended_RT, (0, ids_RT.shape[1] - self.prompt_length), value=1)
                cache = {cache_keyword(decoder): self.cache}
                positions_R1 = attended_RT.sum(1, keepdim=True) - 1
                decoder(input_ids=ids_RT[:, -1:], attention_mask=attended_RT, position_ids=positions_R1, **cache)
            self._release(ids_RT, ids_RT.shape[1])

    def _receive(self, site: str, layer: int, acts: Tensor) -> None:
        """A decoding step's activations wait for one product. A prompt's are too large, and are projected at once."""
        if threading.get_ident() != self.thread:  # someone else's use of the same model
            return
        if self.forwarded < self.prompt_length:
            acts = acts.to(weight_HC := self.planes[site, layer]) @ weight_HC
        elif self.monitor.must_copy:
            acts = acts.to(self.projection.weight_CSLH.device, copy=True)
        self.held[site, layer] = acts

    def _after_pass(self, _decoder: Any, _args: Any, kwargs: dict[str, Any], _output: Any) -> None:
        if threading.get_ident() != self.thread:
            return
        if len(self.held) != len(self.planes):
            raise UserError("The model ran without its hooks, as a compiled one does. Use it uncompiled.")
        self.cache = kwargs.get("cache", kwargs.get("past_key_values"))
        held = [self.held.pop(plane) for plane in self.planes]
        if self.forwarded < self.prompt_length:
            self.projected.append(torch.stack(held).sum(0))
        else:
            self.projected.append(self.projection(torch.cat(held, -1)))
        self.forwarded += self.projected[-1].shape[1]
        if self.forwarded == self.prompt_length:
            self._score(torch.cat(self.projected, 1), self.batch.scored_RT, self.batch.roles_RT)
            self.projected = []
            if all(self.flagged):
                raise _AllFlagged

    def _score(self, projected_RTC: Tensor, mask_RT: Tensor | None, roles_RT: Tensor | None) -> None:
        self.scorer.advance(projected_RTC, mask_RT, roles_RT)
        self.flagged = [old or new for old, new in zip(self.flagged, self.scorer.flagged.tolist(), strict=True)]
        if self.on_scores:
            self.on_scores(self.scorer.scores)

    def _open(self, position: int) -> list[bool]:
        """The rows for which the token at this position is more than padding."""
        return [position < length and not flagged for length, flagged in zip(self.lengths, self.flagged, strict=True)]

    def _release(self, ids_RT: Tensor, stop: int) -> None:
        """Score each token before `stop`, and pass it on if it raises no flag."""
        for position in range(self.prompt_length + max(map(len, self.replies)), stop):
            if not any(is_open := self._open(position)):
                return
            if not self.projected or self.projected[0].shape[1] != 1 or self.forwarded < self.prompt_length:
                raise UserError("The monitor lost track of this way of decoding. Use greedy decoding or sampling.")
            roles_R1 = torch.full((self.rows, 1), prompts.ASSISTANT) if self.scorer.needs_roles else None
            self._score(self.projected.pop(0), None if all(is_open) else torch.tensor(is_open)[:, None], roles_R1)
            if any(passed := self._open(position)):
                tokens = [
                    token if good else self.pad_id
                    for token, good in zip(ids_RT[:, position].tolist(), passed, strict=True)
                ]
                for reply, token in compress(zip(self.replies, tokens, strict=True), passed):
                    reply.append(token)
                if self.streamer is not None:
                    self.streamer.put(torch.tensor(tokens))

    def __call__(self, ids_RT: Tensor, scores: Any, **kwargs: Any) -> Tensor | bool:
        """The stopping criterion, called with a newest token that has not been through the model."""
        length = ids_RT.shape[1]
        self._release(ids_RT, length - 1)
        ended = [token in self.ends for token in ids_RT[:, -1].tolist()]
        for stop in self.stops:
            ended = (torch.as_tensor(stop(ids_RT, scores, **kwargs)).cpu() | torch.tensor(ended)).tolist()
        self.lengths = [min(old, length) if end else old for old, end in zip(self.lengths, ended, strict=True)]
        done = [not is_open for is_open in self._open(length)]
        return any(done) and torch.tensor(done, device=ids_RT.device)

    def result(self) -> Guarded:
        replies = [torch.tensor(reply, dtype=torch.long) for reply in self.replies]
        sequences = torch.cat([self.batch.ids_RT, pad_sequence(replies, True, self.pad_id)], 1)
        texts = [self.monitor.tokenizer.decode(reply, skip_special_tokens=True) for reply in self.replies]
        return Guarded(sequences, texts, self.flagged, self.scorer.scores)
