"""Having the model write replies, in a batch that rows leave and join. Shapes: R rows, T tokens, V vocabulary."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from actcache.errors import UserError
from actcache.model.attention import upload
from actcache.model.checkpoint import Checkpoint
from actcache.model.configs import context_of, rope_switch
from actcache.model.decoding import DecodingBatch, KeySpan
from actcache.model.forward import MISFITS, Backbone, batch_size, is_near, trial_ids
from actcache.model.packing import PackedRow, Packer
from actcache.model.prefixes import running_order, shared_lengths
from actcache.model.record import SAMPLING_DEFAULTS, Sampling, sampling_used
from actcache.model.sites import attention_kernels, decoder_layers, thread_hook
from actcache.support.terminal import log

MOST_CPU_ROWS = 128
MOST_GPU_ROWS = 512
MEMORY_SHARE = 0.5  # of what is free, for keys and values
HOST_BYTES = 1 << 30  # are enough of the host's memory, or as much as the weights take if that is more
ROUND = 32  # steps, at most, before rows leave and join, which moves every row's keys
IDLE_SHARE = 0.2  # a round ends early once so many of its rows have ended
PADDED_IDLE_SHARE = 0.6  # the same for a padded batch, whose other rows are then read again
HEADROOM = 96  # tokens of reply that there must be memory for when a row joins
PADDED_PROMPT_BATCHES = 8  # `generate` reads all its prompts in one pass, which may hold so many usual batches


class Prompt(NamedTuple):
    ids: np.ndarray  # they end in the header of a reply
    sampling: Sampling


@dataclass(eq=False)
class _Draft:
    """A reply that is being written."""

    index: int
    prompt: np.ndarray
    room: int  # the most tokens that the reply may have
    sampling: Sampling  # with nothing left open
    seed: int
    shared: int = 0  # leading tokens whose keys other rows read too
    reply: list[int] = field(default_factory=list)
    has_ended: bool = False
    processors: Any = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.reply, self.prompt.dtype)])

    @property
    def last(self) -> int:
        return self.reply[-1] if self.reply else int(self.prompt[-1])

    @cached_property
    def prefix(self) -> bytes:
        return self.prompt[: self.shared].tobytes()

    @cached_property
    def draws(self) -> np.ndarray:
        """A number from 0 to 1 for each token. They follow from the seed and the prompt alone."""
        key = int.from_bytes(hashlib.blake2b(self.prompt.tobytes(), digest_size=16).digest())
        return np.random.default_rng([self.seed, key]).random(self.room + 1, np.float32)


def write_replies(
    backbone: Backbone, checkpoint: Checkpoint, prompts: Sequence[Prompt], seed: int
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's number and the ids of its reply, as soon as that has ended, with the token that ended it.

    A reply's random draws depend only on the seed and its prompt. It also ends where the model's context does.
    """
    model = backbone.model
    if getattr(model, "lacks_head", False):
        raise UserError("This checkpoint has no language-model head, so it cannot write replies. Use a complete one.")
    ids = [np.asarray(prompt.ids, np.int32) for prompt in prompts]
    shared = shared_lengths([own[:-1] for own in ids])
    drafts = []
    for row in running_order(ids):
        sampling = sampling_used(prompts[row].sampling, checkpoint.published)
        room = _room_after(len(ids[row]), model, sampling)
        drafts.append(_Draft(row, ids[row], room, sampling, seed, int(shared[row])))
    sampler = _Sampler(model, checkpoint, {draft.sampling for draft in drafts})
    switch = rope_switch(model.config) or np.inf
    usual = [draft for draft in drafts if draft.length + draft.room <= switch]
    # A row that passes the switch would change the rotary embedding of its whole batch.
    alone = [draft for draft in drafts if draft.length + draft.room > switch]
    if backbone.packs and _decodes_rightly(model):
        written = _Scheduler(model, sampler, usual, _memory(model) // backbone.key_bytes).run()
    else:
        log.info("This model's keys cannot be shared between rows, so its replies are written in padded batches.")
        written = _write_padded(model, sampler, usual, _most_rows(model))
    for draft in chain(written, _write_padded(model, sampler, alone, most_rows=1)):
        yield draft.index, draft.reply


def _room_after(length: int, model: Any, sampling: Sampling) -> int:
    context = context_of(model.config)
    if context is None:
        return sampling.max_tokens
    if length >= context:
        raise UserError(
            f"A prompt of {length:,} tokens leaves no room for a reply in the model's context of {context:,}. "
            "Shorten or remove that row."
        )
    return min(sampling.max_tokens, context - length)


class _Sampler:
    """Chooses tokens by the rules that `generate` makes of the generation config, with each row's own draws."""

    def __init__(self, model: Any, checkpoint: Checkpoint, samplings: set[Sampling]) -> None:
        self.model = model
        self.checkpoint = checkpoint
        # Replies end by `Checkpoint.has_ended`, and never by the clock.
        self.options = checkpoint.overrides | {"stop_strings": None, "max_time": None, "max_length": None}
        self.options |= {"do_sample": False, "disable_compile": True, "return_dict_in_generate": False}
        longest = max(sampling.max_tokens for sampling in samplings)
        self._trial = _Draft(0, np.zeros(2, np.int32), longest, Sampling(longest), seed=0)
        self._processor_types = set(map(type, self._rules(self._trial)))
        self._warpers = {sampling: self._warpers_of(sampling) for sampling in samplings if sampling.temperature}

    def _warpers_of(self, sampling: Sampling) -> list[Any]:
        """The rules that sampling adds to those of greedy decoding."""
        options = {name: getattr(sampling, name) for name in SAMPLING_DEFAULTS}
        options |= {"do_sample": True, "temperature": float(options["temperature"])}
        return [rule for rule in self._rules(self._trial, **options) if type(rule) not in self._processor_types]

    def _rules(self, draft: _Draft, **options: Any) -> Any:
        """The logits processors that `generate` would use for this prompt by itself."""

        def no_loop(_model: Any, _ids: Tensor, logits_processor: Any, **_: Any) -> Any:
            return logits_processor

        ids_1T = upload(draft.prompt, self.model.device)[None]
        inputs = {"input_ids": ids_1T, "attention_mask": torch.ones_like(ids_1T), "max_new_tokens": draft.room}
        return self.model.generate(custom_generate=no_loop, **inputs, **self.options | options)

    def extend(self, drafts: Sequence[_Draft], logits_RV: Tensor) -> None:
        """Add a token to each reply that has not ended."""
        logits_RV = logits_RV.to(self.model.device, torch.float32)
        if self._processor_types:  # such as a repetition penalty
            logits_RV = torch.cat(list(map(self._processed, drafts, logits_RV.split(1))))
        ids_R = logits_RV.new_empty(len(drafts), dtype=torch.long)
        for sampling in {draft.sampling for draft in drafts}:
            rows = [row for row, draft in enumerate(drafts) if draft.sampling == sampling]
            own = slice(None) if len(rows) == len(drafts) else upload(rows, logits_RV.device)
            ids_R[own] = self._choose(sampling, [drafts[row] for row in rows], logits_RV[own])
        for draft, token in zip(drafts, ids_R.tolist(), strict=True):
            if not draft.has_ended:
                draft.reply.append(token)
                draft.has_ended = len(draft.reply) == draft.room or self.checkpoint.has_ended(draft.reply)

    def _processed(self, draft: _Draft, logits_1V: Tensor) -> Tensor:
        draft.processors = draft.processors or self._rules(draft)
        return draft.processors(upload(draft.ids, logits_1V.device)[None], logits_1V)

    def _choose(self, sampling: Sampling, drafts: Sequence[_Draft], logits_RV: Tensor) -> Tensor:
        if not sampling.temperature:
            return logits_RV.max(-1).indices
        ids_RV = None
        if sampling.top_k:  # the other rules then work on a few candidates, and not on the whole vocabulary
            logits_RV, ids_RV = logits_RV.topk(min(sampling.top_k, logits_RV.shape[1]))
        for warper in self._warpers[sampling]:
            logits_RV = warper(None, logits_RV)
        bounds_RV = logits_RV.softmax(-1).cumsum(-1)
        draws_R1 = upload([[draft.draws[len(draft.reply)]] for draft in drafts], logits_RV.device, np.float32)
        chosen_R1 = torch.searchsorted(bounds_RV, (1 - draws_R1) * bounds_RV[:, -1:])
        return (chosen_R1 if ids_RV is None else ids_RV.gather(1, chosen_R1))[:, 0]


def _memory(model: Any) -> int:
    """The bytes that keys and values may take."""
    cards = {parameter.device for parameter in model.parameters() if parameter.device.type == "cuda"}
    if cards:
        torch.cuda.empty_cache()
        return int(MEMORY_SHARE * len(cards) * min(torch.cuda.mem_get_info(card)[0] for card in cards))
    return int(min(MEMORY_SHARE * psutil.virtual_memory().available, max(HOST_BYTES, model.get_memory_footprint())))


def _most_rows(model: Any) -> int:
    return MOST_CPU_ROWS if model.device.type == "cpu" else MOST_GPU_ROWS


def _idle_share(drafts: Sequence[_Draft]) -> float:
    return sum(draft.has_ended for draft in drafts) / len(drafts)


def _fits(write: Callable[[], None], drafts: Sequence[_Draft]) -> bool:
    """Write, and tell whether the memory lasted. The tokens that were written until then are kept."""
    try:
        write()
    except torch.OutOfMemoryError as error:
        if len(drafts) > 1:
            return False
        raise UserError(
            f"Out of GPU memory while replying to a prompt of {len(drafts[0].prompt):,} tokens. "
            "Use a larger GPU or --device spread."
        ) from error
    return True


class _Scheduler:
    """Keeps the batch as full as memory allows. A row that is put back is read again, with its reply so far."""

    def __init__(self, model: Any, sampler: _Sampler, drafts: Sequence[_Draft], budget: int) -> None:
        self.model = model
        self.sampler = sampler
        self.budget = budget  # tokens whose keys and values there is memory for
        self.waiting = deque(drafts)
        self.running: list[_Draft] = []
        self.spans: dict[_Draft | bytes, KeySpan] = {}  # of each running row, and of each prefix that they share
        self.packer = Packer(model)

    @torch.inference_mode()
    def run(self) -> Iterator[_Draft]:
        while self.waiting or self.running:
            self._refill()
            fitted = _fits(self._round, self.running)
            yield from (draft for draft in self.running if draft.has_ended)
            if not fitted:
                self._start_smaller()
            self.running = [draft for draft in self.running if not draft.has_ended]

    def _refill(self) -> None:
        while len(self.running) > 1 and _tokens_held(self.running, ROUND) > self.budget:
            self.waiting.appendleft(self.running.pop())
        while self.waiting and len(self.running) < _most_rows(self.model):
            if self.running and _tokens_held([*self.running, self.waiting[0]], HEADROOM) > self.budget:
                break
            self.running.append(self.waiting.popleft())
        in_use = {*self.running, *(draft.prefix for draft in self.running)}
        self.spans = {key: span for key, span in self.spans.items() if key in in_use}

    def _round(self) -> None:
        batch = _read(self.packer, self.running, self.spans)
        for _ in range(ROUND):
            self.sampler.extend(self.running, _step(batch, self.running))
            if _idle_share(self.running) >= IDLE_SHARE:
                break

    def _start_smaller(self) -> None:
        self.budget = _tokens_held(self.running, ROUND) // 2
        self.waiting.extendleft(draft for draft in reversed(self.running) if not draft.has_ended)
        self.running = []
        self.spans = {}
        self.packer = Packer(self.model)


def _tokens_held(drafts: Sequence[_Draft], more: int) -> int:
    """Once each row has written so many more."""
    shared = {draft.prefix: draft.shared for draft in drafts}
    return sum(shared.values()) + sum(draft.length - draft.shared + more for draft in drafts)


def _read(packer: Packer, drafts: Sequence[_Draft], spans: dict[_Draft | bytes, KeySpan]) -> DecodingBatch:
    """A batch of these rows. The spans that are lacking are computed and added, up to each row's last token."""
    unread: deque[PackedRow] = deque()

    def span_of(key: _Draft | bytes, draft: _Draft, start: int, stop: int) -> KeySpan:
        if key not in spans:
            spans[key] = KeySpan(start, stop)
            if start < stop:
                unread.append(PackedRow(draft.ids[:stop], start, spans[key].layers))
        return spans[key]

    shared, own = [], []
    for draft in drafts:
        shared.append(span_of(draft.prefix, draft, 0, draft.shared) if draft.shared else None)
        own.append(span_of(draft, draft, draft.shared, draft.length - 1))
    model = packer.model
    while unread:
        rows = packer.take(unread, batch_size(model).budget)
        packer.run(rows, sites=(), layers=[len(decoder_layers(model)) - 1], receive=lambda *_: None)
    return DecodingBatch(model, own, shared, ROUND)


def _step(batch: DecodingBatch, drafts: Sequence[_Draft]) -> Tensor:
    return batch.step([draft.last for draft in drafts], [draft.length - 1 for draft in drafts])


@torch.inference_mode()
def _decodes_rightly(model: Any) -> bool:
    """Whether our batch gives the logits of a plain pass, on rows that share a prefix."""
    ids = trial_ids(model, 10)
    drafts = [_Draft(row, prompt, 1, Sampling(1), seed=0, shared=4) for row, prompt in enumerate([ids, ids[:6]])]
    try:
        logits_RV = _step(_read(Packer(model), drafts, {}), drafts)
    except MISFITS:
        return False
    with attention_kernels():
        expected_TV = model(input_ids=upload(ids, model.device)[None], use_cache=False).logits[0]
    return is_near(logits_RV.float(), torch.stack([expected_TV[9], expected_TV[5]]).float(), model)


def _write_padded(model: Any, sampler: _Sampler, drafts: Sequence[_Draft], most_rows: int) -> Iterator[_Draft]:
    """For a model whose attention we cannot take over. Rows that outlast their batch are read again in a later one."""
    config = model.config.get_text_config()
    # A guess that fits a hybrid's few layers of keys together with its recurrent states.
    token_bytes = config.num_hidden_layers * config.hidden_size * model.dtype.itemsize // 2
    budget = _memory(model) // token_bytes
    waiting = list(drafts)
    while waiting:
        waiting.sort(key=lambda draft: -draft.length)
        longest = waiting[0]
        fitting = budget // (len(longest.prompt) + longest.room)
        readable = PADDED_PROMPT_BATCHES * batch_size(model).budget // longest.length
        batch = waiting[: max(1, min(most_rows, fitting, readable))]
        if not _fits(partial(_generate, model, sampler, batch), batch):
            most_rows = len(batch) // 2
        yield from (draft for draft in batch if draft.has_ended)
        waiting = [draft for draft in waiting if not draft.has_ended]


def _generate(model: Any, sampler: _Sampler, drafts: Sequence[_Draft]) -> None:
    """Extend these replies, the longest first, in transformers' own loop. We make its choices, and end it."""
    longest = drafts[0].length
    ids_RT = upload([np.pad(draft.ids, (longest - draft.length, 0)) for draft in drafts], model.device)
    attended_RT = upload([np.arange(longest) >= longest - draft.length for draft in drafts], model.device)
    steps = drafts[0].room - len(drafts[0].reply)

    def extend(_model: Any, _inputs: Any, output: Any) -> None:
        sampler.extend(drafts, output.logits[:, -1])

    def chosen(_ids: Tensor, logits_RV: Tensor) -> Tensor:
        ids_R1 = upload([[draft.last] for draft in drafts], logits_RV.device)
        return torch.zeros_like(logits_RV).scatter_(1, ids_R1, 1.0)

    def are_done(ids_RT: Tensor, _scores: Any, **_: Any) -> Tensor:
        return torch.full([len(drafts)], _idle_share(drafts) >= PADDED_IDLE_SHARE, device=ids_RT.device)

    inputs = {"input_ids": ids_RT, "attention_mask": attended_RT, "max_new_tokens": steps}
    with attention_kernels(), thread_hook(model, extend):
        model.generate(logits_processor=[chosen], stopping_criteria=[are_done], **inputs, **sampler.options)
