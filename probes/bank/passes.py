"""One pass over a store for all the probes that read the same site and tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache import Store
from probes.bank.bank import Bank, Entry, conversions_for
from probes.bank.batches import Batches
from probes.bank.budget import Budget, block_tokens
from probes.bank.corpus import Corpus
from probes.bank.feed import Feed, Loaded
from probes.bank.schedule import BlockLimits, Schedule
from probes.bank.space import Space
from probes.bank.weights import Weights
from probes.core.features import Features
from probes.core.probe import Probe


class Pass(NamedTuple):
    corpus: Corpus
    numbers: list[int]  # of its probes, among all that are scored


class Seen(NamedTuple):
    """What one bank makes of one block."""

    bank: Bank
    numbers: np.ndarray  # of the bank's probes, among all that are scored
    loaded: Loaded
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


def run_pass(plan: Pass, probes: Sequence[Probe], device: torch.device) -> Iterator[Seen]:
    """Read each chunk once, and give every block to every bank."""
    corpus = plan.corpus
    if not len(corpus):
        return
    entries = {number: _entry(probes[number], corpus.features) for number in plan.numbers}
    on_all_layers = [number for number in plan.numbers if entries[number].layer is None]
    on_one_layer = [number for number in plan.numbers if entries[number].layer is not None]
    shares = [np.array(numbers) for numbers in (on_all_layers, on_one_layer) if numbers]
    schedule = Schedule(corpus)
    space = Space(corpus.features, corpus.stores[0].hidden)
    chunks = corpus.chunks(np.arange(len(corpus)))
    with Feed([schedule], len(chunks), device, Budget(), single_pass=True) as feed:
        conversions = conversions_for(space, feed)
        banks = [Bank([entries[number] for number in numbers], space, feed, conversions) for numbers in shares]
        folds = [bank.fold(corpus.stores[0].files.location) for bank in banks]
        columns = sum(len(bank.weights.bias) for bank in banks)
        limits = BlockLimits(chunks=feed.window, tokens=block_tokens(device, columns, probes=len(entries)))
        for loaded in feed.stream(corpus, schedule.in_order(np.ones(len(corpus), bool), limits)):
            batches = Batches(corpus, loaded, device, with_roles=any(bank.needs_roles for bank in banks))
            for bank, numbers, fold in zip(banks, shares, folds, strict=True):
                yield Seen(bank, numbers, loaded, batches, bank.values(bank.logits(loaded, fold), bank.weights.head))


def _entry(probe: Probe, features: Features) -> Entry:
    """The probe as part of a pass that may read more layers than it does."""
    weights = Weights(probe.weight, probe.bias, probe.head)
    if probe.features == features:
        return Entry(probe.aggregator, weights)
    if len(probe.features.layers) == 1:
        return Entry(probe.aggregator, weights, layer=probe.features.layers[0])
    columns, _, hidden = probe.weight.shape
    weight_CLH = torch.zeros(columns, len(features.planes), hidden)
    weight_CLH[:, [features.planes.index(plane) for plane in probe.features.planes]] = probe.weight
    return Entry(probe.aggregator, weights._replace(weight=weight_CLH))
