"""Estimates of how long a job takes with a store and without one.

The job is one extraction and then `EPOCHS` passes of 25 linear probes over each site. With no cache, the model runs
in every pass and gives all the sites at once. docs/performance.md explains the constants.
"""

import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from actcache.encodings import ENCODINGS
from actcache.extraction.config import ExtractSettings
from actcache.extraction.sources import NewSource
from actcache.model.prefixes import common_length, running_order
from actcache.model.tokens import Tokens
from actcache.settings import ModelSpec
from actcache.storage.files import Files, Folder
from actcache.storage.memory import CARD_SHARE, HOST_SHARE, free_host_memory
from actcache.support.devices import pick_device
from actcache.support.terminal import size_text

DISK_FILES = 8  # written and read at once, as a store's are
DISK_PIECE_BYTES = 4 << 20
DISK_PIECES = 16  # in a file, unless the time runs out first
DISK_SECONDS = 0.5
ASSUMED_DISK_RATE = 1e9
PRODUCT_SIZE = {"cpu": 1024, "cuda": 4096, "mps": 2048}
PRODUCT_SECONDS = 0.1

EPOCHS = 16
MODEL_EFFICIENCY = 0.7  # the share of a large product's rate that a forward pass reaches
CPU_EVEN_WIDTH = 384  # the hidden size at which a layer's norms, sums and encoding take as long as its products
REPLY_EFFICIENCY = 0.35  # the same for a step of writing replies, in a full batch
REPLY_ROWS = 128  # in such a batch
STEP_SECONDS = 0.025  # that a step takes at least, however few its rows
FLOPS_OF_A_FEATURE = 1000  # a pass of the probes over one feature takes as long as this much of a large product
HOST_RATE = 10e9  # bytes a second from the host's memory to the device
USUAL_RANK = 256
SMALL_STORE_BYTES = 1 << 28  # so quickly written that timing the machine would cost as much as it could save
WORTH_NAMING = 2  # times as fast as no cache


class Disk(NamedTuple):
    """Bytes a second."""

    write: float
    read: float
    is_timed: bool  # otherwise the rates are assumed


@dataclass(frozen=True)
class Machine:
    device: str  # its type
    flops: float  # of a large matrix product in the model's dtype
    disk: Disk
    card_memory: int  # that is free without the model; 0 unless the device is a CUDA GPU
    host_memory: int
    product_share: float = 1  # of a layer's time

    @staticmethod
    def measure(files: Files, device: torch.device, dtype: torch.dtype) -> "Machine":
        """It takes about a second, and leaves nothing on the disk."""
        card_memory = 0
        if device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            card_memory = free + torch.cuda.memory_reserved(device)
        return Machine(device.type, time_products(device, dtype), time_disk(files), card_memory, free_host_memory())


def time_products(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, at best."""
    size = PRODUCT_SIZE.get(device.type, PRODUCT_SIZE["mps"])
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < PRODUCT_SECONDS:
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def time_disk(files: Files) -> Disk:
    """Synced writes, and reads that the page cache does not serve. Nothing is written to a bucket."""
    assumed = Disk(ASSUMED_DISK_RATE, ASSUMED_DISK_RATE, is_timed=False)
    if not isinstance(files, Folder) or files.free_bytes() < 4 * DISK_FILES * DISK_PIECES * DISK_PIECE_BYTES:
        return assumed
    try:
        return _time_folder(next(path for path in (files.root, *files.root.parents) if path.is_dir()))
    except OSError:
        return assumed


def _time_folder(folder: Path) -> Disk:
    noise = os.urandom(DISK_PIECE_BYTES)
    with ExitStack() as resources, ThreadPoolExecutor(DISK_FILES) as threads:
        scratch = [resources.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(DISK_FILES)]
        start = time.perf_counter()
        size = sum(threads.map(lambda file: _write(file, noise, deadline=start + DISK_SECONDS), scratch))
        write_rate = size / (time.perf_counter() - start)
        if not hasattr(os, "posix_fadvise"):  # on macOS the reads would come from the page cache
            return Disk(write_rate, write_rate, is_timed=True)
        for file in scratch:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        size = sum(threads.map(lambda file: _read(file, deadline=start + DISK_SECONDS), scratch))
        return Disk(write_rate, size / (time.perf_counter() - start), is_timed=True)


def _write(file: IO[bytes], noise: bytes, deadline: float) -> int:
    for _ in range(DISK_PIECES):
        file.write(noise)
        file.flush()
        os.fsync(file.fileno())
        if time.perf_counter() > deadline:
            break
    return file.tell()


def _read(file: IO[bytes], deadline: float) -> int:
    file.seek(0)
    while file.read(DISK_PIECE_BYTES) and time.perf_counter() < deadline:
        pass
    return file.tell()


class RowSize(NamedTuple):
    """In tokens."""

    stored: int
    whole: int  # with its opening
    shared: int = 0  # at its start, which the model has read already for another row
    reply: int = 0  # that the model may write after it

    @staticmethod
    def of(tokens: Tokens, previous: Tokens | None, reply: int) -> "RowSize":
        shared = common_length(previous.ids, tokens.ids) if previous else 0
        return RowSize(tokens.length, len(tokens.ids), shared, reply)


def row_sizes(new: NewSource, reply: int | None) -> list[RowSize]:
    exchanges = [row.tokens for row in new.rows]
    unanswered = set(new.unanswered)
    sizes = []
    previous = None
    for number in running_order([tokens.ids for tokens in exchanges]):
        sizes.append(RowSize.of(exchanges[number], previous, reply if reply and number in unanswered else 0))
        previous = exchanges[number]
    return sizes


@dataclass(frozen=True)
class Workload:
    """Every reply is taken to reach its limit."""

    tokens: int  # that are stored
    sites: int
    layers: int
    hidden: int
    flops: float  # of the forward pass, for each stored token
    prompt_flops: float = 0  # in all, to read the prompts of replies
    reply_flops: float = 0  # in all, to write them
    reply_steps: float = 0

    @staticmethod
    def of(config: Any, rows: Sequence[RowSize], sites: int, layers: Sequence[int], scale: float = 1) -> "Workload":
        """Of `scale` times these rows. Extraction ends at the last layer that is kept, and a reply needs them all."""
        stored_E, whole_E, shared_E, reply_E = np.array(rows, float).T

        def layer_flops(start_E: np.ndarray, stop_E: np.ndarray) -> np.ndarray:
            attention_E = 2 * config.hidden_size * (stop_E**2 - start_E**2)
            return scale * (2 * _weights_of_a_layer(config) * (stop_E - start_E) + attention_E)

        tokens = round(scale * (stored_E + reply_E).sum())
        written = scale * reply_E.sum().item()
        head_flops = 2 * config.hidden_size * config.vocab_size * written
        return Workload(
            tokens=tokens,
            sites=sites,
            layers=len(layers),
            hidden=config.hidden_size,
            flops=(max(layers) + 1) * layer_flops(shared_E, whole_E + reply_E).sum().item() / tokens,
            prompt_flops=config.num_hidden_layers * layer_flops(shared_E, whole_E)[reply_E > 0].sum().item(),
            reply_flops=config.num_hidden_layers * layer_flops(whole_E, whole_E + reply_E).sum().item() + head_flops,
            reply_steps=max(reply_E.max().item(), written / REPLY_ROWS),
        )

    def values(self, rank: int | None) -> int:
        """Of one site."""
        return self.tokens * self.layers * (rank or self.hidden)

    def disk_bytes(self, encoding: str, rank: int | None) -> int:
        """Of the whole store, at typical compression."""
        return int(2 * self.sites * self.values(rank) / ENCODINGS[encoding].typical_ratio)

    def memory_bytes(self, encoding: str, rank: int | None) -> int:
        """Of one site's codes, as `probes fit` keeps them."""
        return self.values(rank) * ENCODINGS[encoding].bits // 8

    def ranks(self) -> list[int | None]:
        """Those worth comparing, widest first. They are even, since int4 packs two values into a byte."""
        quarter = self.hidden // 8 * 2
        return [None, *sorted({quarter, min(quarter, USUAL_RANK)} - {0}, reverse=True)]


def _weights_of_a_layer(config: Any) -> int:
    """Those that one token meets, as if the layer were built like Llama's."""

    def size(name: str, usual: int) -> int:
        value = getattr(config, name, None) or usual
        return max(value) if isinstance(value, list | tuple) else value

    hidden = config.hidden_size
    heads = size("num_attention_heads", 1)
    attention = 2 * hidden * size("head_dim", hidden // heads) * (heads + size("num_key_value_heads", heads))
    inner = size("moe_intermediate_size", size("intermediate_size", 8 * hidden // 3))
    return attention + 3 * hidden * inner * size("num_experts_per_tok", 1)


@dataclass(frozen=True)
class Choice:
    """One way to store a workload. All its figures are estimates."""

    encoding: str
    rank: int | None
    disk_bytes: int
    memory_bytes: int
    extract_seconds: float
    fit_seconds: float
    no_cache_seconds: float

    @property
    def job_seconds(self) -> float:
        return self.extract_seconds + self.fit_seconds

    @property
    def speed_up(self) -> float:
        return self.no_cache_seconds / self.job_seconds


def forward_rate(work: Workload, machine: Machine) -> float:
    """Stored tokens a second."""
    return MODEL_EFFICIENCY * machine.product_share * machine.flops / work.flops


def reply_seconds(work: Workload, machine: Machine) -> float:
    rate = machine.product_share * machine.flops
    writing = max(work.reply_flops / (REPLY_EFFICIENCY * rate), work.reply_steps * STEP_SECONDS)
    return work.prompt_flops / (MODEL_EFFICIENCY * rate) + writing


@dataclass(frozen=True)
class Cost:
    """An estimate of the model's work on some rows, if every reply reaches its limit. Costs add up, and print."""

    rows: int = 0
    tokens: int = 0  # that are stored
    disk_bytes: int = 0
    extract_seconds: float = 0
    reply_seconds: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(own + others for own, others in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        if not self.rows:
            return "The cache lacks no rows."
        time = duration_text(self.extract_seconds + self.reply_seconds)
        text = f"The model's work on {self.rows:,} rows will take an estimated {time} and {size_text(self.disk_bytes)}"
        return f"{text} of disk" + (", or less if replies end before their limit." if self.reply_seconds else ".")


def estimate_job(work: Workload, machine: Machine, encoding: str, rank: int | None) -> Choice:
    """Reading and writing overlap with arithmetic, so each stage takes as long as the slower of the two."""
    forward = work.tokens / forward_rate(work, machine)
    disk_bytes = work.disk_bytes(encoding, rank)
    memory_bytes = work.memory_bytes(encoding, rank)

    def arithmetic(own_rank: int | None) -> float:
        return work.sites * work.values(own_rank) * FLOPS_OF_A_FEATURE / machine.flops

    on_card = min(memory_bytes, CARD_SHARE * machine.card_memory)
    on_host = min(memory_bytes - on_card, HOST_SHARE * machine.host_memory)
    first_read = disk_bytes / machine.disk.read
    later_read = first_read * (1 - (on_card + on_host) / memory_bytes) + work.sites * on_host / HOST_RATE
    return Choice(
        encoding=encoding,
        rank=rank,
        disk_bytes=disk_bytes,
        memory_bytes=memory_bytes,
        extract_seconds=max(forward, disk_bytes / machine.disk.write),
        fit_seconds=max(first_read, arithmetic(rank)) + (EPOCHS - 1) * max(later_read, arithmetic(rank)),
        no_cache_seconds=EPOCHS * (forward + arithmetic(None)),
    )


def measure_machine(config: Any, settings: ExtractSettings, files: Files) -> Machine:
    from actcache.model.loading import pick_dtype

    dtype = pick_dtype(ModelSpec("", device=settings.device, dtype=settings.dtype), config)
    machine = Machine.measure(files, pick_device(settings.device), getattr(torch, dtype))
    if machine.device != "cpu":
        return machine
    return replace(machine, product_share=config.hidden_size / (config.hidden_size + CPU_EVEN_WIDTH))


def slow_store_warning(config: Any, settings: ExtractSettings, work: Workload, files: Files) -> str | None:
    """What to say before an extraction whose store would be slower than no cache, with the options that cure it."""
    if work.disk_bytes(settings.encoding, settings.rank) < SMALL_STORE_BYTES:
        return None
    machine = measure_machine(config, settings, files)
    chosen = estimate_job(work, machine, settings.encoding, settings.rank)
    if chosen.speed_up >= 1:
        return None
    cures = [f"{options} ({speed_up:.0f} times)" for options, speed_up in _cures(work, machine, chosen).items()]
    remedy = f"Faster than recomputing would be: {'; '.join(cures)}." if cures else "Try fewer --layers."
    return (
        f"This store will be slower than recomputing. It takes about {size_text(chosen.disk_bytes)}, on a disk that "
        f"{'reads' if machine.disk.is_timed else 'is assumed to read'} {size_text(machine.disk.read)} a second, so "
        f"extracting and {EPOCHS} epochs would take an estimated {duration_text(chosen.job_seconds)}, against "
        f"{duration_text(chosen.no_cache_seconds)} with no cache. {remedy} actcache plan compares the choices."
    )


def _cures(work: Workload, machine: Machine, chosen: Choice) -> dict[str, float]:
    """The speed-up of each change that is enough, with one site only if all the sites are too many."""
    changes = {f"--rank {rank}": (chosen.encoding, rank) for rank in work.ranks()[1:]}
    changes["--encoding int4"] = ("int4", chosen.rank)
    changes[f"--rank {work.ranks()[-1]} --encoding int4"] = ("int4", work.ranks()[-1])
    cures = {}
    for options, (encoding, rank) in changes.items():
        all_sites = estimate_job(work, machine, encoding, rank).speed_up
        one_site = estimate_job(replace(work, sites=1), machine, encoding, rank).speed_up
        if all_sites >= WORTH_NAMING:
            cures[options] = all_sites
        elif one_site >= WORTH_NAMING:
            cures[f"{options} with one of the --sites"] = one_site
    return cures


def duration_text(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            count = seconds / length
            return f"{count:.1f} {unit}" if count < 10 else f"{count:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"
