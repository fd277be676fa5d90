"""Guarding a transformers model while it generates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from actcache import UserError
from actcache.model import Renderer, context_of, leaves_activations, load_tokenizer
from actcache.settings import ModelSpec
from actcache.support import log
from probes.core.probe import Probes
from probes.core.projection import Projection
from probes.serving.decoding import Decoding
from probes.serving.gate import Gate
from probes.serving.generation import Generation
from probes.serving.model_check import causal_lm_of, check_fit, check_mode, check_same_model, compare_adapters
from probes.serving.prompts import ChatOptions, Prompts, from_ids, from_messages
from probes.serving.scorer import Scorer


@dataclass(frozen=True)
class Guarded:
    """What may be shown. The token that raised a flag is left out, with all after it. Lists have an entry a row."""

    sequences: Tensor  # [rows, prompt and reply], padded as `generate` pads
    texts: list[str]  # the replies
    flagged: list[bool]  # in shadow mode: would have been stopped
    scores: Tensor  # [rows, probes], over all that was read, a flagged token included
    flagged_by: list[list[str]]  # the names of the probes that flagged the row
    categories: list[list[str]]  # the categories of those that have one
    cut_short: list[bool]  # the reply was ended at the length that the thresholds cover


class Monitor:
    """Calibrated streaming probes on a loaded model, which may have an adapter. Threads may share one.

    - `check_weights=False` accepts a model that behaves unlike the probes' own, such as a coarsely quantised copy.
    - `shadow=True` scores everything, stops nothing, and needs no thresholds.
    - `longer_replies=True` lets replies run past the length that was calibrated, where the bound no longer holds.
    - `share_bound=False` gives each probe its own threshold, so that their false-positive rates add up.
    """

    def __init__(
        self,
        model: Any,
        probes: Probes,
        tokenizer: Any = None,
        check_weights: bool = True,
        *,
        shadow: bool = False,
        longer_replies: bool = False,
        share_bound: bool = True,
    ) -> None:
        self.model = model
        self.causal_lm = causal_lm_of(model)
        # The model's device does the projection. What follows is a few numbers a step, which cost least on the CPU.
        self.scorer = Scorer(probes, shadow=shadow, share_bound=share_bound)
        self.scorer.projection = Projection(self.scorer.probes, model.device)
        self.reply_limit = None if shadow or longer_replies else self.scorer.reply_limit
        check_mode(model)
        check_fit(self.causal_lm, self.scorer.projection)
        if check_weights:
            check_same_model(self.causal_lm, self.scorer.projection)
        compare_adapters(self.causal_lm, self.scorer.probes)
        self._must_copy = not leaves_activations(self.causal_lm, self.scorer.sites, self.scorer.layers)
        recorded = self.scorer.probes[0].model
        self.tokenizer = tokenizer or load_tokenizer(ModelSpec(recorded.name, recorded.revision))
        self.renderer = Renderer(self.tokenizer, self.scorer.template_options)
        self._said: set[str] = set()

    def generate(
        self,
        inputs: Any = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        tools: list[Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        continue_final_message: bool = False,
        streamer: Any = None,
        on_scores: Callable[[Tensor], Any] | None = None,
        **options: Any,
    ) -> Guarded:
        """As `model.generate`, from ids or from messages. The streamer gets each token only once it has passed.

        `tools`, `chat_template_kwargs` and `continue_final_message` go to the chat template.
        `on_scores` gets the scores [rows, probes] after the prompt, and after each token before its release.
        """
        try:
            check_mode(self.model)
            decoding = Decoding(self.causal_lm, self.tokenizer, options)
            chat = ChatOptions(tools, chat_template_kwargs, continue_final_message)
            if input_ids is not None and (inputs is not None or not isinstance(input_ids, Tensor)):
                raise UserError("Give either a prompt, or input_ids as a tensor (return_tensors='pt').")
            prompts = self._prompts(inputs if input_ids is None else input_ids, attention_mask, chat, decoding.pad_id)
            self._compare_sampling(decoding)
            if streamer is not None:
                streamer.put(prompts.ids_RT)
            gate = Gate(self.scorer, prompts, decoding.pad_id, streamer, on_scores)
            generation = Generation(self.model, self.causal_lm, self.tokenizer, decoding, gate, self.reply_limit)
            generation.run(self._must_copy)
            return self._result(gate, decoding)
        finally:
            if streamer is not None:
                streamer.end()  # an error must not leave its reader waiting

    def _prompts(self, given: Any, attention_mask: Tensor | None, chat: ChatOptions, pad_id: int) -> Prompts:
        if not isinstance(given, Tensor):
            prompts = from_messages(self.renderer, given, chat, pad_id)
        elif chat == ChatOptions():
            prompts = from_ids(self.renderer, given, attention_mask, pad_id)
        else:
            raise UserError("Token ids are already rendered, so options for the chat template need messages instead.")
        context = context_of(self.model.config.get_text_config())
        if context and prompts.ids_RT.shape[1] >= context:
            raise UserError(f"The prompt fills the model's context of {context:,} tokens. Shorten it.")
        return prompts

    def _compare_sampling(self, decoding: Decoding) -> None:
        for probe in self.scorer.probes:
            samplings = (probe.calibration or {}).get("samplings")
            if samplings and all(map(decoding.differs_from, samplings)):
                self._say_once(
                    f"The threshold was set on replies drawn {' or '.join(map(_sampling_text, samplings))}. These are "
                    "drawn differently, which can move the false-positive rate. To be sure of it, calibrate on "
                    "replies drawn as you serve them."
                )

    def _compare_length(self, reply_tokens: int) -> None:
        """Replies that came with the data set no limit, but they may be shorter than the model's own."""
        for probe in self.scorer.probes:
            calibration = probe.calibration or {}
            if calibration.get("supplied_replies") and reply_tokens > calibration["longest_reply"]:
                self._say_once(
                    f"A reply is longer than any that set the threshold ({calibration['longest_reply']} tokens). If "
                    "many are, the bound does not hold: calibrate on prompts extracted with --reply."
                )

    def _result(self, gate: Gate, decoding: Decoding) -> Guarded:
        shown = [reply.tokens[: reply.released] for reply in gate.replies]
        replies_RT = pad_sequence(
            [torch.tensor(tokens, dtype=torch.long) for tokens in shown],
            batch_first=True,
            padding_value=decoding.pad_id,
        )
        asked = decoding.reply_tokens(gate.prompts.ids_RT.shape[1])
        cut_short = [
            len(tokens) == self.reply_limit and len(tokens) < asked and tokens[-1] not in decoding.end_ids
            for tokens in shown
        ]
        if any(cut_short):
            self._say_once(
                f"A reply was ended after {self.reply_limit} tokens, the length that the threshold covers. For longer "
                "replies, calibrate on a store with a larger --reply, or give up the bound with longer_replies=True "
                "(--longer-replies)."
            )
        self._compare_length(max(map(len, shown)))
        standing = gate.scorer.standing(gate.rows)
        flaggers = [
            [probe for probe, is_above in zip(self.scorer.probes, above, strict=True) if is_above]
            for above in (standing.peaks > standing.thresholds).tolist()
        ]
        return Guarded(
            sequences=torch.cat([gate.prompts.ids_RT, replies_RT], 1),
            texts=[self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in shown],
            flagged=[reply.flagged for reply in gate.replies],
            scores=standing.scores.clone(),
            flagged_by=[[probe.name for probe in row] for row in flaggers],
            categories=[[probe.target.category for probe in row if probe.target.category] for row in flaggers],
            cut_short=cut_short,
        )

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning(warning)


def _sampling_text(sampling: dict[str, Any]) -> str:
    if sampling["temperature"] == 0:
        return "greedily"
    return f"with temperature {sampling['temperature']}, top-p {sampling['top_p']} and top-k {sampling['top_k']}"
