"""Clocks, the page cache, and the table of results."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import torch

from actcache.support.terminal import table

Work = Callable[[], object]


def seconds(work: Work) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else int
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def race(works: Mapping[str, Work], rounds: int, before: Work = int) -> dict[str, float]:
    """Median seconds. The entrants take turns, so that a machine's drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            before()
            times[name].append(seconds(work))
    return {name: statistics.median(taken) for name, taken in times.items()}


def files_in(folder: str | Path) -> list[Path]:
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def evict(folder: str | Path) -> None:
    """Drop a store from the page cache, so that the next read comes from the disk."""
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_threads(function: Callable, items: list) -> None:
    with ThreadPoolExecutor(max(4, os.cpu_count() or 1)) as threads:
        for _ in threads.map(function, items):
            pass


class Sheet:
    """Prints each figure as it comes, and all of them at the end."""

    def __init__(self) -> None:
        self.rates: dict[str, float] = {}
        self.ratios: list[list[str]] = []

    def rate(self, name: str, tokens: float, taken: float) -> float:
        self.rates[name] = tokens / taken
        click.echo(f"{name}: {tokens / taken:,.0f} tokens/s", err=True)
        return tokens / taken

    def ratio(self, name: str, value: float, least: float | None = None, most: float | None = None) -> None:
        target = f"at least {least:g}" if least else f"at most {most:g}" if most else ""
        met = "" if not target else "met" if (least or 0) <= value <= (most or value) else "MISSED"
        self.ratios.append([name, f"{value:.3g}" if value < 100 else f"{value:,.0f}", target, met])
        click.echo(" ".join(self.ratios[-1]), err=True)

    def __str__(self) -> str:
        rates = [[name, f"{rate:,.0f}"] for name, rate in self.rates.items()]
        return (
            f"{table(['what', 'measured', 'target', ''], self.ratios)}\n\n{table(['what', 'stored tokens/s'], rates)}"
        )
