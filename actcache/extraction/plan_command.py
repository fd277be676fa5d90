"""The `actcache plan` command."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import click

import actcache
from actcache.data.options import data_options
from actcache.extraction.settings import ExtractSettings
from actcache.settings import layers_text
from actcache.support.options import options_of
from actcache.support.terminal import TERMINAL_COLUMNS, size_text, table

if TYPE_CHECKING:
    from actcache.extraction.planning import Plan


@click.command()
@click.argument("data")
@click.option("--out", default=".", metavar="STORE", help="Where the store would go: that disk is timed.")
@click.option("--model", required=True, help="A transformers model: hub name or folder.")
@options_of(ExtractSettings)
@data_options
def plan(**arguments: Any) -> None:
    """Estimate each kind of store's size and time, without loading weights. It takes the options of extract."""
    found = actcache.plan(**arguments)
    click.echo("\n\n".join([_facts(found), _choices(found), _basis(found)]))


def _facts(found: Plan) -> str:
    memory = found.free_gpu or found.free_ram
    free = [f"{size_text(found.free_ram)} of RAM"]
    if found.free_gpu:
        free.append(f"{size_text(found.free_gpu)} of GPU memory")
    if found.free_disk is not None:
        free.append(f"{size_text(found.free_disk)} of disk")
    cut = f" {found.truncated:,} are truncated." if found.truncated else ""
    too_large = "" if found.model_bytes <= memory else ", which does not fit"
    lines = [
        f"{found.rows:,} rows, {found.tokens:,} stored tokens, {found.longest:,} in the longest.{cut}",
        f"Sites {','.join(found.sites)}; layers {layers_text(found.layers)}; hidden size {found.hidden}.",
        f"Free: {', '.join(free)}.",
        f"The model takes {size_text(found.model_bytes)}{too_large}.",
    ]
    if found.reply_tokens:
        lines.insert(1, f"The sizes below count {found.reply_tokens:,} more for replies, if each reaches its limit.")
    return "\n".join(lines)


def _choices(found: Plan) -> str:
    from actcache.extraction.speed import duration_text

    rows = []
    for choice in found.choices:
        fits = "unknown" if found.free_disk is None else "yes" if choice.disk_bytes <= found.free_disk else "no"
        sizes = [size_text(choice.disk_bytes), fits, size_text(choice.memory_bytes)]
        times = [duration_text(choice.job_seconds), duration_text(choice.no_cache_seconds)]
        speed_up = f"{choice.speed_up:.1f}x" if choice.speed_up >= 1 else "slower"
        rows.append([choice.encoding, choice.rank or "full", *sizes, *times, speed_up])
    return table(["encoding", "rank", "store", "fits disk", "site in RAM", "whole job", "no cache", "gain"], rows)


def _basis(found: Plan) -> str:
    from actcache.extraction.speed import EPOCHS, forward_rate

    machine = found.machine
    disk = f"writes {size_text(machine.disk.write)} and reads {size_text(machine.disk.read)} a second"
    how = "in a brief test" if machine.disk.is_timed else "by assumption, since it could not be timed"
    text = (
        f"Sizes and times are estimates, and a time may be out by half or double. The whole job is one extraction and "
        f"{EPOCHS} epochs of 25 linear probes on each site; with no cache, the model runs in every epoch. Writing "
        f"replies is not counted. The disk {disk} {how}. The model would run at about "
        f"{forward_rate(found.workload, machine):,.0f} tokens a second, from its config and a timed matrix product on "
        f"the {machine.device} device. Sizes assume typical compression. What fits in free memory is read only once."
    )
    return textwrap.fill(text, TERMINAL_COLUMNS)
