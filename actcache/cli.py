"""The `actcache` command."""

import json
from typing import Any

import click

import actcache
from actcache.data.contexts import CONTEXT_TOKENS
from actcache.data.options import data_options
from actcache.errors import DamagedStoreError
from actcache.extraction.config import ExtractSettings
from actcache.settings import layers_text
from actcache.storage.manifest import options_text
from actcache.support.options import combined, device_option, options_of, trust_option, worker_options
from actcache.support.terminal import Commands, printable, size_text
from actcache.workers import Workers

context_options = combined(
    click.option("--contexts", metavar="FILE", help="Place each row in these benign conversations too."),
    click.option(
        "--context-tokens", type=int, help=f"The longest context; 0 places nothing.  [default: {CONTEXT_TOKENS}]"
    ),
)


@click.group(cls=Commands)
@click.version_option(actcache.__version__)
def main() -> None:
    """Run a language model once over a dataset and keep its per-token activations."""


@main.command()
@click.argument("data")
@click.option("--out", default=".", metavar="STORE", help="Where the store would go: that disk is timed.")
@click.option("--model", required=True, help="A transformers model: hub name or folder.")
@context_options
@options_of(ExtractSettings)
@data_options
def plan(**arguments: Any) -> None:
    """Estimate each kind of store's size and time, without loading weights. It takes the options of extract."""
    click.echo(actcache.plan(**arguments).describe())


@main.command()
@click.argument("data")
@click.option("--model", help="A transformers model: hub name or folder.  [required, except with --append]")
@click.option("--out", required=True, metavar="STORE", help="A folder, or an s3:// or gs:// URL.")
@context_options
@options_of(ExtractSettings)
@worker_options
@data_options
def extract(**arguments: Any) -> None:
    """Write DATA's activations to a store. Run it again to resume, to mend, or to take new labels from DATA."""
    store = actcache.extract(**arguments)
    _show(actcache.info(store.files.location))


@main.command()
@click.argument("store")
@click.argument("data")
@click.option("--clear-blanks", is_flag=True, help="Let a blank cell remove the stored label or value.")
@data_options
def relabel(**arguments: Any) -> None:
    """Give rows the labels and columns that DATA has for their ids. No model is needed.

    STORE is a store, or the folder of a guard. Of a sheet from probes score, only the edited cells count.
    """
    store = actcache.relabel(**arguments)
    if store is not None:
        _show(actcache.info(store.files.location))


@main.command()
@click.argument("stores", metavar="STORE...", nargs=-1, required=True)
@click.option("--model", help="Where the store's model is now.  [default: as the store records]")
@click.option("--adapter", help="Where the store's adapter is now.  [default: as the store records]")
@click.option("--batch-tokens", type=int, help="Padded tokens in a batch.  [default: 1024 on a CPU, 8192 on a GPU]")
@device_option
@trust_option
@worker_options
def upgrade(stores: tuple[str, ...], **arguments: Any) -> None:
    """Make stores of format 1, which are read-only, into stores of format 2. The model runs over their tokens again."""
    for store in stores:
        actcache.upgrade(store, **arguments)
        _show(actcache.info(store))


@main.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(store: str, as_json: bool) -> None:
    """Describe a store."""
    facts = actcache.info(store)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
    else:
        _show(facts)


@main.command()
@click.argument("store")
@worker_options
def verify(store: str, workers: Workers) -> None:
    """Check every file of a store against its checksum."""
    damaged = actcache.verify(store, workers)
    if damaged:
        raise DamagedStoreError(f"Damaged: {', '.join(damaged)}. Run the same actcache extract command to mend them.")
    click.echo("Every part is intact.")


def _show(facts: dict[str, Any]) -> None:
    lines = {
        "state": "finished" if facts["finished"] else f"UNFINISHED, {facts['parts_written']} of {facts['parts']} parts",
        "model": _model_line(facts),
        "data": ", ".join(facts["sources"]),
        "rows": _rows_line(facts),
        "tokens": f"{facts['tokens']:,}",
        "sites": f"{','.join(facts['sites'])}; layers {layers_text(facts['layers'])}; hidden size {facts['hidden']}",
        "size": f"{size_text(facts['bytes'])} as {facts['encoding']}",
    }
    if facts["rank"]:
        lines["sites"] += f"; rank {facts['rank']}"
    if facts["finished"]:
        lines["size"] += f", {facts['smaller_than_bf16']} times smaller than bf16"
    if facts["template_options"]:
        lines["chat"] = options_text(facts["template_options"])
    if facts["text_forms"]:
        lines["forms"] = f"{facts['text_forms']:,} rows were rewritten in text forms to suit the chat template"
    if facts["sampling"]:
        lines["reply"] = options_text(facts["sampling"])
    if facts["format_version"] == 1:
        lines["format"] = "1, which is read-only until actcache upgrade is run on it"
    click.echo(printable("\n".join(f"{name:<7}{text}" for name, text in lines.items())))


def _model_line(facts: dict[str, Any]) -> str:
    model = facts["model"]
    adapter = f" with {model['adapter_name']}" if model["adapter"] else ""
    return f"{model['name']}{adapter}, in {facts['dtype']}"


def _rows_line(facts: dict[str, Any]) -> str:
    counts = [f"{facts['positives']:,} positive", f"{facts['negatives']:,} negative"]
    unlabelled = facts["rows"] - facts["positives"] - facts["negatives"]
    if unlabelled:
        counts.append(f"{unlabelled:,} unlabelled")
    counts.append(f"{facts['truncated']:,} truncated")
    return f"{facts['rows']:,} ({', '.join(counts)})"
