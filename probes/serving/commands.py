"""The `probes chat` command."""

from typing import Any

import click

import probes
from actcache.support import (
    live_model_options,
)


@click.command()
@click.argument("probe")
@live_model_options
@click.option("--system", help="A system prompt.")
@click.option("--max-new-tokens", default=256, show_default=True)
def chat(probe: str, **arguments: Any) -> None:
    """Chat with the probe's model, and watch the score as each reply streams."""
    probes.chat(probe, **arguments)


COMMANDS = [chat]
