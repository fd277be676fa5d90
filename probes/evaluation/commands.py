"""The commands `probes eval`, `score` and `explain`."""

from pathlib import Path
from typing import Any

import click

import probes
from actcache.data import data_options
from actcache.support import (
    device_option,
    length_options,
    live_model_options,
    options_of,
    overwrite_option,
    printable,
    worker_options,
)
from probes.evaluation.settings import EvalSettings


def _holds_probes(argument: str) -> bool:
    path = Path(argument).expanduser()
    return argument.endswith(".safetensors") or any(path.glob("*.safetensors")) or (path / "run.json").exists()


@click.command("eval")
@click.argument("run", metavar="RUN...")
@click.argument("more", nargs=-1, required=True, metavar="STORE...")
@click.option("--out", required=True, metavar="REPORT", help="The folder for the tables, plots and page.")
@click.option("--positives", metavar="STORE", help="Lend its positives to each store that has none.")
@options_of(EvalSettings)
@worker_options
def evaluate(run: str, more: tuple[str, ...], out: str, **arguments: Any) -> None:
    """Judge probes on labelled stores, and write a report.

    A RUN is a folder of probes, or one probe's file. Several are compared with paired intervals.
    """
    from probes.report import terminal

    runs = [run, *filter(_holds_probes, more)]
    stores = [argument for argument in more if not _holds_probes(argument)]
    click.echo(terminal(probes.evaluate(runs, stores, out, **arguments)))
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
