"""The `probe-pipeline run` command."""

from typing import Any

import click

import pipeline
from actcache.support import options_of, printable, size_text, table, worker_options
from probes.training import FitResources


@click.command()
@click.argument("study", metavar="STUDY.toml")
@click.option("--out", required=True, metavar="DIR")
@click.option("--dry-run", is_flag=True, help="List the steps and their disk use, and do none.")
@click.option("--stores", metavar="PATH", help="A folder or URL for the stores.  [default: DIR/stores]")
@options_of(FitResources)
@worker_options
def run(study: str, out: str, dry_run: bool, stores: str | None, **arguments: Any) -> None:
    """Do what DIR still lacks of a study. Run it again to resume, or after a change."""
    if dry_run:
        _show_steps(study, out, stores)
        return
    for name, findings in pipeline.run(study, out, stores=stores, **arguments).items():
        click.echo(f"\n{findings.text()}")
        click.echo(printable(f"\nMore: {out}/results/{name}/results.md"))


def _show_steps(study: str, out: str, stores: str | None) -> None:
    steps = pipeline.dry_run(study, out, stores=stores)
    rows = []
    for step in steps:
        state = "done" if step.done else "to do"
        disk = size_text(step.disk_bytes) if step.disk_bytes else ""
        rows.append([step.description, state, disk])
    click.echo(table(["step", "state", "disk"], rows))
    click.echo(f"\nNew stores: about {size_text(sum(step.disk_bytes or 0 for step in steps))}.")
