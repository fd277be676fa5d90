"""The `actcache` command."""

import json
from typing import Any

import click

import actcache
from actcache.data.options import data_options
from actcache.errors import DamagedStoreError
from actcache.extraction.plan_command import plan
from actcache.settings import DTYPES, SITES, layers_text
from actcache.support.options import combined, device_option, length_options, trust_option, worker_options
from actcache.support.terminal import Commands, printable, size_text

model_options = combined(
    click.option("--model", required=True, help="A transformers model: hub name or folder."),
    click.option("--revision", help="Branch, tag or commit of a hub model."),
    click.option("--sites", default=",".join(SITES), show_default=True),
    click.option("--layers", default="all", show_default=True, help="Such as 12, 0,4,8 or 10-20, counted from 0."),
    length_options,
    trust_option,
)


@click.group(cls=Commands)
@click.version_option(actcache.__version__)
def main() -> None:
    """Run a language model once over a dataset and keep its per-token activations."""


main.add_command(plan)


@main.command()
@click.argument("data")
@click.option("--out", required=True, metavar="STORE", help="A folder, or an s3:// or gs:// URL.")
@model_options
@click.option("--encoding", default="int8", show_default=True, help="int8, int4 or bf16.")
@click.option("--adapter", help="A PEFT adapter: folder or hub name.")
@device_option
@click.option(
    "--dtype", type=click.Choice(DTYPES), default="auto", show_default=True, help="What the model computes in."
)
@click.option("--append", is_flag=True, help="Add DATA's rows to a finished store.")
@click.option("--drop-unfinished", is_flag=True, help="Give up an append that did not finish.")
@click.option("--batch-tokens", type=int, help="Padded tokens in a batch.  [default: 1024 on a CPU, 8192 on a GPU]")
@click.option("--part-tokens", type=int, help="Tokens in a part, the unit of resuming.  [default: from the data]")
@click.option("--seed", default=0, show_default=True, help="Deals rows into parts and draws the statistics' sample.")
@worker_options
@data_options
def extract(**arguments: Any) -> None:
    """Write DATA's activations to a store. Run it again to resume or mend."""
    _show(actcache.info(actcache.extract(**arguments).files.location))


@main.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(store: str, as_json: bool) -> None:
    """Describe a store."""
    facts = actcache.info(store)
    click.echo(json.dumps(facts, indent=2)) if as_json else _show(facts)


@main.command()
@click.argument("store")
@worker_options
def verify(store: str, workers: Any) -> None:
    """Check every file of a store against its checksum."""
    if damaged := actcache.verify(store, workers):
        raise DamagedStoreError(f"Damaged: {', '.join(damaged)}. Run the same actcache extract command to mend them.")
    click.echo("Every part is intact.")


def _show(facts: dict[str, Any]) -> None:
    model = facts["model"]
    ratio = f", {facts['smaller_than_bf16']} times smaller than bf16" if facts["finished"] else ""
    lines = {
        "state": "finished" if facts["finished"] else f"UNFINISHED, {facts['parts_written']} of {facts['parts']} parts",
        "model": model["name"]
        + (f" with {model['adapter_name']}" if model["adapter"] else "")
        + f", in {facts['dtype']}",
        "data": ", ".join(facts["sources"]),
        "rows": f"{facts['rows']:,} ({facts['positives']:,} positive, {facts['negatives']:,} negative, "
        f"{facts['truncated']:,} truncated)",
        "tokens": f"{facts['tokens']:,}",
        "sites": f"{','.join(facts['sites'])}; layers {layers_text(facts['layers'])}; hidden size {facts['hidden']}",
        "size": f"{size_text(facts['bytes'])} as {facts['encoding']}{ratio}",
    }
    click.echo(printable("\n".join(f"{name:<7}{text}" for name, text in lines.items())))
