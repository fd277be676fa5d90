"""Runs exchanges through a model in cheap batches, computing each shared prefix once.

Most models take packed rows (`packing.py`). A model with recurrent layers takes padded rows, each on its own copy of
the state that one shared prefix left. Shapes: R rows, T tokens.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from actcache.errors import UserError
from actcache.model.attention import upload
from actcache.model.configs import only_attends, rope_switch
from actcache.model.packing import NO_IDS, PackedRow, Packer
from actcache.model.prefixes import common_length, shared_lengths
from actcache.model.sites import Receiver, check_hooks, collect, decoder_layers, known_sites, run_layers
from actcache.model.tokens import Tokens
from actcache.support.batching import cut_batches
from actcache.support.terminal import log

Kept = tuple[Tensor, ...]
# Turns the activations [rows, tokens, hidden] of one site and layer into tensors [rows, tokens, ...] to keep.
Reducer = Callable[[str, int, Tensor], Kept]
# What a model raises on an input that it was not written for.
MISFITS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
# A prefix of all the exchanges of one call is cut to a multiple of this, so that the next call finds the same.
TRUNK_STEP = 128
# A padded row on a prefix needs a mask, which is slower than the causal kernel, so long rows skip short prefixes.
LONGEST_ROW_PER_PREFIX_TOKEN = 24


class BatchSize(NamedTuple):
    budget: int  # tokens that a batch may hold, padding included
    overhead: int  # the tokens' worth of time that one more batch costs


CPU_BATCH = BatchSize(budget=1024, overhead=96)
GPU_BATCH = BatchSize(budget=8192, overhead=512)


def batch_size(model: Any) -> BatchSize:
    return CPU_BATCH if model.device.type == "cpu" else GPU_BATCH


def trial_ids(model: Any, count: int) -> np.ndarray:
    """Ordinary tokens. The special ones at either end of a vocabulary can blow a rounding error up."""
    return np.arange(count, dtype=np.int32) + model.config.get_text_config().vocab_size // 8


def is_near(actual: Tensor, expected: Tensor, model: Any) -> bool:
    """Whether two ways to run the model differ by no more than its rounding.

    The typical vector decides, since rounding can send a token to other experts.
    """
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    return bool(errors.nanquantile(0.5) <= max(1e-3, 8 * torch.finfo(model.dtype).eps))


@torch.inference_mode()
def _repeated(cache: Any, rows: int, device: torch.device) -> Any:
    cache = copy.deepcopy(cache)
    cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=device))
    return cache


class Backbone:
    """A model that has been checked. Each site is checked when it is first asked for."""

    def __init__(self, model: Any, sites: Sequence[str] = ("resid",)) -> None:
        self.model = model
        self._checked: set[str] = set()
        self.check(sites)

    def check(self, sites: Sequence[str]) -> None:
        if not self._checked.issuperset(sites):
            check_hooks(self.model, sites)
            self._checked.update(sites)

    @property
    def packs(self) -> bool:
        """Whether a packed row gives what it gives alone, and every layer's attention is ours to take over."""
        return self.key_bytes > 0

    @cached_property
    def key_bytes(self) -> int:
        """What one token's keys and values take in packed rows, or 0 if the model cannot run those."""
        packer = Packer(self.model)
        layers = range(len(decoder_layers(self.model)))

        def packed(ids: np.ndarray, site: str) -> Tensor:
            rows = [PackedRow(np.r_[ids[:6], ids[::-1]], 0), PackedRow(ids, 0)]
            seen: list[Tensor] = []
            packer.run(rows, [site], layers, lambda _site, _layer, acts: seen.append(acts.float().cpu()))
            return torch.stack([acts.flatten(0, -2)[-6:] for acts in seen], dim=1)

        if not only_attends(self.model.config) or not self._passes_trial(packed) or len(packer.stacks) != len(layers):
            return 0
        return sum(stack_HTD[:, 0].nbytes for stacks in packer.stacks.values() for stack_HTD in stacks)

    @cached_property
    def resumes(self) -> bool:
        """Whether going on from a cached prefix gives what one pass gives. Some recurrent layers start afresh."""

        def resumed(ids: np.ndarray, site: str) -> Tensor:
            cache = DynamicCache(config=self.model.config)
            collect(self.model, padded_ids([ids[:6]]), [site], cache=cache)
            cache = _repeated(cache, 2, self.model.device)
            return collect(self.model, padded_ids([ids[6:]] * 2), [site], cache=cache)[site][1]

        return self._passes_trial(resumed)

    def _passes_trial(self, last_six: Callable[[np.ndarray, str], Tensor]) -> bool:
        """`last_six` gives a site's activations [tokens, layers, hidden] on the second half of a row."""
        ids = trial_ids(self.model, 12)
        site = known_sites(self.model)[0]  # attention shows a difference best
        try:
            actual = last_six(ids, site)
        except MISFITS:
            return False
        return is_near(actual, collect(self.model, padded_ids([ids]), [site])[site][0, 6:], self.model)


class _Stretch(NamedTuple):
    """What is kept of a row's tokens from `start` to `stop`."""

    start: int
    stop: int
    kept: Kept

    def within(self, start: int, stop: int) -> "_Stretch":
        start, stop = max(start, self.start), min(stop, self.stop)
        if (start, stop) == (self.start, self.stop):
            return self
        return _Stretch(
            start, stop, tuple(tensor[:, :, start - self.start : stop - self.start] for tensor in self.kept)
        )


def _within(stretches: list[_Stretch], start: int, stop: int) -> list[_Stretch]:
    return [each.within(start, stop) for each in stretches if max(each.start, start) < min(each.stop, stop)]


class _PaddedRow(NamedTuple):
    ids: np.ndarray
    shared: int  # leading tokens that are computed once for all the rows of its batch


_Row = TypeVar("_Row", PackedRow, _PaddedRow)


class Forward:
    """One kind of pass: which activations are wanted, and what is kept of each."""

    def __init__(
        self,
        backbone: Backbone,
        sites: Sequence[str],
        layers: Sequence[int],
        reduce: Reducer,
        batch_tokens: int | None = None,
        share: bool = True,
    ) -> None:
        """Without `share`, rows run whole in the model's own attention, so their rounding owes nothing to ours."""
        backbone.check(sites)
        self.backbone = backbone
        self.model = backbone.model
        self.sites = sites
        self.layers = layers
        self.reduce = reduce
        self.share = share
        self.budget = batch_tokens or batch_size(self.model).budget
        self._rope_switch = rope_switch(self.model.config)
        self._packer = Packer(self.model)
        self._held: list[_Stretch] = []  # of the tokens that the packer holds
        self._trunk: tuple[bytes, int] | None = None  # the ids, and the first that is kept, at the bottom of those
        self._prefix = lru_cache(maxsize=2)(self._run_prefix)

    def run(self, exchanges: Sequence[Tokens]) -> Iterator[list[Kept]]:
        """For each exchange, its stored tokens in pieces of tensors [sites, layers, tokens, ...].

        Any order is right, and `running_order` is the fastest. A piece that rows share is often the same object for
        each. The values do not depend on earlier calls.
        """
        for tokens, stretches in zip(exchanges, self._stretches(exchanges), strict=True):
            yield [stretch.kept for stretch in _within(stretches, tokens.opening, len(tokens.ids))]

    def _stretches(self, exchanges: Sequence[Tokens]) -> Iterator[list[_Stretch]]:
        for runs_alone, group in groupby(exchanges, self._runs_alone):
            if runs_alone:
                for tokens in group:
                    yield from self._retrying(self._padded_pass, [_PaddedRow(tokens.ids, shared=0)])
            elif self.share and self.backbone.packs:
                yield from self._run_packed(list(group))
            else:
                yield from self._run_padded(list(group))

    def _runs_alone(self, tokens: Tokens) -> bool:
        """A row past the switch changes the rotary embedding of its whole batch, and of its own prefix."""
        return self._rope_switch is not None and len(tokens.ids) > self._rope_switch

    def _retrying(self, run: Callable[[list[_Row]], list[list[_Stretch]]], rows: list[_Row]) -> list[list[_Stretch]]:
        try:
            return run(rows)
        except torch.OutOfMemoryError:
            self._trunk = None  # retried below, once the traceback has let go of its tensors
        tokens = sum(len(row.ids) for row in rows)
        if len(rows) == 1:
            raise UserError(
                f"Out of GPU memory on a single exchange of {tokens} tokens. "
                "Use a larger GPU or --device spread, keep fewer sites, or shorten that row. "
                "actcache extract can cut it with --max-tokens, in a new store."
            )
        self.budget = max(1, min(self.budget, tokens) // 2)
        log.warning(f"Out of GPU memory: going on with batches of {self.budget} tokens.")
        torch.cuda.empty_cache()
        half = len(rows) // 2
        return self._retrying(run, rows[:half]) + self._retrying(run, rows[half:])

    def _keep(self, run: Callable[[Receiver], None], select: Callable[[Tensor], Tensor]) -> Kept:
        """Tensors [sites, layers, rows, tokens, ...] from one pass. `select` gives the rows and tokens of a site."""
        kept: list[Tensor] = []

        def receive(site: str, layer: int, acts: Tensor) -> None:
            reduced = self.reduce(site, layer, select(acts.to(self.model.device)))
            if not kept:
                kept.extend(tensor.new_empty(len(self.sites), len(self.layers), *tensor.shape) for tensor in reduced)
            for target, tensor in zip(kept, reduced, strict=True):
                target[self.sites.index(site), self.layers.index(layer)] = tensor

        run(receive)
        return tuple(kept)

    def _run_packed(self, exchanges: list[Tokens]) -> Iterator[list[_Stretch]]:
        waiting = _packed_rows(exchanges)
        self._start_from_trunk(waiting)
        while waiting:
            yield from self._retrying(self._packed_pass, self._packer.take(waiting, self.budget))

    def _start_from_trunk(self, rows: Sequence[PackedRow]) -> None:
        """Hold only what all the rows begin with, such as a long system prompt.

        It has a pass of its own, so its rounding is the same whether it is computed now or left from the last call.
        """
        ids = rows[0].ids
        length = min(common_length(ids, row.ids[:-1]) for row in rows) // TRUNK_STEP * TRUNK_STEP
        if length == 0 or len(rows) == 1:
            self._trunk = None
            self._packer.held = NO_IDS
            return
        trunk = PackedRow(ids[:length], first=min(rows[0].first, length - 1))
        if self._trunk != (trunk.ids.tobytes(), trunk.first):
            self._trunk = None
            self._packer.held = NO_IDS
            self._retrying(self._packed_pass, [trunk])
            self._trunk = (trunk.ids.tobytes(), trunk.first)
        self._packer.held = trunk.ids

    def _packed_pass(self, rows: list[PackedRow]) -> list[list[_Stretch]]:
        starts = self._packer.starts(rows)
        # A context is run for its keys, and its activations need no encoding.
        is_wanted = [np.arange(start, len(row.ids)) >= row.first for row, start in zip(rows, starts, strict=True)]
        is_wanted_T = np.concatenate(is_wanted)
        wanted = slice(None) if is_wanted_T.all() else upload(np.flatnonzero(is_wanted_T), self.model.device)
        run = partial(self._packer.run, rows, self.sites, self.layers)
        kept = self._keep(run, lambda acts: acts.reshape(1, len(is_wanted_T), -1)[:, wanted])

        found = []
        offset = 0
        for row, start in zip(rows, starts, strict=True):
            first = max(start, row.first)
            count = len(row.ids) - first
            own = _Stretch(first, len(row.ids), tuple(tensor[:, :, 0, offset : offset + count] for tensor in kept))
            self._held = [*_within(self._held, 0, start), own]
            found.append(self._held)
            offset += count
        return found

    def _run_padded(self, exchanges: list[Tokens]) -> Iterator[list[_Stretch]]:
        rows = []
        for tokens, shared in zip(exchanges, shared_lengths([tokens.ids[:-1] for tokens in exchanges]), strict=True):
            is_worth_it = self.share and shared * LONGEST_ROW_PER_PREFIX_TOKEN >= len(tokens.ids)
            rows.append(_PaddedRow(tokens.ids, shared=int(shared) if is_worth_it and self.backbone.resumes else 0))
        for _, members in groupby(rows, lambda row: row.ids[: row.shared].tobytes()):
            group = list(members)
            shared = group[0].shared
            own_lengths = [len(row.ids) - shared for row in group]
            # The longest of the rows from here on is the padded length, whatever their order.
            padded_lengths = np.maximum.accumulate(own_lengths[::-1])[::-1]
            # Each row holds its own copy of the prefix's keys and values, which costs about a tenth as much.
            for batch in cut_batches(padded_lengths + shared // 10, self.budget, batch_size(self.model).overhead):
                yield from self._retrying(self._padded_pass, group[batch])

    def _padded_pass(self, rows: list[_PaddedRow]) -> list[list[_Stretch]]:
        shared = rows[0].shared
        cache = None
        prefix: list[_Stretch] = []
        if shared:
            cache, prefix = self._prefix(rows[0].ids[:shared].astype(np.int32).tobytes())
            cache = _repeated(cache, len(rows), self.model.device)
        own = self._run_ids([row.ids[shared:] for row in rows], shared, cache)
        return [[*prefix, stretch] for stretch in own]

    def _run_prefix(self, prefix: bytes) -> tuple[Any, list[_Stretch]]:
        cache = DynamicCache(config=self.model.config)
        return cache, self._run_ids([np.frombuffer(prefix, np.int32)], 0, cache)

    def _run_ids(self, rows: list[np.ndarray], start: int, cache: Any) -> list[_Stretch]:
        """Each row with its padding, as the tokens from `start` on."""
        ids_RT = upload(padded_ids(rows).numpy(), self.model.device)
        run = partial(run_layers, self.model, ids_RT, self.sites, self.layers, cache=cache)
        kept = self._keep(run, lambda acts: acts.reshape(*ids_RT.shape, -1))
        stop = start + ids_RT.shape[1]
        return [_Stretch(start, stop, tuple(tensor[:, :, row] for tensor in kept)) for row in range(len(rows))]


def _packed_rows(exchanges: list[Tokens]) -> deque[PackedRow]:
    """A token is kept if its own exchange stores it, or a later one that shares it."""
    rows: deque[PackedRow] = deque()
    for tokens in reversed(exchanges):
        first = tokens.opening
        if rows and rows[0].first < min(first, common_length(tokens.ids, rows[0].ids)):
            first = rows[0].first
        rows.appendleft(PackedRow(tokens.ids, first))
    return rows


def padded_ids(rows: Sequence[np.ndarray]) -> Tensor:
    """[rows, tokens], with each row's last id repeated to the length of the longest."""
    longest = max(map(len, rows))
    padded = [np.pad(ids, (0, longest - len(ids)), "edge") for ids in rows]
    return torch.from_numpy(np.stack(padded)).long()
