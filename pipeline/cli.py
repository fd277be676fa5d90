"""The `probe-pipeline` command."""

import click

import actcache
from actcache.support import Commands
from pipeline.guarding.cli import demo, guard
from pipeline.study.cli import run


@click.group(cls=Commands, commands=[guard, demo, run])
@click.version_option(actcache.__version__)
def main() -> None:
    """Whole jobs in one command: a guard from one file, or a study of many experiments."""
