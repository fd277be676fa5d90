"""The section that times other ways to cache and to train, on a CPU, each on a sample and in its faster dtype."""

import os
import random
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

import actcache
from actcache import Store
from benchmarks.epochs import LARGE_STEPS, ON_HOST, warm_epochs
from benchmarks.timing import Work, files_in, race, seconds
from benchmarks.workbench import Workbench, tokens_of

SAMPLE_ROWS = 320
LOOP_BATCH = 32
MANY = 25  # probes
DTYPES = ("bfloat16", "float32")


def peers(bench: Workbench) -> None:
    """A plain PyTorch loop, probelab and lmprobe."""
    if not (find_spec("probelab") and find_spec("lmprobe")):
        raise actcache.UserError("The peers are not installed. Run: pip install -r benchmarks/requirements.txt")
    if bench.shape or bench.device != "cpu":
        raise actcache.UserError("The peers are timed on a CPU with a real model. Run: python -m benchmarks cpu")
    rows = random.Random(0).sample(bench.rows, min(SAMPLE_ROWS, len(bench.rows)))
    sample = bench.extract(rows, encoding="bf16").store
    whole = sample.decode("attn", 0, sample.manifest.total("chunks") * sample.chunk_tokens).flatten(1).bfloat16()
    acts = [
        whole[start : start + length] for start, length in zip(*map(sample.array, ("start", "length")), strict=True)
    ]
    labels = torch.from_numpy(sample.labels).long()
    softmax = {"aggregators": "softmax", "seeds": 1}
    one = _compare(bench, "One softmax probe / a plain loop", softmax, _plain_loops(acts, labels, probes=1), sample)
    title = f"{MANY} softmax probes / a loop that trains them all at once"
    many = _compare(bench, title, softmax | {"seeds": MANY}, _plain_loops(acts, labels, probes=MANY), sample)
    bench.sheet.figure(f"{MANY} softmax probes / a loop that trains them in turn", MANY * many.ours / one.theirs)
    rolling = {f"probelab's RollingAttention, {dtype}": _probelab(acts, labels, dtype) for dtype in DTYPES}
    _compare(bench, "RMAttn / probelab's", {"aggregators": "rmattn", "seeds": 1}, rolling, sample)
    _compare_extraction(bench, rows[: len(rows) // 2])


class Speeds(NamedTuple):
    """Tokens a second."""

    ours: float
    theirs: float


def _compare(bench: Workbench, title: str, settings: dict[str, Any], theirs: dict[str, Work], sample: Store) -> Speeds:
    """An epoch from RAM on both sides."""
    store = bench.full(bench.encodings[0]).store
    with warm_epochs(store, "cpu", ON_HOST, **settings, **LARGE_STEPS) as epochs:
        times = race(theirs | {"ours": epochs.train}, rounds=3)
    own_name = f"{settings['seeds']} × {settings['aggregators']}, full {bench.encodings[0]}"
    ours = bench.sheet.rate(own_name, tokens_of(store), times.pop("ours"))
    fastest = max(bench.sheet.rate(name, tokens_of(sample), taken) for name, taken in times.items())
    bench.sheet.figure(title, ours / fastest)
    return Speeds(ours, fastest)


def _plain_loops(acts: Sequence[Tensor], labels: Tensor, probes: int) -> dict[str, Work]:
    return {f"Plain loop, {probes} × softmax, {dtype}": _plain_loop(acts, labels, probes, dtype) for dtype in DTYPES}


def _plain_loop(acts: Sequence[Tensor], labels: Tensor, probes: int, dtype_name: str) -> Work:
    """An epoch of softmax probes, as one linear layer, on padded batches of [tokens, features] bucketed by length."""
    dtype = getattr(torch, dtype_name)
    linear = torch.nn.Linear(acts[0].shape[1], probes, dtype=dtype)
    optimiser = torch.optim.AdamW(linear.parameters(), lr=5e-5, fused=True)
    lengths = torch.tensor([len(each) for each in acts])

    def epoch() -> None:
        for rows in lengths.argsort().split(LOOP_BATCH):
            padded = pad_sequence([acts[row] for row in rows], batch_first=True).to(dtype)
            logits = linear(padded).float()
            is_padding = torch.arange(logits.shape[1]) >= lengths[rows, None]
            weights = logits.masked_fill(is_padding[..., None], -torch.inf).softmax(1)
            scores = (weights * logits).sum(1)
            optimiser.zero_grad()
            binary_cross_entropy_with_logits(scores, labels[rows, None].float().expand_as(scores)).backward()
            optimiser.step()

    return epoch


def _probelab(acts: Sequence[Tensor], labels: Tensor, dtype: str) -> Work:
    """An epoch from RAM. The fifth that it holds out counts as trained."""
    import probelab

    offsets = torch.tensor([0, *(len(each) for each in acts)]).cumsum(0)
    flat = torch.cat(list(acts))
    everything = torch.ones(len(flat), dtype=torch.bool)
    data = probelab.Activations(data=flat, dims="bsh", offsets=offsets, detection_mask=everything)

    def epoch() -> None:
        probelab.probes.RollingAttention(hidden_dim=100, n_epochs=1, device="cpu", cast=dtype).fit(data, labels)

    return epoch


def _compare_extraction(bench: Workbench, rows: list) -> None:
    """Every token's residual stream, with the model loaded. lmprobe gets the rendered texts, sorted by length."""
    folder = bench.new_path()
    os.environ["LMPROBE_CACHE_DIR"] = str(folder)
    import lmprobe

    ours = bench.extract(rows, sites="resid")
    all_ids = [exchange.table.tokens(exchange.row).ids.tolist() for exchange in ours.store]
    texts = sorted((ours.store.tokenizer.decode(ids, skip_special_tokens=False) for ids in all_ids), key=len)
    options = {"remote": False, "backend": "local", "device": "cpu", "dtype": bench.dtype}
    cache = lmprobe.UnifiedCache(bench.model_name, "all", compute_perplexity=False, cache_pooled=False, **options)
    cache.warmup(["Hello."], remote=False)
    theirs = seconds(lambda: cache.warmup(texts, remote=False, verify_cache=False))
    their_bytes = sum(path.stat().st_size for path in files_in(folder))
    bench.sheet.figure("Extraction of resid / lmprobe's", theirs / ours.seconds)
    bench.sheet.figure(
        "lmprobe's bytes / ours in int8", their_bytes / actcache.info(ours.store.files.location)["bytes"]
    )
