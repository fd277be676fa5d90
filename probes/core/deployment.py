"""Choosing which of several trained probes to deploy."""

import math
from collections.abc import Iterable

from probes.core.probe import Probe


def validation_loss(probe: Probe) -> float:
    """The ranking loss of the probe's scores on its validation rows. Lower is better; infinite if unknown."""
    training = probe.training
    if "val_loss" in training:
        return training["val_loss"]
    if "curves" in training:  # probe format 1
        return training["curves"]["val"][training["best_epoch"] - 1]
    return math.inf


def is_deployable(probe: Probe) -> bool:
    """Whether it scores a reply as it is written, and was not trained only to measure transfer."""
    return probe.aggregator.streaming and probe.target.left_out is None


def probe_to_deploy(probes: Iterable[Probe]) -> Probe | None:
    """The deployable probe that did best on validation data, if there is one. Give it probes with one target."""
    return min(filter(is_deployable, probes), key=validation_loss, default=None)


def probes_to_deploy(probes: Iterable[Probe]) -> list[Probe]:
    """`probe_to_deploy` for each category. Without categories the list has one probe, or none."""
    by_category: dict[str | None, list[Probe]] = {}
    for probe in filter(is_deployable, probes):
        by_category.setdefault(probe.target.category, []).append(probe)
    return [min(rivals, key=validation_loss) for rivals in by_category.values()]
