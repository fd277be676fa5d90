"""Scoring a store with trained probes, in one pass for all that read the same site and tokens.

Shapes: P probes, V values of a token, E exchanges, T tokens.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from actcache import Store, UserError, Workers
from actcache.model import ModelIdentity
from actcache.settings import layers_text
from actcache.support import pick_device, progress
from probes.aggregators import Streaming, Windowed
from probes.bank.bank import Bank, BankProbe, Batch, Batches, Group, conversions_for
from probes.bank.loader import Budget, LoadedBlock, Loader, block_tokens
from probes.bank.sampler import BlockLimits, Corpus, Sampler
from probes.bank.space import FeatureSpace, frame_of
from probes.bank.weights import Weights
from probes.core.features import Features, check_model
from probes.core.probe import Probe


def check_features(features: Features, store: Store, model: ModelIdentity) -> None:
    """Refuse a store that lacks these activations of that model. An adapter makes no difference."""
    check_model(store.model, model, f"The store {store.name}")
    if not set(features.sites) <= set(store.sites):
        raise UserError(
            f"The store {store.name} has the sites {','.join(store.sites)}, and {features.site} is needed. "
            "Extract it with that site."
        )
    if not set(features.layers) <= set(store.layers):
        raise UserError(
            f"The store {store.name} has the layers {layers_text(store.layers)}, "
            f"and {layers_text(features.layers)} are needed. Extract it with those layers."
        )


def check_store(probes: Sequence[Probe], store: Store) -> None:
    """Refuse a store on which any of the probes would not get its true score."""
    for features in dict.fromkeys(probe.features for probe in probes):
        readers = [probe for probe in probes if probe.features == features]
        for model in {probe.model for probe in readers}:
            check_features(features, store, model)
        if store.rank is None:
            continue
        frame = frame_of(store, features)
        for probe in readers:
            if not frame.holds(probe.weight):
                raise UserError(_too_narrow(probe, store))


def _too_narrow(probe: Probe, store: Store) -> str:
    could_be_narrow = probe.rank is not None and probe.rank > (store.rank or 0)
    wider = f"with --rank {probe.rank}" if could_be_narrow else "without --rank"
    return (
        f"The store {store.name} keeps {store.rank} directions of each layer, and the probe {probe.name} reads others, "
        f"so its scores there would be wrong. Extract the data {wider}, or fit the probe with --rank {store.rank}."
    )


class Scores(NamedTuple):
    """Arrays [probes, exchanges], NaN where a measure does not apply."""

    score: np.ndarray  # minus infinity where the probe reads no token, so that it never flags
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
    if not (scores.score < np.inf).all():
        raise UserError(f"A probe gave a non-finite score on {store.name}. Fit it again with a lower --lr.")
    return scores


def _score_table(
    probes: Sequence[Probe], device: str, prompts_only: bool, store: Store, bar: tqdm | None = None
) -> np.ndarray:
    """[P, E, the fields of `Scores`]."""
    table_PEM = np.full((len(probes), len(store), len(Scores._fields)), np.nan, np.float32)
    table_PEM[..., Scores._fields.index("score")] = -np.inf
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


class Pass(NamedTuple):
    corpus: Corpus
    numbers: list[int]  # of its probes, among all that are scored


class BlockValues(NamedTuple):
    """What one bank makes of one block."""

    bank: Bank
    numbers: np.ndarray  # of the bank's probes, among all that are scored
    loaded: LoadedBlock
    batches: Batches
    values: list[Tensor]  # for each of the bank's groups, [probes, values, tokens]


def plan_passes(probes: Sequence[Probe], store: Store, prompts_only: bool = False) -> list[Pass]:
    """A probe that was calibrated on prompts alone is scored on them alone, as it is when served."""
    alike = defaultdict(list)
    for number, probe in enumerate(probes):
        alike[probe.features.site, probe.features.roles, prompts_only or probe.prompts_only].append(number)
    passes = []
    for (site, roles, only_prompts), numbers in alike.items():
        layers = sorted({layer for number in numbers for layer in probes[number].features.layers})
        corpus = Corpus([store], Features(site, tuple(layers), roles), only_prompts)
        passes.append(Pass(corpus, sorted(numbers, key=lambda number: repr(probes[number].aggregator))))
    return passes


def run_pass(plan: Pass, probes: Sequence[Probe], device: torch.device) -> Iterator[BlockValues]:
    """Read each chunk once, and give every block to every bank."""
    corpus = plan.corpus
    if not len(corpus):
        return
    entries = {number: _entry(probes[number], corpus.features) for number in plan.numbers}
    on_all_layers = [number for number in plan.numbers if entries[number].layer is None]
    on_one_layer = [number for number in plan.numbers if entries[number].layer is not None]
    shares = [np.array(numbers) for numbers in (on_all_layers, on_one_layer) if numbers]
    sampler = Sampler(corpus)
    space = FeatureSpace(corpus.features, corpus.stores[0].hidden)
    chunks = corpus.chunks(np.arange(len(corpus)))
    with Loader([sampler], len(chunks), device, Budget(), single_pass=True) as loader:
        conversions = conversions_for(space, loader)
        banks = [Bank([entries[number] for number in numbers], space, loader, conversions) for numbers in shares]
        folds = [bank.fold(corpus.stores[0].files.location) for bank in banks]
        columns = sum(len(bank.weights.bias) for bank in banks)
        limits = BlockLimits(chunks=loader.window, tokens=block_tokens(device, columns, probes=len(entries)))
        for loaded in loader.stream(corpus, sampler.in_order(corpus.lengths > 0, limits)):
            batches = Batches(corpus, loaded, device, with_roles=any(bank.needs_roles for bank in banks))
            for bank, numbers, fold in zip(banks, shares, folds, strict=True):
                yield BlockValues(
                    bank, numbers, loaded, batches, bank.values(bank.logits(loaded, fold), bank.weights.head)
                )


def _entry(probe: Probe, features: Features) -> BankProbe:
    """The probe as part of a pass that may read more layers than it does."""
    weights = Weights(probe.weight, probe.bias, probe.head)
    if probe.features == features:
        return BankProbe(probe.aggregator, weights)
    if len(probe.features.layers) == 1:
        return BankProbe(probe.aggregator, weights, layer=probe.features.layers[0])
    columns, _, hidden = probe.weight.shape
    weight_CLH = torch.zeros(columns, len(features.planes), hidden)
    weight_CLH[:, [features.planes.index(plane) for plane in probe.features.planes]] = probe.weight
    return BankProbe(probe.aggregator, weights._replace(weight=weight_CLH))
