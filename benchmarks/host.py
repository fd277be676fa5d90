"""The sections that measure what training asks of the host: calls and memory. They use stores of noise."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from actcache import Store
from actcache.extraction.estimate import USUAL_RANK
from benchmarks import counters, synthetic
from benchmarks.epochs import LARGE_STEPS, STREAMING, STUDY, warm_epochs
from benchmarks.workbench import Workbench, tokens_of
from probes.bank import bank, loader

COUNTED_EXCHANGES = 16
H200_BYTES = 141 * 10**9
PRINT_PEAK = "import re; print(int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]) * 1024)"


@contextmanager
def _noise(bench: Workbench, lengths: list[int], encoding: str, rank: int | None = None) -> Iterator[Store]:
    folder = bench.new_path()
    yield synthetic.noise_store(folder, lengths, bench.large_shape, encoding, rank)
    shutil.rmtree(folder)


@contextmanager
def _blocks_of_a_gpu() -> Iterator[None]:
    """Have a CPU cut its work as a large GPU does, so that its counts tell of that GPU's host."""
    with (
        patch.dict(loader.BLOCK_TOKENS, cpu=loader.BLOCK_TOKENS["cuda"]),
        patch.dict(bank.BATCH_OVERHEAD, cpu=bank.BATCH_OVERHEAD["cuda"]),
        patch.object(loader, "HOST_WINDOW_BYTES", int(loader.CARD_WINDOW_SHARE * H200_BYTES)),
    ):
        yield


def counts(bench: Workbench) -> None:
    """Reads, Python calls and launches in a streamed epoch of 25 linear probes, for each gigabyte of codes."""
    shape = bench.large_shape
    rank = min(USUAL_RANK, shape.hidden // 4)
    lengths = [shape.exchange_tokens] * COUNTED_EXCHANGES
    for name, encoding, own_rank in [("full int4", "int4", None), (f"rank {rank}", "int8", rank)]:
        with (
            _noise(bench, lengths, encoding, own_rank) as store,
            _blocks_of_a_gpu(),
            counters.Calls() as calls,
            warm_epochs(store, bench.device, STREAMING, **LARGE_STEPS) as epochs,
        ):
            found = counters.reads(epochs.train) | calls.of(epochs.train) | counters.launches(epochs.train)
            gigabytes = tokens_of(store) * len(store.layers) * store.width / 1e9
        for what, count in found.items():
            bench.sheet.figure(f"{what} for each GB, {name}", count / gigabytes)


def memory(bench: Workbench) -> None:
    """The peak memory of a whole process that streams, which should not grow with the store or an exchange."""
    length = bench.large_shape.exchange_tokens
    kinds = {
        "10 exchanges": [length] * 10,
        "30 exchanges": [length] * 30,
        "10 and one ten times as long": [length] * 10 + [10 * length],
    }
    for name, lengths in kinds.items():
        with _noise(bench, lengths, "int4") as store:
            settings = STUDY | {"epochs": 1, "memory": 0, "device": bench.device}
            call = f"probes.fit({store.files.location!r}, {str(bench.new_path())!r}, **{settings})"
            peak = int(subprocess.check_output([sys.executable, "-c", f"import probes; {call}; {PRINT_PEAK}"]))
        bench.sheet.figure(f"Peak GB of probes fit --memory 0, {name}", peak / 1e9)
