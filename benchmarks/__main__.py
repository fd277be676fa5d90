"""Time actcache beside its baselines and ceilings. docs/performance.md gives the figures."""

import tempfile
import time
from pathlib import Path

import click
import torch

from actcache import UserError
from actcache.encodings import ENCODINGS
from actcache.settings import pick
from actcache.support import log, pick_device
from benchmarks import host, interfaces, overheads, peers, sharing, speed, timing
from benchmarks.workbench import Workbench

USUAL = (speed.job, speed.extraction, speed.streaming, speed.fitting, host.counts)
OTHERS = (
    speed.guard,
    host.memory,
    interfaces.interfaces,
    overheads.commands,
    overheads.monitor,
    overheads.workers,
    sharing.replies,
    sharing.prefixes,
    peers.peers,
)
SECTIONS = {section.__name__: section for section in USUAL + OTHERS}
MODELS = {"cpu": "HuggingFaceTB/SmolLM2-135M-Instruct", "cuda": "random-8b"}
EXCHANGES = {"cpu": 1000, "cuda": 240}


@click.command()
@click.argument("hardware", required=False, type=click.Choice(["cpu", "gpu"]))
@click.argument("data", required=False)
@click.option(
    "--only",
    default=",".join(section.__name__ for section in USUAL),
    show_default=True,
    help=f"Sections. The others are {', '.join(section.__name__ for section in OTHERS)}.",
)
@click.option(
    "--model", help=f"A hub name, a folder, random-8b or random-tiny.  [default: {'; '.join(MODELS.values())}]"
)
@click.option("--exchanges", type=click.IntRange(10), help="How many to make without DATA.  [default: 1000; 240]")
@click.option("--encodings", default="int4", show_default=True, help="Of the stores at full width.")
@click.option("--work", type=Path, help="A folder on the disk to measure, with 25 GB free.  [default: temporary]")
@click.option("--cpu-time", is_flag=True, help="Count CPU seconds, as on a busy machine. Set OMP_NUM_THREADS=1 too.")
def main(
    hardware: str | None,
    data: str | None,
    only: str,
    model: str | None,
    exchanges: int | None,
    encodings: str,
    work: Path | None,
    cpu_time: bool,
) -> None:
    """Time the whole job and its parts, on the GPU if there is one.

    DATA is any labelled file; without it, rows are made. Where two defaults are given, the second is a GPU's.
    """
    timing.clock = time.process_time if cpu_time else time.perf_counter
    has_gpu = torch.cuda.is_available() if hardware is None else hardware == "gpu"
    device = "cuda" if has_gpu else "cpu"
    if work:
        work.mkdir(parents=True, exist_ok=True)
    level = log.level
    log.setLevel("ERROR")
    try:
        pick_device(device)
        sections = pick("section", only, SECTIONS)
        with tempfile.TemporaryDirectory(dir=work) as folder:
            bench = Workbench(
                work=Path(folder),
                device=device,
                model=model or MODELS[device],
                data=data,
                exchanges=exchanges or EXCHANGES[device],
                encodings=pick("encoding", encodings, ENCODINGS),
            )
            with bench.workers:
                for name in sections:
                    SECTIONS[name](bench)
    except UserError as error:
        raise click.ClickException(str(error)) from error
    finally:
        log.setLevel(level)
    machine = torch.cuda.get_device_name() if has_gpu else f"{torch.get_num_threads()} CPU threads"
    click.echo(f"{machine}, torch {torch.__version__}, {model or MODELS[device]}\n\n{bench.sheet}")


if __name__ == "__main__":
    main()
