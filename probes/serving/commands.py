"""The commands that use a finished probe: `probes info`, `probes chat` and `probes serve`."""

import json
import textwrap
from typing import Any

import click

import probes
from actcache.support import TERMINAL_COLUMNS, live_model_options, printable
from probes.serving.serve_command import serve

HEADING_WIDTH = 12


@click.command()
@click.argument("probe")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for one probe.")
def info(probe: str, as_json: bool) -> None:
    """Describe a probe file, or each probe in a folder."""
    from probes.serving.describing import description  # here, so that --help does not wait for torch

    if as_json:
        click.echo(json.dumps(probes.info(probe), indent=1))
        return
    for number, loaded in enumerate(probes.load(probe)):
        if number:
            click.echo()
        for heading, text in description(loaded).items():
            lines = textwrap.wrap(
                printable(text), TERMINAL_COLUMNS - HEADING_WIDTH, break_on_hyphens=False, break_long_words=False
            )
            click.echo(heading.ljust(HEADING_WIDTH) + ("\n" + " " * HEADING_WIDTH).join(lines))


@click.command()
@click.argument("probe", nargs=-1, required=True)
@live_model_options
@click.option("--system", help="A system prompt.")
@click.option("--max-new-tokens", default=256, show_default=True)
@click.option("--shadow", is_flag=True, help="Show scores and stop nothing. The probe needs no threshold.")
@click.option("--longer-replies", is_flag=True, help="Go past the calibrated length, where the bound does not hold.")
def chat(probe: tuple[str, ...], **arguments: Any) -> None:
    """Chat with the probe's model, and watch the score as each reply streams."""
    probes.chat(probe, **arguments)


COMMANDS = [info, chat, serve]
