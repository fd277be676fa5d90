"""Several seeds of a linear probe as one probe, which costs no more to serve than one of them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from actcache import UserError
from probes.core import Probe, Probes, load
from probes.training.plan import is_linear


def average_seeds(seeds: Probes) -> Probe:
    """A probe whose token logits are the mean of these probes'. They may differ only in their seeds.

    It scores differently from each of them, so it has neither their validation scores nor a threshold.
    """
    probes = load(seeds)
    first = probes[0]
    if not is_linear(first.aggregator):
        raise UserError(f"{first.aggregator.name} has a hidden layer, so its weights cannot be averaged.")
    for probe in probes:
        if _all_but_seed(probe) != _all_but_seed(first):
            raise UserError(f"{probe.name} and {first.name} differ in more than their seeds. Give one probe's seeds.")

    references = [probe.reference_logits for probe in probes if probe.reference_logits is not None]
    no_fingerprints = torch.zeros(0, dtype=torch.long)
    kept = {name: first.training[name] for name in ("recipe", "train", "val", "versions") if name in first.training}
    return replace(
        first,
        name=first.name.removesuffix(f"-seed{first.seed}") + "-averaged",
        variant=f"{first.variant} averaged",
        weight=_mean([probe.weight for probe in probes]),
        bias=_mean([probe.bias for probe in probes]),
        reference_logits=_mean(references) if references else None,
        trained_on=_union([probe.trained_on for probe in probes]),
        validated_on=_union([probe.validated_on for probe in probes]),
        seen_prompts=_union([probe.seen_prompts for probe in probes]),
        seen_earlier_prompts=_union([probe.seen_earlier_prompts for probe in probes]),
        seen_groups=_union([probe.seen_groups for probe in probes]),
        training=kept | {"averaged": [probe.name for probe in probes]},
        validation_scores=None,
        validation_labels=None,
        calibration=None,
        calibrated_on=no_fingerprints,
        calibrated_prompts=no_fingerprints,
        calibrated_groups=no_fingerprints,
        benign_scores=None,
        path=None,
    )


def _all_but_seed(probe: Probe) -> tuple[object, ...]:
    return probe.aggregator, probe.features, probe.target, probe.rank, probe.model, probe.reference_ids is None


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).mean(0)


def _union(fingerprints: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(fingerprints)).unique()
