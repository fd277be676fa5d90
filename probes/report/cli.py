"""The `probes report` command."""

import click

import probes
from actcache.support import overwrite_option, printable


@click.command()
@click.argument("logs", nargs=-1, required=True, metavar="LOG...")
@click.option("--out", required=True, metavar="FILE", help="The HTML page to write.")
@overwrite_option
def report(logs: tuple[str, ...], out: str, overwrite: bool) -> None:
    """Write a page on served traffic, from logs of probes serve.

    It shows the flagged share over time against the bound, and the scores against the calibration's, by length and by
    turn. A LOG may be compressed.
    """
    click.echo(printable(f"Wrote {probes.report_traffic(logs, out, overwrite=overwrite)}"))


COMMANDS = [report]
