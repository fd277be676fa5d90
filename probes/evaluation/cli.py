"""The commands `probes eval`, `score` and `explain`."""

from pathlib import Path
from typing import Any

import click

import probes
from actcache.data import data_options
from actcache.support import (
    length_options,
    live_model_options,
    options_of,
    overwrite_option,
    printable,
    worker_options,
)
from probes.evaluation.config import DO_NOT_SHIP, EvalSettings, ExplainSettings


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

    A RUN is a folder of probes, or one probe's file. Several are compared on the same rows. If they are calibrated
    guards, the report says whether to ship the last.
    """
    from probes.report import terminal

    runs = [run, *filter(_holds_probes, more)]
    stores = [argument for argument in more if not _holds_probes(argument)]
    results = probes.evaluate(runs, stores, out, **arguments)
    click.echo(terminal(results))
    click.echo(printable(f"\nReport: {out}/report.html"))
    exit_if_refused(results)


def exit_if_refused(results: "probes.Results") -> None:
    """With `--min-recall`, the exit status says whether to ship."""
    if results.min_recall is not None and results.decision and not results.decision.ship:
        click.get_current_context().exit(DO_NOT_SHIP)


@click.command()
@click.argument("run", nargs=-1, required=True)
@click.argument("data")
@click.option("--out", required=True, metavar="FILE.csv")
@click.option(
    "--to-label",
    is_flag=True,
    help="Write one row for each exchange, with its text and columns, and the most worth labelling first. "
    "actcache relabel takes the file back.",
)
@live_model_options
@length_options
@overwrite_option
@data_options
def score(run: tuple[str, ...], **arguments: Any) -> None:
    """Score each exchange of DATA: a store, or a file to run through the model."""
    table = probes.score(run, **arguments)
    what = "rows to label" if arguments["to_label"] else "scores"
    click.echo(printable(f"Wrote {len(table):,} {what} to {arguments['out']}."))


@click.command()
@click.argument("probe", nargs=-1, required=True)
@click.option("--store", required=True)
@click.option("--out", required=True, metavar="PAGE.html")
@options_of(ExplainSettings)
@overwrite_option
def explain(probe: tuple[str, ...], **arguments: Any) -> None:
    """A page that colours every token by its score."""
    click.echo(printable(f"Wrote {probes.explain(probe, **arguments)}"))


COMMANDS = [evaluate, score, explain]
