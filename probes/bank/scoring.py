"""Scoring a store with trained probes. Shapes: P probes, V values of a token, E exchanges, T tokens."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from actcache import Store, UserError, Workers
from actcache.support import pick_device, progress
from probes.aggregators import Streaming, Windowed
from probes.bank.bank import Group
from probes.bank.batches import Batch
from probes.bank.checks import check_store
from probes.bank.passes import plan_passes, run_pass
from probes.core.probe import Probe


class Scores(NamedTuple):
    """Arrays [probes, exchanges], NaN where a measure does not apply."""

    score: np.ndarray
    flagged_at: np.ndarray  # tokens read when a calibrated streaming probe first flags
    logit_variance: np.ndarray  # of the windows
    probability_variance: np.ndarray


class Trace(NamedTuple):
    """One probe over one exchange, for each stored token; NaN where the probe skips a token."""

    logit: np.ndarray
    running: np.ndarray  # of a streaming probe, at the tokens that count; NaN elsewhere, and for the other probes


def score_store(
    probes: Sequence[Probe],
    store: Store,
    device: str = "auto",
    workers: Workers | None = None,
    prompts_only: bool = False,
) -> Scores:
    """Each probe's score for each exchange, in one pass for all probes that read the same site and tokens.

    With `prompts_only`, and for any probe that was calibrated so, an exchange ends where its prompt does.
    """
    check_store(probes, store)
    tokens = sum(int(plan.corpus.lengths.sum()) for plan in plan_passes(probes, store, prompts_only))
    score = partial(_score_table, probes, device, prompts_only)
    with progress(f"Scoring {store.name}", tokens) as bar:
        if workers and workers.is_cluster:
            table_PEM = np.empty((len(probes), len(store), len(Scores._fields)), np.float32)
            # Each task carries the probes, so there are few.
            shares = store.array("part") % (2 * len(workers.addresses))
            rows_of_view = {store.select(np.flatnonzero(shares == n)): shares == n for n in np.unique(shares)}
            for view, scored_PEM in workers.map(score, list(rows_of_view)):
                table_PEM[:, rows_of_view[view]] = scored_PEM
                bar.update(tokens * len(view) // len(store))
        else:
            table_PEM = score(store, bar)
    scores = Scores(*np.moveaxis(table_PEM.astype(float), 2, 0))
    if not np.isfinite(scores.score).all():
        raise UserError(f"A probe gave a non-finite score on {store.name}. Fit it again with a lower --lr.")
    return scores


def _score_table(
    probes: Sequence[Probe], device: str, prompts_only: bool, store: Store, bar: tqdm | None = None
) -> np.ndarray:
    """[P, E, the fields of `Scores`]."""
    table_PEM = np.empty((len(probes), len(store), len(Scores._fields)), np.float32)
    thresholds = np.array([np.inf if probe.threshold is None else probe.threshold for probe in probes], np.float32)
    for plan in plan_passes(probes, store, prompts_only):
        for seen in run_pass(plan, probes, pick_device(device)):
            measure = partial(_measures, thresholds[seen.numbers])
            measured_PEM = torch.cat(list(seen.bank.measure(seen.values, seen.batches, measure)), 1)
            table_PEM[np.ix_(seen.numbers, seen.loaded.block.rows)] = measured_PEM.cpu().numpy()
            if bar:
                bar.update(len(seen.loaded.tokens) * len(seen.numbers) // len(plan.numbers))
    return table_PEM


def _measures(thresholds_P: np.ndarray, group: Group, values_PVET: Tensor, batch: Batch) -> Tensor:
    aggregator = group.aggregator
    padding = batch.padding
    score_PE = aggregator.score(values_PVET, padding)
    flagged_at_PE = logit_variance_PE = probability_variance_PE = torch.full_like(score_PE, torch.nan)
    own_thresholds_P = thresholds_P[group.extent.probes]
    if isinstance(aggregator, Streaming) and np.isfinite(own_thresholds_P).any():
        thresholds_P11 = torch.from_numpy(own_thresholds_P).to(score_PE.device)[:, None, None]
        above_PET = (aggregator.running(values_PVET, padding) > thresholds_P11) & aggregator.counted(padding)
        flagged_at_PE = torch.where(above_PET.any(-1), above_PET.byte().argmax(-1) + 1, flagged_at_PE)
    if isinstance(aggregator, Windowed):
        windows_PET = aggregator.all_windows(values_PVET, padding)
        counted_ET = aggregator.counted(padding)
        logit_variance_PE = _variance(windows_PET, counted_ET)
        probability_variance_PE = _variance(windows_PET.sigmoid(), counted_ET)
    return torch.stack([score_PE, flagged_at_PE, logit_variance_PE, probability_variance_PE], -1)


def _variance(values_PET: Tensor, mask_ET: Tensor) -> Tensor:
    weights_ET = mask_ET / mask_ET.sum(-1, keepdim=True)
    mean_PE1 = (values_PET * weights_ET).sum(-1, keepdim=True)
    return ((values_PET - mean_PE1).square() * weights_ET).sum(-1)


def score_tokens(probes: Sequence[Probe], store: Store, device: str = "auto") -> np.ndarray:
    """Each token's own logit, as float32 [probes, stored tokens of all rows in turn]; NaN where a probe skips it."""
    check_store(probes, store)
    logits_PN = np.full((len(probes), store.array("length").sum()), np.nan, np.float32)
    for plan in plan_passes(probes, store):
        for seen in run_pass(plan, probes, pick_device(device)):
            logits_PT = torch.cat([values_PVT[:, 0] for values_PVT in seen.values])
            logits_PN[np.ix_(seen.numbers, seen.loaded.tokens)] = logits_PT.cpu().numpy()
    return logits_PN


def trace_store(probes: Sequence[Probe], store: Store, device: str = "auto") -> list[list[Trace]]:
    """A trace for each probe and exchange. It is meant for a few exchanges."""
    check_store(probes, store)
    lengths = store.array("length")
    traces_P2N = np.full((len(probes), len(Trace._fields), lengths.sum()), np.nan)
    for plan in plan_passes(probes, store):
        for seen in run_pass(plan, probes, pick_device(device)):
            traced = seen.bank.measure(seen.values, seen.batches, _traces)
            pairs = zip(seen.batches.batches, traced, strict=True)
            traced_PT2 = torch.cat([traced_PET2[:, batch.padding.mask()] for batch, traced_PET2 in pairs], 1)
            for number, traced_T2 in zip(seen.numbers, traced_PT2.cpu().numpy(), strict=True):
                traces_P2N[number][:, seen.loaded.tokens] = traced_T2.T
    spans = [slice(end - length, end) for end, length in zip(np.cumsum(lengths), lengths, strict=True)]
    return [[Trace(*own_2N[:, span]) for span in spans] for own_2N in traces_P2N]


def _traces(group: Group, values_PVET: Tensor, batch: Batch) -> Tensor:
    aggregator = group.aggregator
    logits_PET = values_PVET[:, 0]
    running_PET = torch.full_like(logits_PET, torch.nan)
    if isinstance(aggregator, Streaming):
        counted_ET = aggregator.counted(batch.padding)
        running_PET = torch.where(counted_ET, aggregator.running(values_PVET, batch.padding), running_PET)
    return torch.stack([logits_PET, running_PET], -1)
