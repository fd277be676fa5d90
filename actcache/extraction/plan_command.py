"""The `actcache plan` command."""

from typing import Any

import click

import actcache
from actcache.data.options import data_options
from actcache.settings import SITES, layers_text
from actcache.support.options import length_options, trust_option
from actcache.support.terminal import size_text, table


@click.command()
@click.argument("data")
@click.option("--out", default=".", metavar="STORE", help="Where the store would go, for the free disk.")
@click.option("--model", required=True, help="A transformers model: hub name or folder.")
@click.option("--revision", help="Branch, tag or commit of a hub model.")
@click.option("--sites", default=",".join(SITES), show_default=True)
@click.option("--layers", default="all", show_default=True, help="Such as 12, 0,4,8 or 10-20, counted from 0.")
@length_options
@trust_option
@data_options
def plan(**arguments: Any) -> None:
    """Tokens, and bytes in each encoding, without loading weights."""
    found = actcache.plan(**arguments)
    memory, place = (found.free_gpu, "GPU memory") if found.free_gpu else (found.free_ram, "RAM")

    def against(size: int, free: int | None) -> list[str]:
        return [size_text(size), "unknown" if free is None else "yes" if size <= free else "no"]

    click.echo(f"{found.rows:,} rows, {found.tokens:,} stored tokens, {found.longest:,} in the longest.")
    click.echo(f"Sites {','.join(found.sites)}; layers {layers_text(found.layers)}; hidden size {found.hidden}.")
    disk = "" if found.free_disk is None else f"{size_text(found.free_disk)} of disk, "
    click.echo(f"Free: {disk}{size_text(memory)} of {place}. The model takes {size_text(found.model_bytes)}", nl=False)
    click.echo(".\n" if found.model_bytes <= memory else ", which does not fit.\n")
    rows = [
        [name, *against(size, found.free_disk), *against(found.memory_bytes[name], memory)]
        for name, size in found.disk_bytes.items()
    ]
    click.echo(table(["encoding", "store, about", "fits the disk", "one site's codes", f"fits {place}"], rows))
    click.echo("\nprobes fit streams whatever it cannot keep in memory.")
