"""The `probes calibrate` command."""

from typing import Any

import click

import probes
from actcache.support import (
    device_option,
    overwrite_option,
    table,
    worker_options,
)


@click.command()
@click.argument("probe")
@click.argument("stores", nargs=-1, required=True, metavar="STORE...")
@click.option("--out", required=True, metavar="PROBE2", help="The calibrated copy: a file, or a folder for a run.")
@click.option("--fpr", default=0.01, show_default=True, help="The false-positive rate not to exceed.")
@click.option("--confidence", default=0.95, show_default=True)
@device_option
@worker_options
@overwrite_option
def calibrate(probe: str, **arguments: Any) -> None:
    """Set a threshold from the stores' benign exchanges."""
    results = probes.calibrate(probe, **arguments)
    click.echo(table(["probe", "threshold"], [[each.name, f"{each.threshold:.3f}"] for each in results]))
    click.echo(
        "\nEach flags at most {allowed_false_alarms} of these {negatives:,} benign exchanges. On traffic like them, "
        "its FPR is at most {fpr:g} with {confidence:.0%} confidence.".format(**results[0].calibration or {})
    )


COMMANDS = [calibrate]
