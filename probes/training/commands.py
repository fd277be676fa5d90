"""The `probes fit` command."""

from collections.abc import Callable
from typing import Any

import click

import probes
from actcache import UserError
from actcache.settings import ROLES
from actcache.support import (
    combined,
    device_option,
    overwrite_option,
    printable,
    table,
    worker_options,
)

fitting_resources = combined(
    click.option(
        "--memory", default="1GB", show_default=True, help="For packed codes, on the device. 0 always streams."
    ),
    click.option(
        "--disk-cache", default="20GB", show_default=True, help="For local copies of a remote store's chunks."
    ),
    click.option("--data-parallel", is_flag=True, help="Train each bank on all workers, each reading its own parts."),
)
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


def pairs(_context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, equals, value in (text.partition("=") for text in given):
        if not equals:
            raise UserError(f"Cannot read {option.opts[0]} {name}. Write it as {option.metavar}.")
        found.setdefault(name, []).append(value)
    return found


def swept_options() -> Callable:
    return combined(*(click.option(f"--{name}", metavar="A,B", help=text) for name, text in SWEPT.items()))


@click.command()
@click.argument("stores", nargs=-1, required=True, metavar="STORE...")
@click.option("--out", required=True, metavar="RUN", help="The folder for the probes.")
@click.option("--val", multiple=True, metavar="STORE", help="For early stopping.  [default: hold out a fifth]")
@click.option(
    "--aggregators",
    help="Of mean, softmax, attention, rmattn, swim, sc-topk, multimax and leaky-attention.  [default: all]",
)
@click.option("--sites", help="Such as attn,mlp; attn+mlp is one probe on both.  [default: each stored site]")
@click.option("--layers", default="all", show_default=True, help="Such as 12, 0,4,8 or 10-20.")
@click.option("--roles", default=",".join(ROLES), show_default=True, help="Whose tokens the probes read.")
@click.option(
    "--where", multiple=True, callback=pairs, metavar="COLUMN=VALUE", help="Use only these rows; != excludes."
)
@click.option("--limit", type=int, help="Train on a random sample of this many rows.")
@click.option("--seeds", default=1, show_default=True, help="How many initialisations of each probe.")
@click.option("--recipe", type=click.Choice(["default", "paper"]), default="default", show_default=True)
@click.option("--epochs", type=int, help="At most this many.  [default: the recipe's]")
@click.option("--batch-size", type=int, help="Exchanges in a step.  [default: the recipe's]")
@click.option("--patience", type=int, help="Epochs without progress before a probe stops.  [default: the recipe's]")
@click.option("--shuffle-seed", type=int, help="For the order of the data and the held-out rows.  [default: 0]")
@swept_options()
@click.option("--set", "others", multiple=True, callback=pairs, metavar="NAME=A,B", help="Any other setting.")
@device_option
@fitting_resources
@worker_options
@overwrite_option
def fit(others: dict[str, list[str]], **arguments: Any) -> None:
    """Train probes on the stores. A list of values for a setting makes a sweep. Run it again to resume."""
    from probes.training.recipes import read_settings

    settings = read_settings({name.replace("-", "_"): ",".join(values) for name, values in others.items()})
    rows = []
    arguments.update(settings)
    for probe in probes.fit(**arguments):
        epoch, losses = probe.training["best_epoch"], probe.training["curves"]["val"]
        rows.append([probe.name, f"{epoch} of {len(losses)}", f"{losses[epoch - 1]:.4f}"])
    click.echo(table(["probe", "best epoch", "validation ranking loss"], rows))
    click.echo(printable(f"\nNext: probes eval {arguments['out']} TEST_STORE --out report"))


COMMANDS = [fit]
