"""The commands `probes eval`, `score` and `explain`."""

from typing import Any

import click

import probes
from actcache.data import data_options
from actcache.support import (
    device_option,
    length_options,
    live_model_options,
    overwrite_option,
    printable,
    worker_options,
)


@click.command("eval")
@click.argument("run")
@click.argument("stores", nargs=-1, required=True, metavar="STORE...")
@click.option("--out", required=True, metavar="REPORT", help="The folder for the tables, plots and page.")
@click.option("--positives", metavar="STORE", help="Lend its positives to each store that has none.")
@click.option("--by", multiple=True, metavar="COLUMN", help="Break the figures down by a stored column.")
@device_option
@worker_options
def evaluate(run: str, out: str, by: tuple[str, ...], **arguments: Any) -> None:
    """Tables at low false-positive rates, for a run or one probe file."""
    from probes.report.tables import terminal

    click.echo(terminal(probes.evaluate(run, out=out, by=",".join(by) or (), **arguments)))
    click.echo(printable(f"\nReport: {out}/report.html"))


@click.command()
@click.argument("probe")
@click.argument("data")
@click.option("--out", required=True, metavar="FILE.csv")
@live_model_options
@length_options
@overwrite_option
@data_options
def score(probe: str, **arguments: Any) -> None:
    """Score DATA through the model, without a store."""
    click.echo(printable(f"Wrote {len(probes.score(probe, **arguments)):,} scores to {arguments['out']}."))


@click.command()
@click.argument("probe", nargs=-1, required=True)
@click.option("--store", required=True)
@click.option("--out", required=True, metavar="PAGE.html")
@click.option(
    "--id", "ids", multiple=True, help="Show this exchange.  [default: the worst mistakes and clearest cases]"
)
@click.option("--limit", default=20, show_default=True, help="How many exchanges to show.")
@device_option
@overwrite_option
def explain(probe: tuple[str, ...], **arguments: Any) -> None:
    """A page that colours every token by its score."""
    click.echo(printable(f"Wrote {probes.explain(probe, **arguments)}"))


COMMANDS = [evaluate, score, explain]
