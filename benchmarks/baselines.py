"""What a user would do without actcache, each given its fair best."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

from actcache.model.forward import CPU_BATCH, GPU_BATCH, padded_ids
from actcache.model.sites import run_layers
from actcache.model.tokens import Tokens
from actcache.support.batching import cut_batches
from benchmarks.timing import Work, files_in, seconds


def plain_hooks(model: Any, exchanges: Sequence[Tokens], sites: Sequence[str]) -> None:
    """Recompute: sorted by length over the whole set, batched as ours are, no mask, no LM head, nothing copied."""
    rows = sorted((tokens.ids for tokens in exchanges), key=len, reverse=True)
    for batch in cut_batches([len(ids) for ids in rows], *(CPU_BATCH if model.device.type == "cpu" else GPU_BATCH)):
        kept: list[Tensor] = []
        run_layers(
            model,
            padded_ids(rows[batch]),
            sites,
            range(model.config.num_hidden_layers),
            lambda *seen, k=kept: k.append(seen[2]),
        )


def plain_loop(acts: Sequence[Tensor], labels: Tensor, dtype: torch.dtype, batch: int = 32) -> Work:
    """An epoch of one softmax probe on padded batches of bf16 [tokens, features] in RAM, bucketed by length."""
    probe = torch.nn.Linear(acts[0].shape[1], 1, dtype=dtype)
    optimiser = torch.optim.AdamW(probe.parameters(), 5e-5, fused=True)
    lengths = torch.tensor([len(each) for each in acts])

    def epoch() -> None:
        for rows in lengths.argsort().split(batch):
            logits = probe(pad_sequence([acts[row] for row in rows], batch_first=True).to(dtype))[..., 0].float()
            weights = logits.masked_fill(torch.arange(logits.shape[1]) >= lengths[rows, None], -torch.inf).softmax(1)
            optimiser.zero_grad()
            binary_cross_entropy_with_logits((weights * logits).sum(1), labels[rows].float()).backward()
            optimiser.step()

    return epoch


def probelab_rolling(acts: Sequence[Tensor], labels: Tensor, cast: str) -> Work:
    """An epoch of probelab's RollingAttention, from RAM. The fifth that it holds out counts as trained."""
    import probelab

    offsets = torch.tensor([0, *(len(each) for each in acts)]).cumsum(0)
    flat = torch.cat(list(acts))
    data = probelab.Activations(
        data=flat, dims="bsh", offsets=offsets, detection_mask=torch.ones(len(flat), dtype=torch.bool)
    )
    return lambda: probelab.probes.RollingAttention(hidden_dim=100, n_epochs=1, device="cpu", cast=cast).fit(
        data, labels
    )


def lmprobe_extract(model: str, texts: list[str], dtype: str, folder: Path) -> tuple[float, int]:
    """Seconds and bytes to cache every token's residual stream, sorted by length, with the model loaded."""
    os.environ["LMPROBE_CACHE_DIR"] = str(folder)
    import lmprobe

    options = {"remote": False, "backend": "local", "device": "cpu", "dtype": dtype}
    cache = lmprobe.UnifiedCache(model, "all", compute_perplexity=False, cache_pooled=False, **options)
    cache.warmup(["Hello."], remote=False)
    taken = seconds(lambda: cache.warmup(sorted(texts, key=len), remote=False, verify_cache=False))
    return taken, sum(path.stat().st_size for path in files_in(folder))
