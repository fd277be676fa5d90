"""`probes calibrate`: a threshold whose false-positive rate is bounded with stated confidence."""

import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

import actcache
from actcache import Store, UserError, Workers
from actcache.storage import Stores, open_all
from actcache.support import log, replace_file
from actcache.workers import using
from probes.bank.scoring import check_store, score_store
from probes.core.outputs import OutputFolder, new_file
from probes.core.probe import SUFFIX, Probe, Probes, load
from probes.labels.splits import check_labelled, joined

RECORD = "calibration.json"
CONFIDENCE = 0.95


def allowed_alarms(negatives: int, fpr: float, confidence: float) -> int:
    """The most false alarms among these negatives that still bound the true rate by `fpr` (exact binomial)."""
    if not (0 < fpr < 1 and 0 < confidence < 1):
        raise UserError(f"--fpr and --confidence must lie between 0 and 1, not {fpr} and {confidence}. 1% is 0.01.")
    alarms = int((stats.binom.cdf(np.arange(negatives), negatives, fpr) <= 1 - confidence).sum()) - 1
    if alarms < 0:
        needed = math.ceil(math.log(1 - confidence) / math.log1p(-fpr))
        raise UserError(
            f"Bounding the FPR by {fpr:g} with {confidence:.0%} confidence needs at least {needed} distinct benign "
            f"exchanges that the probe was not trained on, and there are {negatives}. Add more, or raise --fpr."
        )
    return alarms


def threshold_for(negatives: np.ndarray, fpr: float, confidence: float) -> float:
    return float(np.sort(negatives)[::-1][allowed_alarms(len(negatives), fpr, confidence)])


def fresh_negatives(
    stores: list[Store], probes: list[Probe], fpr: float, confidence: float = CONFIDENCE
) -> list[Store]:
    """The bound needs enough independent draws: no repeats, and nothing that the weights were fitted to."""
    check_labelled(stores)
    seen, views = np.concatenate([probe.trained_on.numpy() for probe in probes]), []
    for store in stores:
        check_store(probes, store)
        fingerprints = store.array("fingerprint")
        usable = np.flatnonzero((store.array("label") == 0) & ~np.isin(fingerprints, seen))
        usable = np.sort(usable[np.unique(fingerprints[usable], return_index=True)[1]])
        seen = np.concatenate([seen, fingerprints[usable]])
        views += [store.select(usable)] if len(usable) else []
    if left_out := int((joined(stores, "label") == 0).sum()) - sum(map(len, views)):
        log.warning(f"Left out {left_out} benign exchanges that are repeats or were trained on.")
    allowed_alarms(sum(map(len, views)), fpr, confidence)
    return views


def calibration_of(
    probes: list[Probe], negatives: list[Store], scores_PE: np.ndarray, fpr: float, confidence: float = CONFIDENCE
) -> list[Probe]:
    """Copies of the probes with thresholds, from their scores on `fresh_negatives`."""
    validated_on = np.concatenate([probe.validated_on.numpy() for probe in probes])
    if reused := int(np.isin(joined(negatives, "fingerprint"), validated_on).sum()):
        log.warning(f"{reused} of these exchanges chose the stopping epoch, so the bound is slightly optimistic.")
    provenance = {
        "fpr": fpr,
        "confidence": confidence,
        "negatives": scores_PE.shape[1],
        "allowed_false_alarms": allowed_alarms(scores_PE.shape[1], fpr, confidence),
        "also_in_validation": reused,
        "stores": [
            {"store": view.name, "rows": len(view), "digest": view.digest, "encoding": view.manifest.contents.encoding}
            for view in negatives
        ],
        "actcache": actcache.__version__,
    }
    return [
        replace(probe, calibration={"threshold": threshold_for(scores, fpr, confidence), **provenance})
        for probe, scores in zip(probes, scores_PE, strict=True)
    ]


def calibrate(
    probes: Probes,
    stores: Stores,
    out: str | os.PathLike | None = None,
    *,
    fpr: float = 0.01,
    confidence: float = CONFIDENCE,
    device: str = "auto",
    workers: Workers | int | None = None,
    overwrite: bool = False,
) -> list[Probe]:
    """Copies of the probes with thresholds set from the stores' benign exchanges.

    One probe is written to the file `out`; several go in the folder `out`.
    """
    loaded, opened = load(probes), open_all(stores)
    is_run = len(loaded) > 1 or (isinstance(probes, str | os.PathLike) and Path(probes).is_dir())
    if out is not None and is_run and not os.fspath(out).endswith(SUFFIX):
        folder, file = OutputFolder(out, RECORD), None
        folder.check(probe.name + SUFFIX for probe in loaded)
        if folder.record["files"] and not overwrite:
            raise UserError(f"{out} holds calibrated probes. Choose another --out, or pass --overwrite.")
    elif out is not None and len(loaded) > 1:
        raise UserError(f"There are {len(loaded)} probes. Give a folder as --out, or name one probe's file.")
    else:
        folder, file = None, out and new_file(out, overwrite)
    negatives = fresh_negatives(opened, loaded, fpr, confidence)
    with using(workers) as pool:
        scores_PE = np.concatenate([score_store(loaded, view, device, pool).score for view in negatives], 1)
    results = calibration_of(loaded, negatives, scores_PE, fpr, confidence)
    if folder:
        folder.replace_all({probe.name + SUFFIX: probe.dump() for probe in results})
    if file:
        replace_file(Path(file), results[0].dump())
    return results
