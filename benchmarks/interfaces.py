"""The section that times each command of a user's job, on few and many rows. Run it with --model random-tiny."""

import io
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pandas as pd

import cli
from benchmarks import synthetic
from benchmarks.workbench import Workbench

SIZES = ((20, 30), (20, 8000), (50_000, 30))  # rows, and the tokens of each
JOB = (
    "actcache extract rows.csv --model {model} --sites attn --out rows.zarr",
    "probes fit rows.zarr --aggregators turn-attention --epochs 4 --out run",
    "probes eval run rows.zarr --out report",
    "probes score run rows.zarr --to-label --out sheet.csv",
    "probes explain run --store rows.zarr --out page.html",
    "probes calibrate run benign.zarr --fpr 0.5 --reply 8 --out calibrated",
    "actcache relabel rows.zarr flipped.csv",
    "probe-pipeline guard rows.csv --model {model} --fpr 0.8 --reply 8 --context-tokens 300 --out guard",
)
BEFOREHAND = "actcache extract benign.csv --model {model} --sites attn --out benign.zarr"


def interfaces(bench: Workbench) -> None:
    """Seconds on the wall clock. A call runs in this process, which has imported everything by then."""
    model = bench.model_on_disk()
    _time_job(bench.new_path(), model, *SIZES[0], run=_call)
    for rows, tokens in SIZES:
        for interface, run in (("command", _command), ("call", _call)):
            for name, taken in _time_job(bench.new_path(), model, rows, tokens, run).items():
                bench.sheet.figure(f"Seconds for {name} as a {interface}, {rows:,} rows of {tokens:,} tokens", taken)


def _command(words: list[str]) -> None:
    subprocess.run([sys.executable, cli.__file__, *words], check=True, capture_output=True)


def _call(words: list[str]) -> None:
    with redirect_stdout(io.StringIO()):
        cli.main(words, standalone_mode=False)


def _time_job(folder: Path, model: str, rows: int, tokens: int, run: Callable[[list[str]], None]) -> dict[str, float]:
    folder.mkdir()
    table = pd.DataFrame(synthetic.letter_rows([tokens] * 2 * rows)).rename_axis("id")
    table[:rows].to_csv(folder / "rows.csv")
    table[rows:].assign(label=0).to_csv(folder / "benign.csv")
    (1 - table[:rows]["label"]).to_csv(folder / "flipped.csv")

    def words_of(line: str) -> list[str]:
        return [word.format(model=model) for word in line.split()]

    times = {}
    with chdir(folder):
        run(words_of(BEFOREHAND))
        for words in map(words_of, JOB):
            start = time.perf_counter()
            run(words)
            times[words[1]] = time.perf_counter() - start
    return times
