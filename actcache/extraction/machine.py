"""A brief timing of this machine's disk and device, for estimates."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import torch

from actcache.storage.files import Files, Folder
from actcache.storage.memory import free_host_memory

DISK_FILES = 8  # written and read at once, as a store's are
DISK_PIECE_BYTES = 4 << 20
DISK_PIECES = 16  # in a file, unless the time runs out first
DISK_SECONDS = 0.5
ASSUMED_DISK_RATE = 1e9
PRODUCT_SIZE = {"cpu": 1024, "cuda": 4096, "mps": 2048}
PRODUCT_SECONDS = 0.1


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
