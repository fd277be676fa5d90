"""How much of the host's memory is free, and copies of chunks that are kept in it or on the host's disk."""

import ctypes
import os
import shutil
import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import psutil

# The shares of the free memory that training fills with chunks by default.
HOST_SHARE = 0.6  # for all of a machine's workers together
CARD_SHARE = 0.9

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")

Arrays = Sequence[np.ndarray]  # the bytes of one chunk, each array flat


class _Accounting(NamedTuple):
    """Where one version of Linux's control groups keeps its memory figures."""

    folder: str
    limit: str
    usage: str
    file_cache: tuple[str, ...]  # the lines of memory.stat that the kernel frees on demand


_VERSION_1 = _Accounting(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _Accounting("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def free_host_memory() -> int:
    """Bytes that the machine has free, or that a container's or a Slurm job's limit leaves, whichever is less."""
    return max(0, min([psutil.virtual_memory().available, *_room_under_limits()]))


def trim_heap() -> None:
    """Give freed memory back. Tensors of ever new sizes leave gigabytes of holes in glibc's heap, which it keeps."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _room_under_limits() -> Iterator[int]:
    """A limit may be set on this process's control group or on any above it."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        accounting = _VERSION_1 if controllers else _VERSION_2
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            room = _room_in(CGROUP_ROOT / accounting.folder / level, accounting)
            if room is not None:
                yield room


def _room_in(folder: Path, accounting: _Accounting) -> int | None:
    try:
        limit = int((folder / accounting.limit).read_text())
        usage = int((folder / accounting.usage).read_text())
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # the group is hidden from a container, or its limit reads "max"
        return None
    return limit - usage + sum(int(figures.get(name, 0)) for name in accounting.file_cache)


class Copies:
    """Keeps up to `memory` bytes in memory, and then up to `disk` bytes in a temporary file. Threads may share it.

    Every pass reads all chunks alike, so the first ones to come are kept and none is ever evicted.
    It stops taking memory once less than `leave_free` bytes are free, whichever program took the rest.
    """

    def __init__(self, memory: int = 0, disk: int = 0, leave_free: int = 0) -> None:
        self._memory_room = memory
        self._disk_room = min(disk, shutil.disk_usage(tempfile.gettempdir()).free // 2) if disk else 0
        self._leave_free = leave_free
        self._in_memory: dict[Hashable, Arrays] = {}
        self._file_offsets: dict[Hashable, int] = {}
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._lock = threading.Lock()

    def put(self, key: Hashable, arrays: Arrays, may_use_disk: bool) -> None:
        """Keep a copy if there is room."""
        size = sum(array.nbytes for array in arrays)
        if self._take_memory(size):
            self._in_memory[key] = [array.copy() for array in arrays]
        elif may_use_disk:
            self._write(key, arrays, size)

    def in_memory(self, key: Hashable) -> Arrays | None:
        return self._in_memory.get(key)

    def read_from_disk(self, key: Hashable, arrays: Arrays) -> bool:
        """Fill the arrays from the copy on disk, and say whether there was one."""
        if self._file is None or key not in self._file_offsets:
            return False
        os.preadv(self._file.fileno(), [array.data for array in arrays], self._file_offsets[key])
        return True

    def close(self) -> None:
        self._in_memory.clear()
        self._file_offsets.clear()
        if self._file:
            self._file.close()

    def _take_memory(self, size: int) -> bool:
        with self._lock:
            if size > self._memory_room:
                return False
            self._memory_room -= size
        return not self._leave_free or free_host_memory() - size >= self._leave_free

    def _write(self, key: Hashable, arrays: Arrays, size: int) -> None:
        with self._lock:
            offset = self._file_size
            if offset + size > self._disk_room:
                return
            self._file_size += size
            # The file has no name, so not even a killed process leaves it behind.
            self._file = self._file or tempfile.TemporaryFile(prefix="actcache-")  # noqa: SIM115, see close
        try:
            written = os.pwritev(self._file.fileno(), [array.data for array in arrays], offset)
        except OSError:  # a full disk costs only the copy
            return
        if written == size:
            self._file_offsets[key] = offset
