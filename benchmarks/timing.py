"""Clocks, the disk, and the sheet of results."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import torch

from actcache.support import markdown_table

Work = Callable[[], object]

DISK_THREADS = 16
DISK_PIECE_BYTES = 8 << 20

clock = time.perf_counter  # which --cpu-time replaces


def seconds(work: Work) -> float:
    _wait_for_the_gpu()
    start = clock()
    work()
    _wait_for_the_gpu()
    return clock() - start


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def race(works: Mapping[str, Work], rounds: int, before: Work | None = None) -> dict[str, float]:
    """Median seconds. The entrants take turns, so that a machine's drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            if before:
                before()
            times[name].append(seconds(work))
    return {name: statistics.median(taken) for name, taken in times.items()}


def files_in(folder: str | Path) -> list[Path]:
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def evict(folder: str | Path) -> None:
    """Drop a store from the page cache, so that the next read comes from the disk. This needs Linux."""
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_files(paths: Sequence[Path]) -> None:
    """Read them and do nothing else."""

    def read(path: Path) -> None:
        piece = bytearray(min(DISK_PIECE_BYTES, path.stat().st_size))
        with path.open("rb", buffering=0) as file:
            while file.readinto(piece):
                pass

    with ThreadPoolExecutor(DISK_THREADS) as threads:
        list(threads.map(read, paths))


def time_writing(sizes: Sequence[int], folder: Path) -> float:
    """Seconds to write files of these sizes, each synced as a store's are."""
    noise = memoryview(os.urandom(max(sizes)))

    def write(number: int) -> None:
        with (folder / str(number)).open("wb") as file:
            file.write(noise[: sizes[number]])
            file.flush()
            os.fsync(file.fileno())

    with ThreadPoolExecutor(DISK_THREADS) as threads:
        return seconds(lambda: list(threads.map(write, range(len(sizes)))))


class Sheet:
    """Prints each figure to stderr as it comes, and gives all of them at the end."""

    def __init__(self) -> None:
        self.figures: list[list[str]] = []
        self.rates: list[list[str]] = []

    def figure(self, name: str, value: float) -> None:
        text = f"{value:.3g}" if value < 100 else f"{value:,.0f}"
        self.figures.append([name, text])
        click.echo(f"{name}: {text}", err=True)

    def rate(self, name: str, tokens: int, taken: float) -> float:
        """Record and return tokens a second."""
        self.rates.append([name, f"{tokens / taken:,.0f}", f"{taken:.2f}"])
        click.echo(f"{name}: {tokens / taken:,.0f} tokens a second", err=True)
        return tokens / taken

    def __str__(self) -> str:
        figures = markdown_table(["what", "measured"], self.figures)
        rates = markdown_table(["what", "stored tokens a second", "seconds"], self.rates)
        return f"{figures}\n\n{rates}"
