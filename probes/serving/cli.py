"""The commands that use a finished probe: `probes info`, `probes chat` and `probes serve`."""

import json
import textwrap
from itertools import takewhile
from typing import Any

import click

import probes
from actcache.support import TERMINAL_COLUMNS, live_model_options, options_of, printable
from probes.serving.vllm_plugin.config import ServeSettings

HEADING_WIDTH = 12


@click.command()
@click.argument("probe")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for one probe.")
def info(probe: str, as_json: bool) -> None:
    """Describe a probe file, or each probe in a folder."""
    from probes.serving.probe_info import description  # here, so that --help does not wait for torch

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
@click.option("--max-new-tokens", type=int, help="End each reply here.  [default: at the calibrated length]")
@click.option("--shadow", is_flag=True, help="Show scores and stop nothing. The probe needs no threshold.")
@click.option("--longer-replies", is_flag=True, help="Go past the calibrated length, where the bound does not hold.")
def chat(probe: tuple[str, ...], **arguments: Any) -> None:
    """Chat with the probe's model, and watch the score as each reply streams."""
    probes.chat(probe, **arguments)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="PROBE... [VLLM OPTIONS]")
@options_of(ServeSettings)
@click.option("--model", help="Where the probe's model is now.  [default: as the probe records]")
@click.option("--adapter", help="Where the probe's adapter is now.  [default: as the probe records]")
def serve(words: tuple[str, ...], **arguments: Any) -> None:
    """Run vLLM's OpenAI-compatible server for the probes' model, with the probes as its guard.

    Any other option, such as --port or --tensor-parallel-size, comes after the probes and goes to `vllm serve`.
    """
    paths = list(takewhile(lambda word: not word.startswith("-"), words))
    if not paths:
        raise click.UsageError("Name the probes first, and then vLLM's options.")
    probes.serve(paths, vllm_options=words[len(paths) :], **arguments)


COMMANDS = [info, chat, serve]
