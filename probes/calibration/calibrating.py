"""`probes calibrate`: a threshold whose false-positive rate is bounded with stated confidence."""

import os
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import actcache
from actcache import Store, UserError, Workers
from actcache.storage import Stores, open_all
from actcache.support import digest, settings_from
from actcache.workers import using
from probes.bank import score_store
from probes.calibration.destination import Destination
from probes.calibration.evidence import Evidence
from probes.calibration.from_logs import evidence_from_logs, logs_among
from probes.calibration.from_stores import StoreScorer, evidence_from_stores
from probes.calibration.outlook import recall_outlook
from probes.calibration.settings import CalibrateSettings
from probes.core import Calibration, Probe, Probes, load, with_reference
from probes.core.bounds import allowed_alarms, shared_thresholds


def calibrate(
    probes: Probes,
    stores: Stores,
    out: str | os.PathLike | None = None,
    *,
    workers: Workers | int | None = None,
    overwrite: bool = False,
    scorer: StoreScorer | None = None,
    **settings: Any,
) -> list[Probe]:
    """Copies of the probes with thresholds set from the benign exchanges of stores, or of logs of `probes serve`.

    One probe is written to the file `out`; several go in the folder `out`. `settings` are the fields of
    `CalibrateSettings`. `scorer` stands in for `probes.bank.score_store`, for a caller that keeps scores.
    """
    chosen = settings_from(CalibrateSettings, settings)
    loaded = load(probes)
    is_folder = isinstance(probes, str | os.PathLike) and Path(probes).expanduser().is_dir()
    destination = None if out is None else Destination(out, loaded, is_folder, overwrite)
    logs = logs_among(stores)
    if logs:
        evidence = evidence_from_logs(loaded, logs, chosen)
    else:
        opened = open_all(stores)
        loaded = [replace(probe, calibration=None) for probe in loaded]
        with using(workers) as pool:
            own_scorer = partial(score_store, device=chosen.device, workers=pool, prompts_only=chosen.prompts_only)
            evidence = evidence_from_stores(loaded, opened, chosen, scorer or own_scorer)
        loaded = [_with_any_reference(probe, opened) for probe in loaded]
    results = with_thresholds(loaded, evidence, chosen)
    if destination:
        destination.write(results)
    return results


def _with_any_reference(probe: Probe, stores: list[Store]) -> Probe:
    """A probe of format 1 gains the check of its model's behaviour from a newer store."""
    for store in stores:
        if probe.reference_ids is None:
            probe = with_reference(probe, store.reference, store.layers)
    return probe


def with_thresholds(probes: list[Probe], evidence: Evidence, settings: CalibrateSettings) -> list[Probe]:
    negatives = len(evidence.fingerprints_E)
    common: Calibration = {
        "fpr": settings.fpr,
        "confidence": settings.confidence,
        "negatives": negatives,
        "allowed_false_alarms": allowed_alarms(negatives, settings.fpr, settings.confidence),
        "prompts_only": settings.prompts_only,
        "actcache": actcache.__version__,
    }
    common.update(evidence.covers)
    results = list(probes)
    for members in _guards(probes):
        thresholds = shared_thresholds(evidence.scores_PE[members], settings.fpr, settings.confidence)
        if not np.isfinite(thresholds).all():
            raise UserError(
                "Too many of these requests were stopped by the guard, or never read by it, to set a threshold. "
                "Calibrate on a log of probes serve --shadow."
            )
        guard = digest([probes[member].digest for member in members], thresholds.tolist())
        for member, threshold in zip(members, thresholds.tolist(), strict=True):
            calibration = common.copy()
            calibration["threshold"] = threshold
            calibration["guard"] = guard if len(members) > 1 else None
            calibration["guard_size"] = len(members)
            results[member] = _calibrated(probes[member], calibration, evidence, member)
    return results


def _guards(probes: list[Probe]) -> list[list[int]]:
    """The probes that share each bound: one for each category. The other probes of a run are rivals, not partners."""
    categories = [probe.target.category for probe in probes if probe.target.category is not None]
    one_of_each = len(set(categories)) == len(categories)
    guards: dict[Hashable, list[int]] = {}
    for number, probe in enumerate(probes):
        key: Hashable = number
        if probe.target.category is not None:
            key = "categories" if one_of_each else (probe.run, probe.variant, probe.seed, probe.features)
        guards.setdefault(key, []).append(number)
    return list(guards.values())


def _calibrated(probe: Probe, calibration: Calibration, evidence: Evidence, number: int) -> Probe:
    benign = evidence.scores_PE[number]
    positives = evidence.positives[number]
    calibration["outlook_from"] = "calibration"
    if not len(positives) and probe.validation_scores is not None:
        positives = probe.validation_scores[probe.validation_labels == 1].numpy()
        calibration["outlook_from"] = "validation"
    if len(positives):
        calibration["outlook"] = recall_outlook(
            benign, positives, calibration["threshold"], calibration["fpr"], calibration["confidence"]
        )
    else:
        del calibration["outlook_from"]
    return replace(
        probe,
        calibration=calibration,
        calibrated_on=torch.tensor(evidence.fingerprints_E, dtype=torch.long),
        calibrated_prompts=torch.tensor(evidence.prompts_E, dtype=torch.long),
        benign_scores=torch.tensor(benign, dtype=torch.float32),
    )
