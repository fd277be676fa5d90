"""The `probe-pipeline` command."""

import click

import actcache
import pipeline
from actcache.support import Commands, device_option, printable
from pipeline.study.commands import run


@click.group(cls=Commands, commands=[run])
@click.version_option(actcache.__version__)
def main() -> None:
    """Run whole studies: extraction, fitting and evaluation from one file."""


@main.command()
@click.option("--out", default="demo", show_default=True, help="The folder for the stores, probes and report.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@device_option
def demo(out: str, model: str, device: str) -> None:
    """Extract, fit and evaluate on a small dataset of high against low stakes."""
    from probes.report import terminal

    click.echo(terminal(pipeline.demo(out, model, device)))
    click.echo(printable(f"\nOpen the report: {out}/report/report.html"))
