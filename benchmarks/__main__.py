import tempfile
from contextlib import nullcontext
from pathlib import Path

import click
import torch

import actcache
from actcache.settings import pick
from actcache.support.terminal import Commands, log
from benchmarks import cpu, gpu
from benchmarks.timing import Sheet

work_option = click.option(
    "--work", type=Path, help="Keep the stores here, on the disk to measure.  [default: temporary]"
)


def folder(work: Path | None) -> nullcontext | tempfile.TemporaryDirectory:
    log.setLevel("WARNING")
    return nullcontext(work) if work else tempfile.TemporaryDirectory()


@click.group(cls=Commands)
def main() -> None:
    """Time actcache beside its baselines and ceilings, and print the ratios."""


@main.command("cpu")
@click.argument("data")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--only", default=",".join(cpu.SECTIONS), show_default=True)
@work_option
def on_cpu(data: str, model: str, only: str, work: Path | None) -> None:
    """A real model on the labelled file DATA. Needs about 20 GB of disk."""
    sheet = Sheet()
    with folder(work) as place, actcache.Workers() as workers:
        benchmark = cpu.Cpu(sheet, Path(place), data, model, workers)
        for section in pick("section", only, cpu.SECTIONS):
            getattr(benchmark, section)()
    click.echo(f"{torch.get_num_threads()} threads, torch {torch.__version__}\n\n{sheet}")


@main.command("gpu")
@click.option("--exchanges", default=48, show_default=True, help="Of 3,000 tokens.")
@click.option("--encodings", default="int4,int8", show_default=True)
@work_option
def on_gpu(exchanges: int, encodings: str, work: Path | None) -> None:
    """A random model of Llama-3.1-8B's shape. Needs about 50 GB of disk and of GPU memory."""
    sheet = Sheet()
    with folder(work) as place:
        gpu.run(sheet, Path(place), exchanges, encodings.split(","))
    click.echo(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{sheet}")


main()
