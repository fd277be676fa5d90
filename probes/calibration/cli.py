"""The `probes calibrate` command."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import click

import probes
from actcache.support import TERMINAL_COLUMNS, options_of, overwrite_option, table, worker_options
from probes.calibration.config import CalibrateSettings
from probes.core.threshold import bound_text, coverage_text

if TYPE_CHECKING:
    from probes.core import Probe


@click.command()
@click.argument("probe")
@click.argument("stores", nargs=-1, required=True, metavar="STORE...")
@click.option("--out", required=True, metavar="PROBE2", help="The calibrated copy: a file, or a folder for a run.")
@options_of(CalibrateSettings)
@worker_options
@overwrite_option
def calibrate(probe: str, stores: tuple[str, ...], **arguments: Any) -> None:
    """Set a threshold from the benign exchanges of stores, or of logs of probes serve.

    PROBE is a run, or one or more .safetensors files.
    """
    more_probes = [path for path in stores if path.endswith(".safetensors")]
    sources = [path for path in stores if path not in more_probes]
    results = probes.calibrate([probe, *more_probes] if more_probes else probe, sources, **arguments)
    click.echo(_threshold_table(results))
    calibrations = [result.calibration for result in results if result.calibration]
    notes = [*map(bound_text, calibrations), coverage_text(calibrations[0])]
    origins = {calibration.get("outlook_from") for calibration in calibrations}
    if origins != {None}:
        notes.append("The last columns estimate the recall at this bound if you calibrate on more benign exchanges.")
    if "validation" in origins:
        notes.append("With no positives here, recall is of the validation rows that chose the probe, so it runs high.")
    for note in dict.fromkeys(notes):
        click.echo("\n" + textwrap.fill(note, TERMINAL_COLUMNS))


def _threshold_table(results: list[Probe]) -> str:
    outlooks = [(result.calibration or {}).get("outlook", []) for result in results]
    steps = max(outlooks, key=len)
    header = ["probe", "threshold", *(f"with {step['negatives']:,}" for step in steps)]
    if steps:
        header[2] = "recall"
    rows = []
    for result, outlook in zip(results, outlooks, strict=True):
        rows.append([result.name, f"{result.threshold:.3f}", *(f"{step['recall']:.0%}" for step in outlook)])
    return table(header, rows)


COMMANDS = [calibrate]
