"""Scoring a store with trained probes, in one pass for all that read the same features."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache import Store, UserError, Workers
from actcache.support import pick_device, progress
from probes.aggregators import Padding, Streaming
from probes.aggregators.windowed import Windowed
from probes.bank.bank import Bank, Group, Weights
from probes.bank.feed import Feed
from probes.bank.schedule import Dataset
from probes.core.probe import Probe


class Scores(NamedTuple):
    """Arrays [probes, exchanges], NaN where a measure does not apply."""

    score: np.ndarray
    flagged_at: np.ndarray  # tokens read when a calibrated streaming probe first flags
    logit_variance: np.ndarray  # of the windows
    probability_variance: np.ndarray


def check_store(probes: Sequence[Probe], store: Store) -> None:
    for features, model in {(probe.features, probe.model) for probe in probes}:
        features.check(store, model)


def _banks(probes: Sequence[Probe], store: Store, device: str) -> Iterator[tuple[list[int], Bank, Dataset]]:
    check_store(probes, store)
    for features in dict.fromkeys(probe.features for probe in probes):
        numbers = [number for number, probe in enumerate(probes) if probe.features == features]
        numbers.sort(key=lambda number: repr(probes[number].aggregator))
        members, dataset = [probes[number] for number in numbers], Dataset([store], features)
        with Feed([dataset], pick_device(device)) as feed:
            weights = [Weights(probe.weight, probe.bias, probe.head) for probe in members]
            yield numbers, Bank([probe.aggregator for probe in members], weights, feed), dataset


def _variance(values_PET: Tensor, mask_ET: Tensor) -> Tensor:
    weights_ET = mask_ET / mask_ET.sum(-1, keepdim=True)
    return ((values_PET - (values_PET * weights_ET).sum(-1, keepdim=True)).square() * weights_ET).sum(-1)


def _measures(thresholds_P: Tensor, group: Group, values_PVET: Tensor, padding: Padding) -> Tensor:
    aggregator = group.aggregator
    score_PE = aggregator.score(values_PVET, padding)
    flagged_PE = logit_PE = probability_PE = torch.full_like(score_PE, torch.nan)
    if isinstance(aggregator, Streaming):
        mask_ET = padding.mask(aggregator.warm_up)
        above_PET = (aggregator.running(values_PVET, padding) > thresholds_P[group.probes, None, None]) & mask_ET
        flagged_PE = torch.where(above_PET.any(-1), above_PET.byte().argmax(-1) + 1, flagged_PE)
    if isinstance(aggregator, Windowed):
        windows_PET = aggregator.all_windows(values_PVET, padding)
        logit_PE, probability_PE = _variance(windows_PET, mask_ET), _variance(windows_PET.sigmoid(), mask_ET)
    return torch.stack([score_PE, flagged_PE, logit_PE, probability_PE], -1)


def _score(probes: Sequence[Probe], device: str, store: Store, advance: Callable[[int], object] = int) -> np.ndarray:
    table = np.empty((len(probes), len(store), len(Scores._fields)), np.float32)
    for numbers, bank, dataset in _banks(probes, store, device):
        thresholds = [np.inf if probes[number].threshold is None else probes[number].threshold for number in numbers]
        measure = partial(_measures, torch.tensor(thresholds, device=bank.device))
        table[numbers] = bank.table(dataset, measure, len(Scores._fields), advance=advance).cpu().numpy()
    return table


def score_store(probes: Sequence[Probe], store: Store, device: str = "auto", workers: Workers | None = None) -> Scores:
    passes = len({probe.features for probe in probes})
    with progress(f"Scoring {store.name}", passes * int(store.array("length").sum())) as bar:
        if workers and workers.is_cluster:
            # Each task carries the probes, so there are few.
            shares = store.array("part") % (2 * len(workers.addresses))
            table = np.empty((len(probes), len(store), len(Scores._fields)), np.float32)
            views = [store.select(np.flatnonzero(shares == share)) for share in np.unique(shares)]
            places = {id(view): shares == share for view, share in zip(views, np.unique(shares), strict=True)}
            for view, scored in workers.map(partial(_score, probes, device), views):
                table[:, places[id(view)]] = scored
                bar.update(passes * int(view.array("length").sum()))
        else:
            table = _score(probes, device, store, bar.update)
    scores = Scores(*np.moveaxis(table.astype(float), 2, 0))
    if not np.isfinite(scores.score).all():
        raise UserError(f"A probe gave a non-finite score on {store.name}. Fit it again with a lower --lr.")
    return scores


class Trace(NamedTuple):
    """One probe over one exchange, for each stored token; NaN where the probe skips a token's role."""

    logit: np.ndarray
    running: np.ndarray  # of a streaming probe; NaN before it counts, and throughout for the other probes


def _traces(group: Group, values_PVET: Tensor, padding: Padding) -> Tensor:
    running_PET = torch.full_like(values_PVET[:, 0], torch.nan)
    if isinstance(aggregator := group.aggregator, Streaming):
        running_PET = torch.where(
            padding.mask(aggregator.warm_up), aggregator.running(values_PVET, padding), running_PET
        )
    return torch.stack([values_PVET[:, 0], running_PET], 2)


def trace_store(probes: Sequence[Probe], store: Store, device: str = "auto") -> list[list[Trace]]:
    """A trace for each probe and exchange. Meant for a few exchanges."""
    tables = [np.full((len(probes), 2, length), np.nan) for length in store.array("length")]
    for numbers, bank, dataset in _banks(probes, store, device):
        for rows, traced_PE2T in bank.measure(dataset, _traces):
            for row, traced_P2T in zip(rows, traced_PE2T.cpu().numpy().swapaxes(0, 1), strict=True):
                kept = np.flatnonzero(dataset.features.keeps(store[row].role_indices))
                tables[row][np.ix_(np.array(numbers), np.arange(2), kept)] = traced_P2T[..., : len(kept)]
    return [[Trace(*table[number]) for table in tables] for number in range(len(probes))]
