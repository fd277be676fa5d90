"""The `probes serve` command."""

from itertools import takewhile
from typing import Any

import click

import probes
from actcache.support import options_of
from probes.serving.vllm_plugin.config import ServeSettings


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
