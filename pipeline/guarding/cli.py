"""The `probe-pipeline guard` and `demo` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import pipeline
from actcache.data import data_options
from actcache.support import device_option, options_of, overwrite_option, printable, worker_options
from pipeline.guarding.config import GuardSettings
from pipeline.guarding.demo import MODEL
from probes.evaluation import exit_if_refused

if TYPE_CHECKING:
    from probes import Results


@click.command()
@click.argument("data")
@click.option("--model", required=True, help="A transformers model: hub name or folder.")
@click.option("--out", required=True, metavar="DIR", help="The folder for the guard, its report and its stores.")
@click.option("--benign", multiple=True, metavar="FILE", help="Benign conversations like those you serve. Repeatable.")
@click.option("--test", multiple=True, metavar="FILE", help="A labelled file to report on as well. Repeatable.")
@options_of(GuardSettings)
@overwrite_option
@worker_options
@data_options
def guard(**arguments: Any) -> None:
    """Make a calibrated guard from one labelled file. Run it again to resume."""
    built = pipeline.guard(**arguments)
    _show(built.results, Path(arguments["out"]), built.path.name)
    exit_if_refused(built.results)


@click.command()
@click.option("--out", default="demo", show_default=True, help="The folder for the guard, its report and its stores.")
@click.option("--model", default=MODEL, show_default=True)
@device_option
def demo(out: str, model: str, device: str) -> None:
    """Make a guard from a small dataset of high against low stakes."""
    _show(pipeline.demo(out, model, device), Path(out), "guard.safetensors")


def _show(results: "Results", out: Path, guard: str) -> None:
    from probes.report import terminal

    click.echo(terminal(results))
    assert results.review is not None
    reads_a_chat = any({"user", "assistant"} & set(probe.features.roles) for probe in results.review.guard.probes)
    command = f"probes chat {out / guard}" if reads_a_chat else f"probes score {out / guard} FILE"
    click.echo(printable(f"\nOpen the report: {out}/report.html\nTry the guard:   {command}"))
