"""Runs exchanges through a model in cheap batches, computing each shared prefix once."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from actcache.errors import UserError
from actcache.model.sites import check_hooks, collect, run_layers
from actcache.model.tokens import Tokens
from actcache.support.batching import cut_batches
from actcache.support.terminal import log

# Turns the activations [rows, tokens, hidden] of one site and layer into tensors [rows, tokens, ...] to keep.
Reducer = Callable[[str, int, Tensor], tuple[Tensor, ...]]
Kept = tuple[Tensor, ...]

# Padded tokens that a batch may hold, and the tokens' worth of time that one more batch costs.
CPU_BATCH, GPU_BATCH = (1024, 96), (8192, 512)


def _repeated(cache: Any, rows: int, device: torch.device) -> Any:
    cache = copy.deepcopy(cache)
    cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=device))
    return cache


@torch.inference_mode()
def _can_share(model: Any) -> bool:
    """Whether going on from a cached prefix gives what one pass gives. Some recurrent layers start afresh."""
    ids_RT = torch.arange(3, 15).repeat(2, 1)
    try:
        collect(model, ids_RT[:1, :6], cache=(cache := DynamicCache(config=model.config)))
        resumed = collect(model, ids_RT[:, 6:], cache=_repeated(cache, 2, model.device))["attn"]
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    whole = collect(model, ids_RT)["attn"][:, 6:]
    return bool((resumed - whole).norm() <= max(1e-3, 8 * torch.finfo(model.dtype).eps) * whole.norm())


class Backbone:
    """A checked model."""

    def __init__(self, model: Any) -> None:
        check_hooks(model)
        self.model = model
        # These rotary embeddings change with a batch's length, so a row must not have company.
        rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
        self.alone = "longrope" in rope or "dynamic" in rope
        self.shares = not self.alone and _can_share(model)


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
        self.model, self.sites, self.layers, self.reduce = backbone.model, sites, layers, reduce
        budget, self.overhead = CPU_BATCH if self.model.device.type == "cpu" else GPU_BATCH
        self.budget = 1 if backbone.alone else batch_tokens or budget
        self.shares = backbone.shares
        self._prefix = lru_cache(2 if self.model.device.type == "cpu" else 4)(self._run_prefix)

    def batches(self, exchanges: Sequence[Tokens]) -> Iterator[list[Tokens]]:
        """Runs of consecutive exchanges. They should come ordered by prefix, then longest first."""
        if not self.shares:
            exchanges = [tokens._replace(shared=0) for tokens in exchanges]
        for _, members in groupby(exchanges, lambda tokens: tokens.prefix):
            group = list(members)
            # The running maximum is the padded length whatever the order.
            lengths = np.maximum.accumulate([len(tokens.ids) - tokens.shared for tokens in group][::-1])[::-1]
            # Each row holds its own copy of the prefix's keys and values, which costs about a tenth as much.
            for batch in cut_batches(lengths + group[0].shared // 10, self.budget, self.overhead):
                yield group[batch]

    def run(self, exchanges: Sequence[Tokens]) -> Iterator[list[Kept]]:
        """For each exchange, its stored tokens in one or two pieces of tensors [sites, layers, tokens, ...]."""
        for batch in self.batches(exchanges):
            yield from self._run_batch(batch)

    def _run_batch(self, batch: list[Tokens]) -> Iterator[list[Kept]]:
        shared = batch[0].shared
        kept: Kept | None
        try:
            cache, prefix = self._prefix(batch[0].prefix) if shared else (None, ())
            with torch.inference_mode():
                cache = _repeated(cache, len(batch), self.model.device) if shared else None
            kept = self._run_ids([tokens.ids[shared:] for tokens in batch], cache)
        except torch.OutOfMemoryError:
            kept = cache = None  # retried below, once the traceback has let go of its tensors
        if kept is None:
            yield from self._retry(batch)
            return
        for row, tokens in enumerate(batch):
            own = slice(max(0, tokens.opening - shared), len(tokens.ids) - shared)
            pieces = [tuple(tensor[:, :, 0, tokens.opening :] for tensor in prefix)] if shared > tokens.opening else []
            yield [*pieces, tuple(tensor[:, :, row, own] for tensor in kept)]

    def _retry(self, batch: list[Tokens]) -> Iterator[list[Kept]]:
        if len(batch) == 1:
            raise UserError(
                f"Out of GPU memory on a single exchange of {len(batch[0].ids)} tokens. "
                "Use a larger GPU or --device spread, or extract to a new store with fewer sites or --max-tokens."
            )
        self.budget = min(self.budget, max(1, len(batch) * max(len(tokens.ids) for tokens in batch) // 2))
        log.warning(f"Out of GPU memory: going on with batches of {self.budget} tokens.")
        torch.cuda.empty_cache()
        yield from self._run_batch(batch[: len(batch) // 2])
        yield from self._run_batch(batch[len(batch) // 2 :])

    def _run_prefix(self, prefix: bytes) -> tuple[Any, Kept]:
        cache = DynamicCache(config=self.model.config)
        return cache, self._run_ids([np.frombuffer(prefix, np.int32)], cache)

    def _run_ids(self, rows: list[np.ndarray], cache: Any) -> Kept:
        """Tensors [sites, layers, rows, tokens, ...]."""
        ids_RT = padded_ids(rows)
        kept: list[Tensor] = []

        def receive(site: str, layer: int, acts: Tensor) -> None:
            reduced = self.reduce(site, layer, acts.to(self.model.device).reshape(*ids_RT.shape, -1))
            if not kept:
                kept.extend(tensor.new_empty(len(self.sites), len(self.layers), *tensor.shape) for tensor in reduced)
            for target, tensor in zip(kept, reduced, strict=True):
                target[self.sites.index(site), self.layers.index(layer)] = tensor

        run_layers(self.model, ids_RT, self.sites, self.layers, receive, cache)
        return tuple(kept)


def padded_ids(rows: Sequence[np.ndarray]) -> Tensor:
    longest = max(map(len, rows))
    return torch.from_numpy(np.stack([np.pad(ids, (0, longest - len(ids)), "edge") for ids in rows])).long()
