"""The `probes fit` command."""

from typing import Any

import click

import probes
from actcache.support import combined, options_of, overwrite_option, worker_options
from probes.training.config import FitResources, FitSettings, read_pairs

SWEPT = {
    "lr": "AdamW's rate.",
    "window": "Tokens in a window, M.  [default: 16; 10 for rmattn]",
    "k": "Windows that sc-topk averages.  [default: 8]",
    "segvar": "neg, all or off.  [default: neg for sc-topk, else off]",
    "segvar-weight": "λ.  [default: 0.01]",
    "tau-s": "SegVar's temperature.  [default: 2]",
    "tau": "SWiM's temperature.  [default: 1]",
    "gamma": "The EMA's rate.  [default: 0.1]",
}
swept_options = combined(*(click.option(f"--{name}", metavar="A,B", help=text) for name, text in SWEPT.items()))


@click.command()
@click.argument("stores", nargs=-1, required=True, metavar="STORE...")
@click.option("--out", required=True, metavar="RUN", help="The folder for the probes.")
@click.option("--val", multiple=True, metavar="STORE", help="For early stopping.  [default: hold out a fifth]")
@options_of(FitSettings)
@swept_options
@click.option("--set", "others", multiple=True, callback=read_pairs, metavar="NAME=A,B", help="Any other setting.")
@options_of(FitResources)
@worker_options
@overwrite_option
def fit(stores: tuple[str, ...], out: str, others: dict[str, list[str]], **options: Any) -> None:
    """Train probes on the stores. A list of values for a setting makes a sweep. Run it again to resume."""
    from probes.training.summary import summary

    settings = {name.replace("-", "_"): ",".join(values) for name, values in others.items()}
    fitted = probes.fit(stores, out, settings=settings, **options)
    click.echo(summary(fitted, out, hold_out="hold_out" in options))


COMMANDS = [fit]
