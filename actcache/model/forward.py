"""Runs exchanges through a model in cheap batches, computing each shared prefix once. Shapes: R rows, T tokens."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from actcache.errors import UserError
from actcache.model.configs import rope_switch
from actcache.model.sites import check_hooks, collect, known_sites, run_layers
from actcache.model.tokens import Tokens
from actcache.support.batching import cut_batches
from actcache.support.terminal import log

Kept = tuple[Tensor, ...]
# Turns the activations [rows, tokens, hidden] of one site and layer into tensors [rows, tokens, ...] to keep.
Reducer = Callable[[str, int, Tensor], Kept]


class BatchSize(NamedTuple):
    budget: int  # padded tokens that a batch may hold
    overhead: int  # the tokens' worth of time that one more batch costs


CPU_BATCH = BatchSize(budget=1024, overhead=96)
GPU_BATCH = BatchSize(budget=8192, overhead=512)


class _Prefix(NamedTuple):
    cache: Any  # its keys and values
    kept: Kept


@torch.inference_mode()
def _repeated(cache: Any, rows: int, device: torch.device) -> Any:
    cache = copy.deepcopy(cache)
    cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=device))
    return cache


def _can_share(model: Any) -> bool:
    """Whether going on from a cached prefix gives what one pass gives. Some recurrent layers start afresh."""
    site = known_sites(model)[0]  # attention shows a difference best
    ids_RT = torch.arange(3, 15).repeat(2, 1)
    try:
        cache = DynamicCache(config=model.config)
        collect(model, ids_RT[:1, :6], [site], cache=cache)
        resumed = collect(model, ids_RT[:, 6:], [site], cache=_repeated(cache, 2, model.device))[site]
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        return False
    whole = collect(model, ids_RT, [site])[site][:, 6:]
    tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps)
    return bool((resumed - whole).norm() <= tolerance * whole.norm())


class Backbone:
    """A model that has been checked. Each site is checked when it is first asked for."""

    def __init__(self, model: Any, sites: Sequence[str] = ("resid",)) -> None:
        self.model = model
        self._checked: set[str] = set()
        self.check(sites)
        self.shares = _can_share(model)

    def check(self, sites: Sequence[str]) -> None:
        if not self._checked.issuperset(sites):
            check_hooks(self.model, sites)
            self._checked.update(sites)


class Forward:
    """One kind of pass: which activations are wanted, and what is kept of each."""

    def __init__(
        self,
        backbone: Backbone,
        sites: Sequence[str],
        layers: Sequence[int],
        reduce: Reducer,
        batch_tokens: int | None = None,
    ) -> None:
        backbone.check(sites)
        self.model = backbone.model
        self.shares = backbone.shares
        self.sites = sites
        self.layers = layers
        self.reduce = reduce
        on_cpu = self.model.device.type == "cpu"
        size = CPU_BATCH if on_cpu else GPU_BATCH
        self.budget = batch_tokens or size.budget
        self.overhead = size.overhead
        self._rope_switch = rope_switch(self.model.config)
        self._prefix = lru_cache(maxsize=2 if on_cpu else 4)(self._run_prefix)

    def _runs_alone(self, tokens: Tokens) -> bool:
        """A row past the switch changes the rotary embedding of its whole batch, and of its own prefix."""
        return self._rope_switch is not None and len(tokens.ids) > self._rope_switch

    def batches(self, exchanges: Sequence[Tokens]) -> Iterator[list[Tokens]]:
        """Runs of consecutive exchanges. They should come ordered by prefix, then longest first."""
        usable = [
            tokens if self.shares and not self._runs_alone(tokens) else tokens._replace(shared=0)
            for tokens in exchanges
        ]
        for _, members in groupby(usable, lambda tokens: (tokens.prefix, self._runs_alone(tokens))):
            group = list(members)
            if self._runs_alone(group[0]):
                yield from ([tokens] for tokens in group)
            else:
                yield from self._cut(group)

    def _cut(self, group: list[Tokens]) -> Iterator[list[Tokens]]:
        shared = group[0].shared
        own_lengths = [len(tokens.ids) - shared for tokens in group]
        # The longest of the rows from here on is the padded length, whatever their order.
        padded_lengths = np.maximum.accumulate(own_lengths[::-1])[::-1]
        # Each row holds its own copy of the prefix's keys and values, which costs about a tenth as much.
        for batch in cut_batches(padded_lengths + shared // 10, self.budget, self.overhead):
            yield group[batch]

    def run(self, exchanges: Sequence[Tokens]) -> Iterator[list[Kept]]:
        """For each exchange, its stored tokens in one or two pieces of tensors [sites, layers, tokens, ...]."""
        for batch in self.batches(exchanges):
            yield from self._run_batch(batch)

    def _run_batch(self, batch: list[Tokens]) -> Iterator[list[Kept]]:
        try:
            pieces = self._pieces_of(batch)
        except torch.OutOfMemoryError:
            pieces = None  # retried below, once the traceback has let go of its tensors
        yield from self._retry(batch) if pieces is None else pieces

    def _pieces_of(self, batch: list[Tokens]) -> list[list[Kept]]:
        shared = batch[0].shared
        prefix = self._prefix(batch[0].prefix) if shared else _Prefix(cache=None, kept=())
        cache = _repeated(prefix.cache, len(batch), self.model.device) if shared else None
        kept = self._run_ids([tokens.ids[shared:] for tokens in batch], cache)
        exchanges = []
        for row, tokens in enumerate(batch):
            pieces = []
            if shared > tokens.opening:
                pieces.append(tuple(tensor[:, :, 0, tokens.opening :] for tensor in prefix.kept))
            own = slice(max(0, tokens.opening - shared), len(tokens.ids) - shared)
            pieces.append(tuple(tensor[:, :, row, own] for tensor in kept))
            exchanges.append(pieces)
        return exchanges

    def _retry(self, batch: list[Tokens]) -> Iterator[list[Kept]]:
        longest = max(len(tokens.ids) for tokens in batch)
        if len(batch) == 1:
            raise UserError(
                f"Out of GPU memory on a single exchange of {longest} tokens. "
                "Use a larger GPU or --device spread, or extract to a new store with fewer sites or --max-tokens."
            )
        self.budget = min(self.budget, len(batch) * longest // 2)
        log.warning(f"Out of GPU memory: going on with batches of {self.budget} tokens.")
        torch.cuda.empty_cache()
        half = len(batch) // 2
        yield from self._run_batch(batch[:half])
        yield from self._run_batch(batch[half:])

    def _run_prefix(self, prefix: bytes) -> _Prefix:
        cache = DynamicCache(config=self.model.config)
        kept = self._run_ids([np.frombuffer(prefix, np.int32)], cache)
        return _Prefix(cache=cache, kept=kept)

    def _run_ids(self, rows: list[np.ndarray], cache: Any) -> Kept:
        """Tensors [sites, layers, rows, tokens, ...]."""
        ids_RT = padded_ids(rows)
        device = self.model.device
        if device.type == "cuda":
            ids_RT = ids_RT.pin_memory()  # so that the copy does not wait for the batch before
        kept: list[Tensor] = []

        def receive(site: str, layer: int, acts: Tensor) -> None:
            reduced = self.reduce(site, layer, acts.to(device).reshape(*ids_RT.shape, -1))
            if not kept:
                kept.extend(tensor.new_empty(len(self.sites), len(self.layers), *tensor.shape) for tensor in reduced)
            for target, tensor in zip(kept, reduced, strict=True):
                target[self.sites.index(site), self.layers.index(layer)] = tensor

        run_layers(self.model, ids_RT, self.sites, self.layers, receive, cache)
        return tuple(kept)


def padded_ids(rows: Sequence[np.ndarray]) -> Tensor:
    """[rows, tokens], with each row's last id repeated to the length of the longest."""
    longest = max(map(len, rows))
    padded = [np.pad(ids, (0, longest - len(ids)), "edge") for ids in rows]
    return torch.from_numpy(np.stack(padded)).long()
