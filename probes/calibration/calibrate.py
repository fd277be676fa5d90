"""`probes calibrate`: a threshold whose false-positive rate is bounded with stated confidence."""

import os
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import numpy as np
import torch

import actcache
from actcache import Store, UserError, Workers
from actcache.storage import Stores, open_all
from actcache.support import digest, replace_file, settings_from
from actcache.workers import using
from probes.bank import score_store
from probes.calibration.config import CalibrateOptions, CalibrateSettings
from probes.calibration.evidence import Evidence
from probes.calibration.from_logs import evidence_from_logs, logs_among
from probes.calibration.from_stores import StoreScorer, evidence_from_stores
from probes.core import SUFFIX, Calibration, OutputFolder, Probe, Probes, load, with_reference
from probes.core.bounds import allowed_alarms, shared_thresholds
from probes.core.outputs import new_file
from probes.core.probe import CALIBRATION_RECORD

OUTLOOK_FACTORS = (1, 3, 10)
RUNNERS_UP = 5  # draws below the threshold that are recorded, to show what the highest ones cost


def calibrate(
    probes: Probes,
    stores: Stores,
    out: str | os.PathLike | None = None,
    *,
    workers: Workers | int | None = None,
    overwrite: bool = False,
    scorer: StoreScorer | None = None,
    **settings: Unpack[CalibrateOptions],
) -> list[Probe]:
    """Copies of the probes with thresholds set from the benign exchanges of stores, or of logs of `probes serve`.

    The model answers each benign row of a store, greedily and by sampling, unless the store has those replies.

    Args:
        probes: A run, a probe file, a `Probe`, or a list of these.
        stores: Stores or views; or logs.
        out: A file for one probe, or a folder for several. Nothing is written without it.
        workers: A number of local workers, or a `Workers` to share between calls.
        overwrite: Whether to replace what is at `out`.
        scorer: Stands in for `probes.bank.score_store`, for a caller that keeps scores.
        **settings: The options of `probes calibrate`.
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
        device = "auto" if chosen.device == "spread" else chosen.device
        loaded = [replace(probe, calibration=None) for probe in loaded]
        with using(workers) as pool, TemporaryDirectory(prefix="actcache-replies-") as scratch:
            own_scorer = partial(score_store, device=device, workers=pool, prompts_only=chosen.prompts_only)
            evidence = evidence_from_stores(loaded, opened, chosen, scorer or own_scorer, chosen.cache or scratch, pool)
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
    if evidence.names_PE is not None:
        highest = np.argsort(-benign, kind="stable")[: calibration["allowed_false_alarms"] + 1 + RUNNERS_UP]
        calibration["highest"] = [evidence.names_PE[number, draw] | {"score": float(benign[draw])} for draw in highest]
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
        calibrated_groups=torch.tensor(evidence.groups, dtype=torch.long),
        benign_scores=torch.tensor(benign, dtype=torch.float32),
    )


def recall_outlook(
    benign: np.ndarray, positives: np.ndarray, threshold: float, fpr: float, confidence: float
) -> list[dict[str, Any]]:
    """The share of these positives that is caught now, and an estimate of it with several times the negatives.

    To be sure of its bound from n negatives, a threshold aims at a rate of (k + 1) / (n + 1), below `fpr`. With more
    it aims closer to `fpr`, and the benign scores at hand show how far the threshold would fall.
    """

    def aimed_rate(negatives: int) -> float:
        return (allowed_alarms(negatives, fpr, confidence) + 1) / (negatives + 1)

    highest_first = np.sort(benign)[::-1].clip(min=-1e30)
    rank_now = max(1, int((benign >= threshold).sum()))  # a shared threshold may be above all of one probe's scores
    outlook = []
    for factor in OUTLOOK_FACTORS:
        negatives = factor * len(benign)
        rank = max(rank_now, rank_now * aimed_rate(negatives) / aimed_rate(len(benign)))
        lowered = np.interp(rank, np.arange(rank_now, len(benign) + 1), highest_first[rank_now - 1 :])
        recall = (positives > (threshold if factor == 1 else lowered)).mean()
        outlook.append({"negatives": negatives, "recall": float(recall)})
    return outlook


class Destination:
    """A file for one probe, or a folder for a run. It is checked before the work starts."""

    def __init__(self, out: str | os.PathLike, probes: list[Probe], from_folder: bool, overwrite: bool) -> None:
        names_a_file = os.fspath(out).endswith(SUFFIX)
        if names_a_file and len(probes) > 1:
            raise UserError(f"There are {len(probes)} probes. Give a folder as --out, or name one probe's file.")
        self.folder = None
        if names_a_file or (len(probes) == 1 and not from_folder):
            self.file = new_file(out, overwrite)
            return
        self.folder = OutputFolder(out, CALIBRATION_RECORD)
        self.folder.check(map(_file_name, probes))
        if self.folder.record["files"] and not overwrite:
            raise UserError(f"{out} holds calibrated probes. Choose another --out, or pass --overwrite.")

    def write(self, probes: list[Probe]) -> None:
        if self.folder:
            self.folder.replace_all({_file_name(probe): probe.dump() for probe in probes})
        else:
            replace_file(self.file, probes[0].dump())


def _file_name(probe: Probe) -> str:
    """A probe that was loaded beside another run's has its folder in its name."""
    return probe.name.replace("/", "-") + SUFFIX
