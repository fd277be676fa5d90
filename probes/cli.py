"""The `probes` command. Each stage defines its own subcommands."""

import click

import actcache
from actcache.support import Commands
from probes.calibration import cli as calibration
from probes.evaluation import cli as evaluation
from probes.report import cli as report
from probes.serving import cli as serving
from probes.training import cli as training


@click.group(
    cls=Commands,
    commands=[*training.COMMANDS, *evaluation.COMMANDS, *calibration.COMMANDS, *serving.COMMANDS, *report.COMMANDS],
)
@click.version_option(actcache.__version__)
def main() -> None:
    """Train, evaluate and deploy probes on cached activations."""
