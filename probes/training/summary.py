"""What `probes fit` prints when it has finished."""

import csv
import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from actcache.support import printable, table
from probes.core import SUFFIX, Probe, local_path
from probes.core.guard import probes_to_deploy, validation_loss
from probes.results.metrics import ranking_metrics
from probes.training.transfer import TRANSFER_FILE

MAX_ROWS = 30


def summary(probes: Sequence[Probe], out: str, hold_out: bool) -> str:
    """The probes from best to worst on validation, the drops in transfer, the probe to deploy, and what to run next."""
    sections = [_ranking(probes)]
    chosen = probes_to_deploy(probes)
    if hold_out:
        sections.append(_transfer(chosen or [min(probes, key=validation_loss)], out))
    sections.append(_next_steps(chosen, out))
    return "\n\n".join(sections)


def _ranking(probes: Sequence[Probe]) -> str:
    """Each category gets an equal share of the rows."""
    categories = dict.fromkeys(probe.target.category for probe in probes)
    shown = []
    for category in categories:
        rivals = [probe for probe in probes if probe.target.category == category]
        shown += sorted(rivals, key=validation_loss)[: max(1, MAX_ROWS // len(categories))]
    text = table(["probe", "streams", "best epoch", "val AUROC", "val loss"], map(_row, shown))
    if len(shown) < len(probes):
        text += f"\nThe best {len(shown)} of {len(probes)} probes are shown. probes eval reports on all."
    return text


def _row(probe: Probe) -> list[str]:
    scores = probe.validation_scores
    labels = probe.validation_labels
    assert scores is not None and labels is not None
    auroc = ranking_metrics(scores[labels == 1].numpy(), scores[labels == 0].numpy())["auroc"]
    epoch = f"{probe.training['best_epoch']} of {len(probe.training['curves']['val'])}"
    return [
        probe.name,
        "yes" if probe.aggregator.streaming else "no",
        "-" if probe.aggregator.closed_form else epoch,
        _figure(auroc),
        f"{validation_loss(probe):.4f}",
    ]


def _figure(value: float | str) -> str:
    """Three decimals. A CSV file has a blank where there is no figure."""
    if value == "" or math.isnan(float(value)):
        return "-"
    return f"{float(value):.3f}"


def _transfer(probes: Sequence[Probe], out: str) -> str:
    with (local_path(out) / TRANSFER_FILE).open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    sections = []
    for probe in probes:
        own = [row for row in rows if row["probe"] == probe.name]
        own.sort(key=lambda row: float(row["auroc_drop"] or "-inf"), reverse=True)
        cells = []
        for row in own:
            figures = [_figure(row[name]) for name in ("auroc_seen", "auroc_held_out", "auroc_drop")]
            cells.append([row["held_out"], row["n_pos"], row["n_neg"], *figures, row["note"]])
        heading = f"Transfer of {probe.name}, as validation AUROC:"
        sections.append(f"{heading}\n" + table([own[0]["column"], "pos", "neg", "seen", "held out", "drop", ""], cells))
    sections.append(printable(f"Every probe's drops: {Path(out) / TRANSFER_FILE}"))
    return "\n\n".join(sections)


def _next_steps(chosen: Sequence[Probe], out: str) -> str:
    evaluate = f"  probes eval {shlex.quote(out)} TEST_STORE --out report"
    if not chosen:
        lines = ["None of these probes streams, so none can guard a live model.", "Next:", evaluate]
        return printable("\n".join(lines))
    lines = ["To deploy, as the best streaming probe on validation:"]
    lines += [f"  {probe.label}" for probe in chosen]
    files = [shlex.quote(str(Path(out) / (probe.name + SUFFIX))) for probe in chosen]
    guard = "guard.safetensors" if len(chosen) == 1 else "guard"
    calibrate = " \\\n    ".join(["  probes calibrate", *files, f"BENIGN_STORE --fpr 0.01 --out {guard}"])
    return printable("\n".join([*lines, "Next:", evaluate, calibrate]))
