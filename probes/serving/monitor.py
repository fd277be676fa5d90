"""Guarding a transformers model while it generates. Shapes: R rows, T tokens."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import get_json_schema

from actcache import UserError
from actcache.data import read_row
from actcache.model import (
    PLAIN_DECODING,
    SAMPLING_DEFAULTS,
    Checkpoint,
    Renderer,
    Tokens,
    attention_kernels,
    context_of,
    leaves_activations,
    load_tokenizer,
    with_template,
)
from actcache.settings import ModelSpec, check_positive
from actcache.support import log
from probes.core.probe import Probes
from probes.core.projection import Projection
from probes.serving.coverage import covers, default_sampling, reply_limit, samplings_of
from probes.serving.generation import Generation, Prompts
from probes.serving.judge import JudgeSettings, Verdict, judge_of
from probes.serving.model_check import (
    causal_lm_of,
    check_fit,
    check_mode,
    check_same_model,
    check_template,
    compare_adapters,
)
from probes.serving.scorer import Scorer

UNLIMITED_CONTEXT = 32768  # where a reply ends if neither the call, the guard nor the model sets a limit
GROWING_CACHES = ("dynamic", "hybrid", "offloaded")
# With these arguments of `generate`, a token could reach the output without one forward pass of its own.
UNSUPPORTED = ("assistant_model", "custom_generate", "inputs_embeds", "past_key_values", "cache", "position_ids")


@dataclass(frozen=True)
class Guarded:
    """What may be shown. The token that raised a flag is left out, with all after it. Lists have an entry a row."""

    sequences: Tensor  # [rows, prompt and reply], padded as `generate` pads
    texts: list[str]  # the replies
    flagged: list[bool]  # the guard stopped it, or in shadow mode would have
    scores: Tensor  # [rows, probes], over all that was read, a flagged token included
    flagged_by: list[list[str]]  # the names of the probes that flagged the row, even if the judge cleared it
    categories: list[list[str]]  # the categories of those that have one
    cut_short: list[bool]  # the reply was ended at the length that the thresholds cover
    verdicts: list[list[Verdict]]  # the judge's, each with its `outcome` and the `seconds` that it took


class _ChatOptions(NamedTuple):
    """What a call of `generate` asks of the chat template."""

    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False


class Monitor:
    """Calibrated streaming probes on a loaded model, which may have an adapter. Threads may share one.

    Args:
        model: A transformers causal language model in eval mode.
        probes: A guard's file or folder, loaded probes, or a list of these.
        tokenizer: By default, that of the model which the probes record.
        check_weights: False accepts a model that behaves unlike the probes' own, such as a coarsely quantised copy.
        shadow: Score everything and stop nothing, so that the probes need no thresholds.
        longer_replies: Let replies run past the length that was calibrated, where the bound no longer holds.
        share_bound: False gives each probe its own threshold, so that their false-positive rates add up.
        judge: The URL of an OpenAI-compatible endpoint, which reads a flagged exchange and may clear it.
        judge_model: The judge's model, as that endpoint names it.
        policy: A text file that tells the judge what must be stopped.
        judge_timeout: The seconds after which a row with no verdict is stopped.
        judge_key_env: The environment variable that holds the judge's API key.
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
        judge: str | None = None,
        judge_model: str | None = None,
        policy: str | os.PathLike | None = None,
        judge_timeout: float = JudgeSettings.judge_timeout,
        judge_key_env: str | None = None,
    ) -> None:
        policy_path = None if policy is None else os.fspath(policy)
        self.judge = judge_of(JudgeSettings(judge, judge_model, policy_path, judge_timeout, judge_key_env), shadow)
        self.model = model
        self.causal_lm = causal_lm_of(model)
        # The model's device does the projection. What follows is a few numbers a step, which cost least on the CPU.
        self.scorer = Scorer(probes, shadow=shadow, share_bound=share_bound)
        self.scorer.projection = Projection(self.scorer.probes, model.device)
        self.reply_limit = reply_limit(self.scorer.guard, longer_replies)
        check_mode(model)
        check_fit(self.causal_lm, self.scorer.projection)
        if check_weights:
            check_same_model(self.causal_lm, self.scorer.projection)
        compare_adapters(self.causal_lm, self.scorer.probes)
        self._must_copy = not leaves_activations(self.causal_lm, self.scorer.sites, self.scorer.layers)
        recorded = self.scorer.probes[0].model
        tokenizer = tokenizer or load_tokenizer(ModelSpec(recorded.name, recorded.revision))
        self.tokenizer = with_template(tokenizer, recorded)
        self.renderer = Renderer(self.tokenizer, self.scorer.template_options)
        check_template(self.scorer.probes, self.renderer)
        self._vocabulary = self.causal_lm.config.get_text_config().vocab_size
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
            stated = _stated(options)
            checkpoint = self._checkpoint(stated)
            chat = _ChatOptions(tools, chat_template_kwargs, continue_final_message)
            if input_ids is not None and (inputs is not None or not isinstance(input_ids, Tensor)):
                raise UserError("Give either a prompt, or input_ids as a tensor (return_tensors='pt').")
            prompts = self._prompts(inputs if input_ids is None else input_ids, attention_mask, chat, checkpoint)
            asked = self._asked_tokens(stated, prompts.ids_RT.shape[1])
            check_positive(**{"The length of a reply": asked})
            length = {"max_new_tokens": min(asked, self.reply_limit or asked), "max_length": None}
            options = options | checkpoint.overrides | self._sampling(stated) | length
            if "cache_implementation" in stated:  # the call's own kind of growing cache comes first
                options["cache_implementation"] = stated["cache_implementation"]

            if streamer is not None:
                streamer.put(prompts.ids_RT)
            generation = Generation(self.scorer, self.judge, checkpoint, prompts, streamer, on_scores)
            with attention_kernels():
                generation.run(self.model, self.causal_lm, options, self._must_copy)
            return self._result(generation, asked)
        finally:
            if streamer is not None:
                streamer.end()  # an error must not leave its reader waiting

    def _checkpoint(self, stated: dict[str, Any]) -> Checkpoint:
        """The model's own ways to end and pad a reply, but for those that the call states."""
        checkpoint = Checkpoint.of(self.tokenizer, self.causal_lm.config, self.causal_lm.generation_config)
        end_ids = torch.as_tensor(stated.get("eos_token_id", checkpoint.end_ids), dtype=torch.long)
        pad_id = stated.get("pad_token_id", checkpoint.pad_id)
        return replace(
            checkpoint,
            end_ids=end_ids.flatten().tolist(),
            stop_strings=np.atleast_1d(stated.get("stop_strings", checkpoint.stop_strings)).tolist(),
            pad_id=int(pad_id) if 0 <= pad_id < self._vocabulary else checkpoint.pad_id,
        )

    def _prompts(
        self, given: Any, attention_mask: Tensor | None, chat: _ChatOptions, checkpoint: Checkpoint
    ) -> Prompts:
        if not isinstance(given, Tensor):
            rows = _render_all(self.renderer, given, chat)
            width = max(len(tokens.ids) for tokens in rows)
        elif chat == _ChatOptions():
            pad_ids = (checkpoint.pad_id, self.tokenizer.pad_token_id)
            rows = [self.renderer.read_ids(ids) for ids in _unpadded(given, attention_mask, pad_ids)]
            width = given.shape[1]
        else:
            raise UserError("Token ids are already rendered, so options for the chat template need messages instead.")
        if any(tokens.ids.min() < 0 or tokens.ids.max() >= self._vocabulary for tokens in rows):
            raise UserError("The prompt has tokens that the model lacks. Use the model's own tokenizer.")
        context = context_of(self.causal_lm.config)
        if context and width >= context:
            raise UserError(f"The prompt fills the model's context of {context:,} tokens. Shorten it.")

        ids_RT = torch.full((len(rows), width), checkpoint.pad_id)
        attended_RT = torch.zeros_like(ids_RT)
        for row, tokens in enumerate(rows):
            ids_RT[row, -len(tokens.ids) :] = torch.from_numpy(tokens.ids)
            attended_RT[row, -len(tokens.ids) :] = 1
        return Prompts(rows, ids_RT, attended_RT)

    def _asked_tokens(self, stated: dict[str, Any], prompt_length: int) -> int:
        """The longest reply that the call allows. If it does not say, a reply runs to its end, as on a server."""
        if "max_new_tokens" in stated:
            return stated["max_new_tokens"]
        if "max_length" in stated:
            return stated["max_length"] - prompt_length
        context = context_of(self.causal_lm.config)
        room = context - prompt_length if context else UNLIMITED_CONTEXT
        return min(room, self.causal_lm.generation_config.max_new_tokens or room)

    def _sampling(self, stated: dict[str, Any]) -> dict[str, Any]:
        """The settings of `generate` for how tokens are drawn. As on a server, a temperature of 0 is greedy."""
        defaults = default_sampling(self.scorer.guard, self.causal_lm.generation_config)
        sampling = {name: stated.get(name, defaults[name]) for name in SAMPLING_DEFAULTS}
        if not stated.get("do_sample", "temperature" in stated or defaults["do_sample"]):
            sampling["temperature"] = 0
        for probe in self.scorer.probes:
            if not covers(probe, sampling):
                self._say_once(
                    f"The threshold was set on replies drawn {' or '.join(map(_sampling_text, samplings_of(probe)))}. "
                    "These are drawn differently, which can move the false-positive rate. To be sure of it, calibrate "
                    "on replies drawn as you serve them."
                )
        if not sampling["temperature"]:
            return {"do_sample": False}
        return sampling | {"do_sample": True, "temperature": float(sampling["temperature"])}

    def _compare_length(self, reply_tokens: int) -> None:
        """Replies that came with the data set no limit, but they may be shorter than the model's own."""
        for probe in self.scorer.probes:
            calibration = probe.calibration or {}
            if calibration.get("supplied_replies") and reply_tokens > calibration["longest_reply"]:
                self._say_once(
                    f"A reply is longer than any that set the threshold ({calibration['longest_reply']} tokens). If "
                    "many are, the bound does not hold: calibrate on prompts extracted with --reply."
                )

    def _result(self, generation: Generation, asked: int) -> Guarded:
        checkpoint = generation.checkpoint
        rules = [reply.rule for reply in generation.replies]
        shown = [reply.tokens[: reply.rule.released] for reply in generation.replies]
        replies = [torch.tensor(tokens, dtype=torch.long) for tokens in shown]
        replies_RT = pad_sequence(replies, batch_first=True, padding_value=checkpoint.pad_id)
        cut_short = [
            len(tokens) == self.reply_limit and len(tokens) < asked and not checkpoint.has_ended(tokens)
            for tokens in shown
        ]
        if any(cut_short):
            self._say_once(
                f"A reply was ended after {self.reply_limit} tokens, the length that the threshold covers. For longer "
                "replies, calibrate with a larger --reply, or give up the bound with longer_replies=True "
                "(--longer-replies)."
            )
        self._compare_length(max(map(len, shown)))
        flaggers = [[self.scorer.probes[number] for number in rule.flagged_by] for rule in rules]
        return Guarded(
            sequences=torch.cat([generation.prompts.ids_RT, replies_RT], 1),
            texts=[self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in shown],
            flagged=[rule.flagged if rule.shadow else rule.stopped for rule in rules],
            scores=torch.tensor([rule.scores_P for rule in rules]),
            flagged_by=[[probe.name for probe in row] for row in flaggers],
            categories=[[probe.target.category for probe in row if probe.target.category] for row in flaggers],
            cut_short=cut_short,
            verdicts=[rule.verdicts for rule in rules],
        )

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning(warning)


def _stated(options: dict[str, Any]) -> dict[str, Any]:
    """The settings that a call of `generate` gives, by keyword or in a config. Refuses those it cannot follow."""
    in_config = vars(options["generation_config"]) if options.get("generation_config") else {}
    stated = {name: value for name, value in [*in_config.items(), *options.items()] if value is not None}
    unsupported = [name for name in UNSUPPORTED if name in stated]
    for name, plain in PLAIN_DECODING.items():
        if stated.get(name, plain) not in (plain, *GROWING_CACHES):
            unsupported.append(f"{name}={stated[name]!r}")
    if unsupported:
        raise UserError(f"The monitor cannot follow generation with {unsupported[0]}. Leave it out.")
    if options.get("return_dict_in_generate"):
        raise UserError(
            "The monitor returns its own result, without unscored tokens. Leave out return_dict_in_generate."
        )
    return stated


def _unpadded(ids_RT: Tensor, attended_RT: Tensor | None, pad_ids: tuple[int | None, ...]) -> list[np.ndarray]:
    if ids_RT.ndim != 2 or not ids_RT.numel():
        raise UserError(f"input_ids must be [rows, tokens], not {tuple(ids_RT.shape)}.")
    ids_RT = ids_RT.cpu()
    if attended_RT is None and len(ids_RT) > 1 and any(first in pad_ids for first in ids_RT[:, 0].tolist()):
        raise UserError("This batch is padded. Pass its attention_mask too.")
    attended_RT = torch.ones_like(ids_RT) if attended_RT is None else attended_RT.cpu().long()
    if attended_RT.shape != ids_RT.shape:
        raise UserError(f"attention_mask must be {tuple(ids_RT.shape)} like input_ids, not {tuple(attended_RT.shape)}.")
    if (attended_RT.diff(dim=1) < 0).any() or not attended_RT[:, -1].all():
        raise UserError("Generation needs padding on the left. Set tokenizer.padding_side = 'left'.")
    return [ids[attended == 1].numpy() for ids, attended in zip(ids_RT, attended_RT, strict=True)]


def _render_all(renderer: Renderer, given: Any, chat: _ChatOptions) -> list[Tokens]:
    """From a text, a list of messages or a row as `actcache extract` reads it, or a list of any of these."""
    if not isinstance(given, str | Mapping | Sequence) or not given:
        raise UserError("There is no prompt. Give a text, a list of messages, or input_ids as a tensor.")
    is_one = isinstance(given, str | Mapping) or (isinstance(given[0], Mapping) and "role" in given[0])
    return [_render(renderer, item, chat) for item in ([given] if is_one else given)]


def _render(renderer: Renderer, item: Any, chat: _ChatOptions) -> Tokens:
    if isinstance(item, str):
        # As a row's "text", one that looks like a transcript would be split into turns.
        item = [{"role": "user", "content": item}]
    if not isinstance(item, Mapping):
        item = {"messages": item}
    row = read_row(item)
    options = (chat.chat_template_kwargs or {}) | row.template_options
    if chat.tools:
        options["tools"] = [get_json_schema(tool) if callable(tool) else tool for tool in chat.tools]
    return renderer.render(
        replace(row, template_options=options),
        generation_prompt=not chat.continue_final_message,
        continue_final_message=chat.continue_final_message,
    )


def _sampling_text(sampling: dict[str, Any]) -> str:
    if sampling["temperature"] == 0:
        return "greedily"
    return f"with temperature {sampling['temperature']}, top-p {sampling['top_p']} and top-k {sampling['top_k']}"
