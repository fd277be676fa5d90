"""Which probes to deploy, and the thresholds under which their bound holds for all of them at once."""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
import torch

from actcache import UserError
from actcache.support import log
from probes.core.bounds import negatives_needed, shared_thresholds, threshold_for
from probes.core.features import check_model
from probes.core.probe import Probe, Probes, load


class Guard:
    """Streaming probes of one model. An exchange is flagged when any of them is above its entry in `thresholds`.

    With `shadow`, a probe needs no threshold, and one that has none never flags.
    With `share_bound=False`, each probe keeps its own threshold, so their false-positive rates add up.
    """

    def __init__(self, probes: Probes, shadow: bool = False, share_bound: bool = True) -> None:
        self.probes = load(probes)
        self.shadow = shadow
        for probe in self.probes:
            check_model(probe.model, self.probes[0].model, f"The probe {probe.name}")
            if not probe.aggregator.streaming:
                raise UserError(
                    f"{probe.name} needs the whole exchange. Use a streaming probe, such as turn-attention."
                )
            if probe.threshold is None and not shadow:
                raise UserError(
                    f"{probe.name} has no threshold. Run probes calibrate on it first, or score in shadow mode."
                )
        self.template_options = _common_template_options(self.probes)
        self.thresholds = torch.tensor(self._thresholds(share_bound), dtype=torch.float32)

    @property
    def reply_limit(self) -> int | None:
        """The longest reply, in tokens, that the thresholds cover. None if they set no limit."""
        limits = [probe.calibration.get("reply_tokens") for probe in self.probes if probe.calibration]
        return min((limit for limit in limits if limit is not None), default=None)

    def _thresholds(self, share_bound: bool) -> list[float]:
        own = [math.inf if probe.threshold is None else probe.threshold for probe in self.probes]
        if not share_bound or len(own) == 1 or math.inf in own or _set_together(self.probes):
            return own
        if any(probe.benign_scores is None for probe in self.probes):
            log.warning(
                "Some of these probes do not record their benign scores, so each keeps its own threshold and their "
                "false-positive rates add up. Calibrate them again to share the bound."
            )
            return own
        shared = _thresholds_from_records(self.probes)
        if shared is not None:
            return np.maximum(own, shared).tolist()
        if self.shadow:
            return own
        raise UserError(
            "These probes were calibrated on different exchanges, too few for them to share one bound. Calibrate them "
            "on the same ones, or turn off share_bound to let their false-positive rates add up."
        )


def template_options_of(probe: Probe) -> dict[str, Any]:
    """Those that its threshold was set under, or else those that it was trained under."""
    return (probe.calibration or {}).get("template_options", probe.template_options)


def _common_template_options(probes: list[Probe]) -> dict[str, Any]:
    options = template_options_of(probes[0])
    for probe in probes:
        if template_options_of(probe) != options:
            raise UserError(
                f"{probes[0].name} expects the template options {options}, and {probe.name} expects "
                f"{template_options_of(probe)}. Calibrate both on a store with the options that you serve."
            )
    return options


def _set_together(probes: list[Probe]) -> bool:
    guards = {(probe.calibration or {}).get("guard") for probe in probes}
    return len(guards) == 1 and None not in guards


def _thresholds_from_records(probes: list[Probe]) -> np.ndarray | None:
    """Thresholds that give the whole guard the loosest of its probes' bounds, if their benign scores suffice."""
    calibrations = [probe.calibration for probe in probes if probe.calibration]
    fpr = max(calibration["fpr"] for calibration in calibrations)
    confidence = min(calibration["confidence"] for calibration in calibrations)
    rows = [probe.calibrated_on.numpy() for probe in probes]
    scores = [np.asarray(probe.benign_scores) for probe in probes]

    common = reduce(np.intersect1d, rows)
    if len(common) >= negatives_needed(fpr, confidence):
        places = [np.intersect1d(common, own_rows, return_indices=True)[2] for own_rows in rows]
        scores_PE = np.stack([own[place] for own, place in zip(scores, places, strict=True)])
        return shared_thresholds(scores_PE, fpr, confidence)

    # With no exchanges in common, each probe gets an equal part of the rate and of the risk of being wrong.
    fpr_each = fpr / len(probes)
    confidence_each = 1 - (1 - confidence) / len(probes)
    if min(map(len, scores)) >= negatives_needed(fpr_each, confidence_each):
        return np.array([threshold_for(own, fpr_each, confidence_each) for own in scores])
    return None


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
